// The chips: small buttons that show single concepts, and answer them when clicked.
// Names from the user's data are only ever inserted as text, never as HTML.

const byId = (id) => document.getElementById(id);
const percent = (p, digits = 0) => `${(100 * p).toFixed(digits)}%`;
const rounded = (value) => Number(value.toPrecision(4));
// Turn a name such as has_wing_color::blue into "wing color: blue".
const readableName = (name) => name.replace(/^has_/, "").replaceAll("_", " ").replaceAll("::", ": ");
// Return a concept's name without its group's.
const shortName = (concept) => readableName(concept.name.slice(concept.group.length + 2) || concept.name);
// Return the number in an input as a z-score of this concept, or null if the input is empty.
const zScore = (concept, input) =>
  Number.isFinite(input.valueAsNumber) ? (input.valueAsNumber - concept.mean) / concept.std : null;

// Create an HTML element with these properties and children.
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Return a dot with a name, to lay over a picture at this point. Its x and y are fractions of the picture.
function markAt([x, y], name, className = "") {
  const mark = element("span", { className: `mark ${className}`, title: name }, element("small", {}, name));
  Object.assign(mark.style, { left: percent(x, 2), top: percent(y, 2) });
  return mark;
}

// Return rows as CSV. Text that matches the pattern `formula` gets an apostrophe, so that no spreadsheet runs it.
function csvText(rows, formula) {
  const isFormula = new RegExp(`^(?:${formula})`);
  const cell = (value) =>
    typeof value === "number" ? value : `"${(isFormula.test(value) ? `'${value}` : value).replaceAll('"', '""')}"`;
  return rows.map((row) => `${row.map(cell).join(",")}\r\n`).join("");
}

// Download CSV as a file with this name. It starts with a BOM, for Excel.
function download(name, text) {
  element("a", { href: URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" })), download: name }).click();
}

// Return the answer `code`, or without one the model's likeliest value of the concept.
function likeliestCode(image, concept, code = null) {
  const units = unitsOf(image, concept, code);
  if (concept.kind === "real") return units[0];
  return concept.kind === "binary" ? Number(units[0] > 0.5) : argmax(units);
}

// Return a code as people read it: "yes" or "no", a category, or a number in the data's units.
function valueText(concept, code) {
  if (concept.kind === "real") return String(rounded(code * concept.std + concept.mean));
  return concept.kind === "binary" ? ["no", "yes"][code] : concept.categories[code];
}

// Make a container's buttons a single stop for Tab. The arrow keys, Home and End move among them.
function enableArrowKeys(container) {
  const buttons = [...container.querySelectorAll("button")];
  const stopAt = (stop) => buttons.forEach((button) => (button.tabIndex = button === stop ? 0 : -1));
  container.addEventListener("focusin", ({ target }) => buttons.includes(target) && stopAt(target));
  container.addEventListener("keydown", (event) => {
    const at = buttons.indexOf(event.target);
    const to = {
      ArrowRight: at + 1,
      ArrowDown: at + 1,
      ArrowLeft: at - 1,
      ArrowUp: at - 1,
      Home: 0,
      End: buttons.length - 1,
    }[event.key];
    if (at < 0 || !buttons[to]) return;
    event.preventDefault();
    buttons[to].focus();
  });
  stopAt(buttons[0]);
}

// Return the controls of concept `j`: a number field, a button for each category, or one button for yes and no.
function createChips(concept, j) {
  const chip = (text, act) => {
    const onclick = ({ currentTarget }) => {
      const top = currentTarget.getBoundingClientRect().top;
      act();
      window.scrollBy(0, currentTarget.getBoundingClientRect().top - top); // keep it under the finger
    };
    return element("button", { onclick }, text, element("small"), element("b"));
  };
  if (concept.kind === "real") {
    const input = element("input", { type: "number", step: "any" });
    input.onchange = () => applyAnswers([[j, zScore(concept, input)]]);
    return [input];
  }
  if (concept.kind === "categorical") {
    return concept.categories.map((category, n) =>
      chip(category, () => applyAnswers([[j, activeAnswers(current).answers[j] === n ? null : n]])),
    );
  }
  const onclick = () => {
    const predicted = likeliestCode(current, concept);
    const code = activeAnswers(current).answers[j];
    // The first click changes the model's value, the second confirms it, and the third clears the answer.
    if (code === null) applyAnswers([[j, 1 - predicted]]);
    else applyAnswers([[j, code === predicted ? null : predicted]]);
  };
  return [chip(shortName(concept), onclick)];
}

// Add the chips of all concepts to the page, with a row for each group.
function buildChips() {
  const rows = new Map();
  model.concepts.forEach((concept, j) => {
    concept.chips = createChips(concept, j);
    for (const chip of concept.chips) {
      chip.dataset.concept = concept.name;
      chip.onfocus = chip.onpointerenter = () => showMap(j);
    }
    let heading = concept.name;
    if (concept.kind === "binary") heading = concept.group === concept.name ? "" : concept.group;
    const part = model.parts.length ? concept.part : undefined;
    const key = JSON.stringify([heading, part]);
    if (!rows.has(key)) {
      rows.set(key, element("div"));
      const title = element("span", {}, readableName(heading) || part || "yes or no", part ? createCloseUp(part) : "");
      byId("concepts").append(element("div", { className: "group" }, title, rows.get(key)));
    }
    if (concept.kind === "real") concept.belief = element("small", { className: "quiet" });
    rows.get(key).append(...concept.chips, ...(concept.belief ? [concept.belief] : []));
  });
  enableArrowKeys(byId("concepts"));
}

// Update the chips of concept `j`. A chip always shows the model's belief, and beside it any answer.
function showChips(image, concept, j, isAskedNext) {
  const { answers, skipped } = activeAnswers(image);
  const code = answers[j];
  const recorded = image.recorded[j];
  const predicted = likeliestCode(image, concept);
  const beliefs = unitsOf(image, concept, null);
  const verdict = code === predicted ? "confirmed" : "changed";
  concept.chips.forEach((chip, n) => {
    const name = readableName(concept.name) + (concept.kind === "categorical" ? `: ${concept.categories[n]}` : "");
    const isAnswered = code !== null && (concept.kind !== "categorical" || code === n);
    const belief = concept.kind === "real" ? valueText(concept, predicted) : percent(beliefs[n]);
    chip.className = `chip ${isAnswered ? verdict : ""} ${isAskedNext ? "suggested" : ""}`;
    chip.title = recorded === null ? concept.name : `${concept.name}, recorded as ${valueText(concept, recorded)}`;
    if (!concept.varies) chip.title += ". It never varied in training, so the model does not use it.";
    if (concept.sight) chip.title += `. Verdict: ${concept.sight.verdict}, since ${concept.sight.reason}.`;
    chip.classList.toggle("constant", !concept.varies);
    chip.ariaLabel = `${name}. Model: ${belief}.${isAnswered ? ` Answered ${valueText(concept, code)}, ${verdict}.` : ""}`;
    if (concept.kind === "real") {
      Object.assign(chip, { value: isAnswered ? valueText(concept, code) : "", placeholder: belief });
      concept.belief.textContent = `model: ${belief}`;
      return;
    }
    const effective = likeliestCode(image, concept, code);
    chip.ariaPressed = isAnswered;
    chip.classList.toggle(
      "differs",
      recorded !== null && recorded !== effective && (concept.kind === "binary" || n === effective),
    );
    chip.style.setProperty("--fill", belief);
    chip.querySelector("small").textContent = belief;
    const mark = concept.kind === "binary" && code === 0 ? "✗" : "✓";
    const markWithoutAnswer = skipped.includes(j) ? "?" : "";
    chip.querySelector("b").textContent = isAnswered ? mark : markWithoutAnswer;
  });
}
