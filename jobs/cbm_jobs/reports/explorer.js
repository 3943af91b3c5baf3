// The part of the page that answers clicks. Users' text only ever becomes textContent.

const CLASSES_SHOWN = 5;
const REASONS_SHOWN = 10;
const byId = (id) => document.getElementById(id);
const percent = (p, digits = 0) => `${(100 * p).toFixed(digits)}%`;
const rounded = (value) => Number(value.toPrecision(4));
const uncorrected = () => model.concepts.map(() => null);
const readable = (name) => name.replace(/^has_/, "").replaceAll("_", " ").replaceAll("::", ": ");
const labelText = (label) => (isReal ? rounded(label) : model.label.classes[label]);
const labelOf = (values) => (isReal ? values[0] : argmax(values));

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function bar(name, text, share, data) {
  const line = element("i");
  line.style.width = percent(Math.abs(share), 1);
  const className = share < 0 ? "against" : "";
  const row = element("div", { className }, element("span", {}, name), element("output", {}, text), line);
  Object.assign(row.dataset, data);
  return row;
}

// The most likely code.
function reading(image, concept, code) {
  const units = unitsOf(image, concept, code);
  return concept.kind === "real" ? units[0] : concept.kind === "binary" ? Number(units[0] > 0.5) : argmax(units);
}

function valueText(concept, code) {
  if (concept.kind === "real") return String(rounded(code * concept.std + concept.mean));
  return concept.kind === "binary" ? ["no", "yes"][code] : concept.categories[code];
}

let current;

function correct(j, code) {
  current.corrections[j] = code;
  show(current);
}

function controlsOf(concept, j) {
  const short = readable(concept.name.slice(concept.group.length + 2));
  if (concept.kind === "real") {
    const input = element("input", { type: "number", step: "any", ariaLabel: concept.name });
    input.onchange = () => correct(j, input.value === "" ? null : (input.valueAsNumber - concept.mean) / concept.std);
    return [input];
  }
  if (concept.kind === "categorical") {
    return concept.categories.map((category, n) => {
      const onclick = () => correct(j, current.corrections[j] === n ? null : n);
      return element("button", { onclick }, category, element("small"));
    });
  }
  const onclick = () => {
    const [predicted, code] = [reading(current, concept, null), current.corrections[j]];
    correct(j, code === null ? 1 - predicted : code === predicted ? null : predicted);
  };
  return [element("button", { onclick }, short || readable(concept.name), element("small"))];
}

function buildConcepts() {
  const rows = new Map();
  model.concepts.forEach((concept, j) => {
    concept.controls = controlsOf(concept, j);
    for (const control of concept.controls) control.dataset.concept = concept.name;
    const heading = concept.kind !== "binary" ? concept.name : concept.group === concept.name ? "" : concept.group;
    if (!rows.has(heading)) {
      rows.set(heading, element("div"));
      const title = element("span", {}, readable(heading) || "yes or no");
      byId("concepts").append(element("div", { className: "group" }, title, rows.get(heading)));
    }
    rows.get(heading).append(...concept.controls);
  });
}

function showConcept(image, concept, j, checkNext) {
  const [code, recorded] = [image.corrections[j], image.recorded[j]];
  const units = unitsOf(image, concept, code);
  const read = reading(image, concept, code);
  concept.controls.forEach((control, n) => {
    control.className = "chip";
    control.title = `${concept.name}, recorded as ${recorded === null ? "unknown" : valueText(concept, recorded)}`;
    control.classList.toggle("suggested", j === checkNext);
    if (concept.kind === "real") {
      control.value = valueText(concept, read);
      control.classList.toggle("yes", code !== null);
      return;
    }
    const stands = concept.kind === "binary" || n === read;
    control.classList.toggle("differs", stands && recorded !== null && recorded !== read);
    if (code !== null && stands) control.classList.add(units[n] ? "yes" : "no");
    control.style.setProperty("--fill", percent(units[n]));
    control.lastChild.textContent = code === null ? percent(units[n]) : units[n] ? "✓" : "✗";
  });
}

function showVerdict(image, actual) {
  const [label, first] = [labelOf(actual), labelOf(outputs(image, uncorrected()))];
  byId("prediction").textContent = isReal ? `${model.label.name} ${labelText(label)}` : labelText(label);
  byId("prediction").dataset.value = label;
  const agrees = !isReal && label === image.label;
  const record = agrees ? "Agrees with the recorded label." : `Recorded as ${labelText(image.label)}.`;
  const change = label === first ? "" : ` Uncorrected: ${labelText(first)}.`;
  const className = isReal ? "" : agrees ? "good" : "bad";
  byId("recorded").replaceChildren(element("span", { className }, record), change);
  const ranked = isReal ? [] : softmax(actual).map((p, c) => [model.label.classes[c], p]).sort((a, b) => b[1] - a[1]);
  const rows = ranked.slice(0, CLASSES_SHOWN).map(([name, p]) => bar(name, percent(p, 1), p, { name, value: p }));
  byId("classes").replaceChildren(...rows);
  byId("why").textContent = `Why ${labelText(label)}`;
}

function showReasons(image, contributions) {
  const ranked = contributions.map((value, j) => [value, j]).sort((a, b) => Math.abs(b[0]) - Math.abs(a[0]));
  const longest = Math.max(Math.abs(ranked[0][0]), 0.5 * model.label.std); // small reasons look small
  const rows = ranked.slice(0, REASONS_SHOWN).map(([value, j]) => {
    const concept = model.concepts[j];
    const text = `${readable(concept.name)} — ${valueText(concept, reading(image, concept, image.corrections[j]))}`;
    const signed = `${value < 0 ? "−" : "+"}${Math.abs(value).toFixed(2)}`;
    return bar(text, signed, value / longest, { name: concept.name, value });
  });
  byId("contributions").replaceChildren(...rows);
}

function show(image) {
  current = image;
  const { actual, contributions, checkNext } = explain(image, image.corrections);
  for (const other of model.images) other.thumbnail.setAttribute("aria-pressed", other === image);
  image.thumbnail.classList.toggle("wrong", !isReal && labelOf(actual) !== image.label);
  Object.assign(byId("picture"), { src: image.picture, alt: image.name });
  byId("file").textContent = image.name;
  showVerdict(image, actual);
  showReasons(image, contributions);
  model.concepts.forEach((concept, j) => showConcept(image, concept, j, checkNext));
  const next = checkNext === null ? "" : model.concepts[checkNext].name;
  byId("next").replaceChildren(next ? "Check next: " : "Every concept is set.", element("b", {}, readable(next)));
  byId("next").dataset.name = next;
  byId("reset").disabled = image.corrections.every((code) => code === null);
  byId("use-recorded").disabled = image.recorded.every((code) => code === null);
}

for (const image of model.images) {
  image.corrections = uncorrected();
  const isWrong = !isReal && labelOf(outputs(image, image.corrections)) !== image.label;
  const properties = { title: image.name, className: isWrong ? "wrong" : "", onclick: () => show(image) };
  image.thumbnail = element("button", properties, element("img", { src: image.picture, alt: image.name }));
  byId("gallery").append(image.thumbnail);
}
byId("reset").onclick = () => show(Object.assign(current, { corrections: uncorrected() }));
byId("use-recorded").onclick = () => show(Object.assign(current, { corrections: [...current.recorded] }));
buildConcepts();
show(model.images[0]);
