// Shows the current image with its prediction, its reasons and its maps, and moves between the images.

const CLASSES_SHOWN = 5;
const REASONS_SHOWN = 10;
const DARKEST = 0.75;
const labelText = (label) => (isReal ? rounded(label) : model.label.classes[label]);
const labelOf = (values) => (isReal ? values[0] : argmax(values));
const isLabelled = model.images[0].label !== null;
const asEvidence = () => Boolean(evidence) && byId("use").value === "evidence";
const result = (image, answers) => (asEvidence() ? weighed : outputs)(image, answers);

let current;
let mapped = 0; // the concept whose map is shown

// Recorded values are only tried out. They are never kept or saved as the person's answers.
let setAside = null;

function endTrial() {
  if (setAside) Object.assign(current, setAside);
  if (setAside) mark(current);
  setAside = null;
}

function tryRecorded() {
  if (setAside) endTrial();
  else [setAside, current.answers] = [{ answers: current.answers }, [...current.recorded]];
  show(current);
}

function answer(pairs, cannotTell = false) {
  endTrial();
  for (const [j, code] of pairs) {
    current.answers[j] = code;
    current.skipped = [...current.skipped.filter((own) => own !== j), ...(cannotTell ? [j] : [])];
  }
  keep(current);
  show(current);
}

function bar(name, text, share, data, before) {
  const line = element("i");
  line.style.width = percent(Math.abs(share), 1);
  const row = element("div", { className: share < 0 ? "against" : "" }, element("span", {}, name), element("output", {}, text), line);
  if (before !== undefined) row.appendChild(element("i", { className: "before" })).style.width = percent(before, 1);
  Object.assign(row.dataset, data);
  return row;
}

function showMap(j = mapped) {
  const [canvas, picture, isOn] = [byId("map"), byId("picture"), Boolean(current.maps) && byId("show-maps").checked];
  mapped = j;
  canvas.hidden = !isOn;
  byId("mapped").textContent = isOn ? readable(model.concepts[j].name) : "";
  if (!isOn) return;
  const all = (current.mapBytes ??= bytesOf(current.maps));
  const count = all.length / model.concepts.length;
  canvas.width = canvas.height = Math.sqrt(count);
  const shade = new ImageData(canvas.width, canvas.height);
  all.subarray(j * count, (j + 1) * count).forEach((light, at) => (shade.data[4 * at + 3] = DARKEST * (255 - light)));
  canvas.getContext("2d").putImageData(shade, 0, 0);
  // The model sees the whole image in a padded square or, if it crops, a square from the centre.
  const { naturalWidth: width, naturalHeight: height } = picture;
  const seen = model.cropFraction === null ? Math.max(width, height) : Math.min(width, height) * model.cropFraction;
  const side = Math.min(picture.width / width, picture.height / height) * seen;
  canvas.style.width = canvas.style.height = `${side}px`;
}

function showVerdict(image, actual) {
  const alone = result(image, unanswered());
  const [label, first, isAnswered] = [labelOf(actual), labelOf(alone), image.answers.some((code) => code !== null)];
  byId("prediction").textContent = isReal ? `${model.label.name} ${labelText(label)}` : labelText(label);
  byId("prediction").dataset.value = label;
  const agrees = !isReal && label === image.label;
  const record = !isLabelled ? "" : agrees ? "Agrees with the recorded label. " : `Recorded as ${labelText(image.label)}. `;
  const className = isReal ? "" : agrees ? "good" : "bad";
  byId("recorded").replaceChildren(element("span", { className }, record), label === first ? "" : `Before your answers: ${labelText(first)}.`);
  const [now, before] = isReal ? [[], []] : [softmax(actual), softmax(alone)];
  const shown = [...now.keys()].sort((a, b) => now[b] - now[a]).filter((c, rank) => rank < CLASSES_SHOWN || c === first);
  const rows = shown.map((c) => {
    const [name, text] = [model.label.classes[c], (isAnswered ? `${percent(before[c], 1)} → ` : "") + percent(now[c], 1)];
    return bar(name, text, now[c], { name, value: now[c], before: before[c] }, isAnswered ? before[c] : undefined);
  });
  byId("classes").replaceChildren(...rows);
  byId("why").textContent = `Why ${labelText(label)}`;
}

