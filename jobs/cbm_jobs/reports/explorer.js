// Shows the current image with its prediction and its maps, and moves between the images.

const CLASSES_SHOWN = 5;
const DARKEST = 0.75;
const labelText = (label) => (isReal ? rounded(label) : model.label.classes[label]);
const labelOf = (values) => (isReal ? values[0] : argmax(values));
const isLabelled = model.images[0].label !== null;
const asEvidence = () => byId("use").value === "evidence";
const result = (image, answers) => (asEvidence() ? weighed : outputs)(image, answers);

let current;
let mapped = 0; // the concept whose map is shown
let trial = null; // the current image's recorded values, while they are tried out. They are never kept or saved

const inUse = (image) => (trial && image === current ? trial : answersOf(image));

function answer(pairs, cannotTell = false) {
  const given = { answers: [...inUse(current).answers], skipped: inUse(current).skipped };
  for (const [j, code] of pairs) {
    given.answers[j] = code;
    given.skipped = [...given.skipped.filter((other) => other !== j), ...(cannotTell ? [j] : [])];
  }
  if (trial) trial = given;
  else keep(current, given);
  show(current);
}

function toggleTrial() {
  trial = trial ? null : { answers: [...current.recorded], skipped: [] };
  show(current);
}

function reset() {
  ignoreRepeats();
  if (trial) toggleTrial();
  else answer(model.concepts.map((_, j) => [j, null]));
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
  const [label, first, isAnswered] = [labelOf(actual), labelOf(alone), inUse(image).answers.some((code) => code !== null)];
  byId("prediction").textContent = isReal ? `${model.label.name} ${labelText(label)}` : labelText(label);
  byId("prediction").dataset.value = label;
  const agrees = !isReal && label === image.label;
  const record = !isLabelled ? "" : agrees ? "Agrees with the recorded label. " : `Recorded as ${labelText(image.label)}. `;
  const className = isReal ? "" : agrees ? "good" : "bad";
  byId("recorded").replaceChildren(element("span", { className }, record), label === first ? "" : `From the image alone: ${labelText(first)}.`);
  const [now, before] = isReal ? [[], []] : [softmax(actual), softmax(alone)];
  const shown = [...now.keys()].sort((a, b) => now[b] - now[a]).filter((c, rank) => rank < CLASSES_SHOWN || c === first);
  const rows = shown.map((c) => {
    const [name, text] = [model.label.classes[c], (isAnswered ? `${percent(before[c], 1)} → ` : "") + percent(now[c], 1)];
    return bar(name, text, now[c], { name, value: now[c], before: before[c] }, isAnswered ? before[c] : undefined);
  });
  byId("classes").replaceChildren(...rows);
  byId("why").textContent = `Why ${labelText(label)}`;
}

// An image needs attention if it is wrong or, where no label is recorded, if the model is not sure enough.
function mark(image) {
  const actual = result(image, answersOf(image).answers);
  image.isOpen = !isReal && (isLabelled ? labelOf(actual) !== image.label : Math.max(...softmax(actual)) < model.sure);
  image.thumbnail.className = `${image.isOpen ? "wrong" : ""} ${hasAnswers(image) ? "answered" : ""}`;
  image.thumbnail.ariaLabel = [image.name, image.isOpen && (isLabelled ? "wrong" : "unsure"), hasAnswers(image) && "answered"].filter(Boolean).join(", ");
}

function showCounts() {
  const [open, answered] = [model.images.filter((image) => image.isOpen), model.images.filter(hasAnswers)];
  const state = isLabelled ? "wrong" : `under ${percent(model.sure)} sure`;
  byId("tally").textContent = `${isReal ? "" : `${open.length} of ${model.images.length} are ${state}. `}${answered.length} answered.`;
  byId("next-open").disabled = open.every((image) => image === current);
  byId("reset").disabled = !trial && !hasAnswers(current);
  byId("use-recorded").ariaPressed = trial !== null;
  byId("use-recorded").hidden = current.recorded.every((code) => code === null);
  byId("in-trial").hidden = !trial;
  byId("about-evidence").hidden = !asEvidence();
  byId("about-override").hidden = asEvidence();
}

function show(image) {
  const isAnother = image !== current;
  if (isAnother) trial = null;
  current = image;
  const { answers, skipped } = inUse(image);
  const explanation = (asEvidence() ? explainEvidence : explain)(image, answers, skipped);
  const { actual, question } = explanation;
  for (const other of model.images) other.thumbnail.ariaPressed = other === image;
  if (isAnother) {
    Object.assign(byId("picture"), { src: image.picture, alt: image.name });
    byId("file").textContent = image.name;
    byId("gallery").scrollLeft = image.thumbnail.offsetLeft - byId("gallery").clientWidth / 2;
  }
  mark(image);
  showCounts();
  showPeople();
  showVerdict(image, actual);
  showReasons(image, explanation);
  showRules(image, actual);
  model.concepts.forEach((concept, j) => showChips(image, concept, j, question?.concepts.includes(j)));
  showQuestion(image, question, asEvidence() && !isReal && Math.max(...softmax(actual)) >= model.sure);
  showMap(byId("concepts").contains(document.activeElement) ? mapped : question?.concepts[0]);
}

function showAll() {
  model.images.forEach(mark);
  show(current);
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
Object.assign(byId("use"), { value: model.use, onchange: showAll });
Object.assign(byId("next-open"), { textContent: isLabelled ? "Next wrong" : "Next unsure", hidden: isReal, onclick: () => show(nextOpen()) });
byId("reset").onclick = reset;
byId("use-recorded").onclick = toggleTrial;
byId("annotator").value = stored(ANNOTATOR) ?? "";
byId("annotator").oninput = ({ target }) => {
  stored(ANNOTATOR, target.value);
  choosePerson(target.value);
  showAll();
};
byId("save").onclick = saveAnswers;
byId("as-text").onclick = showAsText;
byId("copy").onclick = copyText;
byId("show-maps").parentElement.hidden = !model.images[0].maps;
byId("show-maps").onchange = byId("picture").onload = window.onresize = () => showMap();
window.onstorage = () => {
  model.images.forEach(restore); // the same page in another tab
  showAll();
};
choosePerson(byId("annotator").value);
rove(byId("gallery"));
buildChips();
model.images.forEach(mark);
show(nextOpen() ?? model.images[0]);
