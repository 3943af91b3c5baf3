// The chips, through which single concepts are answered. Users' text only ever becomes textContent.

const byId = (id) => document.getElementById(id);
const percent = (p, digits = 0) => `${(100 * p).toFixed(digits)}%`;
const rounded = (value) => Number(value.toPrecision(4));
const readable = (name) => name.replace(/^has_/, "").replaceAll("_", " ").replaceAll("::", ": ");
const shortName = (concept) => readable(concept.name.slice(concept.group.length + 2) || concept.name);
const zScore = (concept, input) => (Number.isFinite(input.valueAsNumber) ? (input.valueAsNumber - concept.mean) / concept.std : null);

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// The most likely code.
function reading(image, concept, code = null) {
  const units = unitsOf(image, concept, code);
  return concept.kind === "real" ? units[0] : concept.kind === "binary" ? Number(units[0] > 0.5) : argmax(units);
}

function valueText(concept, code) {
  if (concept.kind === "real") return String(rounded(code * concept.std + concept.mean));
  return concept.kind === "binary" ? ["no", "yes"][code] : concept.categories[code];
}

// One stop for Tab, with the arrow keys moving among the buttons.
function rove(container) {
  const buttons = [...container.querySelectorAll("button")];
  const stopAt = (stop) => buttons.forEach((button) => (button.tabIndex = button === stop ? 0 : -1));
  container.addEventListener("focusin", ({ target }) => buttons.includes(target) && stopAt(target));
  container.addEventListener("keydown", (event) => {
    const at = buttons.indexOf(event.target);
    const to = { ArrowRight: at + 1, ArrowDown: at + 1, ArrowLeft: at - 1, ArrowUp: at - 1, Home: 0, End: buttons.length - 1 }[event.key];
    if (at < 0 || !buttons[to]) return;
    event.preventDefault();
    buttons[to].focus();
  });
  stopAt(buttons[0]);
}

function chipsOf(concept, j) {
  const chip = (text, act) => {
    const onclick = ({ currentTarget }) => {
      const top = currentTarget.getBoundingClientRect().top;
      act();
      window.scrollBy(0, currentTarget.getBoundingClientRect().top - top); // on a phone, what lies above it may grow
    };
    return element("button", { onclick }, text, element("small"), element("b"));
  };
  if (concept.kind === "real") {
    const input = element("input", { type: "number", step: "any" });
    input.onchange = () => answer([[j, zScore(concept, input)]]);
    return [input];
  }
  if (concept.kind === "categorical") {
    return concept.categories.map((category, n) => chip(category, () => answer([[j, inUse(current).answers[j] === n ? null : n]])));
  }
  const onclick = () => {
    const [predicted, code] = [reading(current, concept), inUse(current).answers[j]];
    answer([[j, code === null ? 1 - predicted : code === predicted ? null : predicted]]);
  };
  return [chip(shortName(concept), onclick)];
}

function buildChips() {
  const rows = new Map();
  model.concepts.forEach((concept, j) => {
    concept.chips = chipsOf(concept, j);
    for (const chip of concept.chips) {
      chip.dataset.concept = concept.name;
      chip.onfocus = chip.onpointerenter = () => showMap(j);
    }
    const heading = concept.kind !== "binary" ? concept.name : concept.group === concept.name ? "" : concept.group;
    if (!rows.has(heading)) {
      rows.set(heading, element("div"));
      const title = element("span", {}, readable(heading) || "yes or no");
      byId("concepts").append(element("div", { className: "group" }, title, rows.get(heading)));
    }
    if (concept.kind === "real") concept.belief = element("small", { className: "quiet" });
    rows.get(heading).append(...concept.chips, ...(concept.belief ? [concept.belief] : []));
  });
  rove(byId("concepts"));
}

// A chip always shows the model's belief, and beside it any answer.
function showChips(image, concept, j, isAskedNext) {
  const { answers, skipped } = inUse(image);
  const [code, recorded, read] = [answers[j], image.recorded[j], reading(image, concept)];
  const beliefs = unitsOf(image, concept, null);
  const verdict = code === read ? "confirmed" : "changed";
  concept.chips.forEach((chip, n) => {
    const name = readable(concept.name) + (concept.kind === "categorical" ? `: ${concept.categories[n]}` : "");
    const isAnswered = code !== null && (concept.kind !== "categorical" || code === n);
    const belief = concept.kind === "real" ? valueText(concept, read) : percent(beliefs[n]);
    chip.className = `chip ${isAnswered ? verdict : ""} ${isAskedNext ? "suggested" : ""}`;
    chip.title = recorded === null ? concept.name : `${concept.name}, recorded as ${valueText(concept, recorded)}`;
    if (!concept.varies) chip.title += ". It never varied in training, so the model does not use it.";
    chip.classList.toggle("constant", !concept.varies);
    chip.ariaLabel = `${name}. Model: ${belief}.${isAnswered ? ` Answered ${valueText(concept, code)}, ${verdict}.` : ""}`;
    if (concept.kind === "real") {
      Object.assign(chip, { value: isAnswered ? valueText(concept, code) : "", placeholder: belief });
      concept.belief.textContent = `model: ${belief}`;
      return;
    }
    const stands = reading(image, concept, code);
    chip.ariaPressed = isAnswered;
    chip.classList.toggle("differs", recorded !== null && recorded !== stands && (concept.kind === "binary" || n === stands));
    chip.style.setProperty("--fill", belief);
    chip.querySelector("small").textContent = belief;
    const mark = concept.kind === "binary" && code === 0 ? "✗" : "✓";
    chip.querySelector("b").textContent = isAnswered ? mark : skipped.includes(j) ? "?" : "";
  });
}