function showReasons(image, contributions) {
  const ranked = contributions.map((value, j) => [value, j]).sort((a, b) => Math.abs(b[0]) - Math.abs(a[0]));
  const longest = Math.max(Math.abs(ranked[0][0]), 0.5 * model.label.std); // small reasons look small
  const rows = ranked.slice(0, REASONS_SHOWN).map(([value, j]) => {
    const concept = model.concepts[j];
    const [seen, said] = [null, image.answers[j]].map((code) => valueText(concept, reading(image, concept, code)));
    const text = `${readable(concept.name)} — ${asEvidence() && seen !== said ? `seen as ${seen}, answered ${said}` : said}`;
    const signed = `${value < 0 ? "−" : "+"}${Math.abs(value).toFixed(2)}`;
    return Object.assign(bar(text, signed, value / longest, { name: concept.name, value }), { onpointerenter: () => showMap(j) });
  });
  byId("contributions").replaceChildren(...rows);
}

// An image needs attention if it is wrong or, where no label is recorded, if the model is not sure enough.
function mark(image) {
  const actual = result(image, image.answers);
  image.isOpen = !isReal && (isLabelled ? labelOf(actual) !== image.label : Math.max(...softmax(actual)) < model.sure);
  image.thumbnail.className = `${image.isOpen ? "wrong" : ""} ${hasAnswers(image) ? "answered" : ""}`;
  image.thumbnail.ariaLabel = [image.name, image.isOpen && (isLabelled ? "wrong" : "unsure"), hasAnswers(image) && "answered"].filter(Boolean).join(", ");
}

function showCounts() {
  const [open, answered] = [model.images.filter((image) => image.isOpen), model.images.filter(hasAnswers)];
  const state = isLabelled ? "wrong" : `under ${percent(model.sure)} sure`;
  byId("tally").textContent = `${isReal ? "" : `${open.length} of ${model.images.length} are ${state}. `}${answered.length} answered.`;
  byId("next-open").disabled = open.every((image) => image === current);
  byId("save").disabled = !answered.length;
  byId("reset").disabled = !hasAnswers(current);
  byId("use-recorded").ariaPressed = setAside !== null;
  byId("use-recorded").hidden = current.recorded.every((code) => code === null);
}

function show(image) {
  const isAnother = image !== current;
  if (isAnother) endTrial();
  current = image;
  const { actual, contributions, question } = (asEvidence() ? explainEvidence : explain)(image, image.answers, image.skipped);
  for (const other of model.images) other.thumbnail.ariaPressed = other === image;
  if (isAnother) {
    Object.assign(byId("picture"), { src: image.picture, alt: image.name });
    byId("file").textContent = image.name;
    byId("gallery").scrollLeft = image.thumbnail.offsetLeft - byId("gallery").clientWidth / 2;
  }
  mark(image);
  showCounts();
  showVerdict(image, actual);
  showReasons(image, contributions);
  model.concepts.forEach((concept, j) => showChips(image, concept, j, question?.concepts.includes(j)));
  showQuestion(image, question, asEvidence() && !isReal && Math.max(...softmax(actual)) >= model.sure);
  showMap(byId("concepts").contains(document.activeElement) ? mapped : question?.concepts[0]);
}

function nextOpen() {
  const after = model.images.indexOf(current) + 1;
  return [...model.images.slice(after), ...model.images.slice(0, after)].find((image) => image.isOpen);
}

for (const image of model.images) {
  restore(image);
  image.thumbnail = element("button", { title: image.name, onclick: () => show(image) }, element("img", { src: image.picture, alt: "" }));
  byId("gallery").append(image.thumbnail);
}
if (evidence) {
  const key = `cbm-report ${model.images[0].key} ${model.use}`;
  byId("use").value = stored(key) ?? model.use;
  byId("use").onchange = () => {
    stored(key, byId("use").value);
    model.images.forEach(mark);
    show(current);
  };
}
Object.assign(byId("next-open"), { textContent: isLabelled ? "Next wrong" : "Next unsure", hidden: isReal, onclick: () => show(nextOpen()) });
byId("reset").onclick = () => answer(model.concepts.map((_, j) => [j, null]));
byId("use-recorded").onclick = tryRecorded;
byId("annotator").value = stored(ANNOTATOR) ?? "";
byId("annotator").oninput = ({ target }) => stored(ANNOTATOR, target.value);
byId("save").onclick = () => {
  endTrial();
  show(current);
  if (model.images.some(hasAnswers)) saveAnswers(byId("annotator").value.trim());
};
byId("show-maps").parentElement.hidden = !model.images[0].maps;
byId("show-maps").onchange = byId("picture").onload = window.onresize = () => showMap();
window.onstorage = () => {
  endTrial();
  model.images.forEach(restore); // the same page in another tab
  model.images.forEach(mark);
  show(current);
};
rove(byId("gallery"));
buildChips();
model.images.forEach(mark);
show(nextOpen() ?? model.images[0]);
