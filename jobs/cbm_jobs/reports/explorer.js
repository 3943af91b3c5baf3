// Shows the current image with its prediction and its maps, and moves between the images.

const CLASSES_SHOWN = 5;
const DARKEST = 0.75; // the opacity of a map where the model sees nothing of the concept
const labelText = (label) => (isReal ? rounded(label) : model.label.classes[label]);
const labelOf = (values) => (isReal ? values[0] : argmax(values));
const isLabelled = model.images[0].label !== null;
const asEvidence = () => byId("use").value === "evidence";
// Return the head's outputs for these answers, as evidence or as overrides, whichever is selected.
const predictWith = (image, answers) => (asEvidence() ? outputsWithEvidence : headOutputs)(image, answers);

let current; // the image that is shown
let mapped = 0; // the concept whose map is shown
let triedValues = null; // the current image's recorded values, while they are tried out. They are never kept or saved

// Return whether a prediction with these outputs may stand, so that no more questions are needed.
// With a promise, that is only so where the promise covers it.
function isSureEnough(image, outputs, { answers, skipped }) {
  if (isReal || image.unfamiliar) return false;
  if (!model.promise) return Math.max(...softmax(outputs)) >= model.sure;
  const asked = new Set(model.concepts.filter((_, j) => answers[j] !== null || skipped.includes(j)).map((c) => c.group));
  if (asked.size > (asEvidence() ? model.promise.most_questions : 0)) return false;
  const covered = (model.promise.most_questions ? outputsWithEvidence : headOutputs)(image, answers);
  return Math.max(...softmax(covered)) >= model.promise.threshold;
}

// Return the answers that count for an image: the recorded values while they are tried, or else the person's.
const activeAnswers = (image) => (triedValues && image === current ? triedValues : answersOf(image));

// Answer concepts of the current image. `pairs` holds a concept's position and its code, or null to clear it.
function applyAnswers(pairs, cannotTell = false) {
  const given = { answers: [...activeAnswers(current).answers], skipped: activeAnswers(current).skipped };
  for (const [j, code] of pairs) {
    given.answers[j] = code;
    given.skipped = [...given.skipped.filter((other) => other !== j), ...(cannotTell ? [j] : [])];
  }
  if (triedValues) triedValues = given;
  else keepAnswers(current, given);
  showImage(current);
}

// Start or stop trying the current image's recorded values.
function toggleRecorded() {
  triedValues = triedValues ? null : { answers: [...current.recorded], skipped: [] };
  showImage(current);
}

// Stop trying the recorded values, or else clear the person's answers for the current image.
function resetAnswers() {
  ignoreRepeats();
  if (triedValues) toggleRecorded();
  else applyAnswers(model.concepts.map((_, j) => [j, null]));
}

// Return a row with a name, a value as `text`, and a bar of length `share`. `before` adds a second, thin bar.
// `data` becomes the data attributes of the row.
function barRow(name, text, share, data, before) {
  const line = element("i");
  line.style.width = percent(Math.abs(share), 1);
  const row = element(
    "div",
    { className: share < 0 ? "against" : "" },
    element("span", {}, name),
    element("output", {}, text),
    line,
  );
  if (before !== undefined) row.appendChild(element("i", { className: "before" })).style.width = percent(before, 1);
  Object.assign(row.dataset, data);
  return row;
}

// Darken the parts of the picture in which the model does not see concept `j`, if maps are switched on.
function showMap(j = mapped) {
  const canvas = byId("map");
  const picture = byId("picture");
  const isOn = Boolean(current.maps) && byId("show-maps").checked;
  mapped = j;
  showSpots(j);
  canvas.hidden = !isOn;
  byId("mapped").textContent = isOn ? readableName(model.concepts[j].name) : "";
  if (!isOn) return;
  const all = (current.mapBytes ??= decodeBytes(current.maps));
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

// Show the predicted label, the recorded one, and the likeliest classes before and after the answers.
function showPrediction(image, actual) {
  const alone = predictWith(image, noAnswers());
  const label = labelOf(actual);
  const labelAlone = labelOf(alone);
  const isAnswered = activeAnswers(image).answers.some((code) => code !== null);
  byId("prediction").textContent = isReal ? `${model.label.name} ${labelText(label)}` : labelText(label);
  byId("prediction").dataset.value = label;
  const agrees = !isReal && label === image.label;
  let record = "";
  if (isLabelled) record = agrees ? "Agrees with the recorded label. " : `Recorded as ${labelText(image.label)}. `;
  let className = "";
  if (!isReal) className = agrees ? "good" : "bad";
  byId("recorded").replaceChildren(
    element("span", { className }, record),
    label === labelAlone ? "" : `From the image alone: ${labelText(labelAlone)}.`,
  );
  byId("unfamiliar").hidden = !image.unfamiliar;
  byId("abstains").hidden = !model.promise || isSureEnough(image, actual, activeAnswers(image));
  const now = isReal ? [] : softmax(actual);
  const before = isReal ? [] : softmax(alone);
  const shown = [...now.keys()]
    .sort((a, b) => now[b] - now[a])
    .filter((c, rank) => rank < CLASSES_SHOWN || c === labelAlone);
  const rows = shown.map((c) => {
    const name = model.label.classes[c];
    const text = (isAnswered ? `${percent(before[c], 1)} → ` : "") + percent(now[c], 1);
    return barRow(name, text, now[c], { name, value: now[c], before: before[c] }, isAnswered ? before[c] : undefined);
  });
  byId("classes").replaceChildren(...rows);
  byId("why").textContent = `Why ${labelText(label)}`;
}

// Mark an image's thumbnail if it has answers or needs attention.
// It needs attention if it is wrong or, where no label is recorded, if the model is not sure enough.
function updateThumbnail(image) {
  const actual = predictWith(image, answersOf(image).answers);
  image.needsAttention =
    !isReal && (isLabelled ? labelOf(actual) !== image.label : !isSureEnough(image, actual, answersOf(image)));
  image.thumbnail.className = `${image.needsAttention ? "wrong" : ""} ${hasAnswers(image) ? "answered" : ""}`;
  image.thumbnail.ariaLabel = [
    image.name,
    image.needsAttention && (isLabelled ? "wrong" : "unsure"),
    image.unfamiliar && "unfamiliar",
    hasAnswers(image) && "answered",
  ]
    .filter(Boolean)
    .join(", ");
}

// Update the count of wrong and answered images, and which buttons and notes are active.
function showCounts() {
  const open = model.images.filter((image) => image.needsAttention);
  const answered = model.images.filter(hasAnswers);
  const state = isLabelled ? "wrong" : `unfamiliar or under ${percent(model.promise?.threshold ?? model.sure)} sure`;
  byId("tally").textContent =
    `${isReal ? "" : `${open.length} of ${model.images.length} are ${state}. `}${answered.length} answered.`;
  byId("next-open").disabled = open.every((image) => image === current);
  byId("reset").disabled = !triedValues && !hasAnswers(current);
  byId("use-recorded").ariaPressed = triedValues !== null;
  byId("use-recorded").hidden = current.recorded.every((code) => code === null);
  byId("in-trial").hidden = !triedValues;
  byId("about-evidence").hidden = !asEvidence();
  byId("about-override").hidden = asEvidence();
}

// Make this the current image, and update every part of the page.
function showImage(image) {
  const isAnother = image !== current;
  if (isAnother) triedValues = null;
  current = image;
  const { answers, skipped } = activeAnswers(image);
  const explanation = (asEvidence() ? explainEvidence : explainOverrides)(image, answers, skipped);
  const { actual, question } = explanation;
  for (const other of model.images) other.thumbnail.ariaPressed = other === image;
  if (isAnother) {
    Object.assign(byId("picture"), { src: image.picture, alt: image.name });
    byId("file").textContent = image.name;
    byId("gallery").scrollLeft = image.thumbnail.offsetLeft - byId("gallery").clientWidth / 2;
  }
  updateThumbnail(image);
  showCounts();
  showPeople();
  showPrediction(image, actual);
  showReasons(image, explanation);
  showRules(image, actual);
  model.concepts.forEach((concept, j) => showChips(image, concept, j, question?.concepts.includes(j)));
  showQuestion(image, question, asEvidence() && isSureEnough(image, actual, { answers, skipped }));
  showMap(byId("concepts").contains(document.activeElement) ? mapped : question?.concepts[0]);
}

// Update all thumbnails and the current image, after a change that affects every image.
function showAll() {
  model.images.forEach(updateThumbnail);
  showImage(current);
}

// Return the next image that needs attention, starting again from the first if necessary.
function nextNeedingAttention() {
  const after = model.images.indexOf(current) + 1;
  return [...model.images.slice(after), ...model.images.slice(0, after)].find((image) => image.needsAttention);
}

// Start the page.
for (const image of model.images) {
  restoreAnswers(image);
  image.thumbnail = element(
    "button",
    { title: image.name, onclick: () => showImage(image) },
    element("img", { src: image.picture, alt: "" }),
  );
  byId("gallery").append(image.thumbnail);
}
Object.assign(byId("use"), { value: model.use, onchange: showAll });
Object.assign(byId("next-open"), {
  textContent: isLabelled ? "Next wrong" : "Next unsure",
  hidden: isReal,
  onclick: () => showImage(nextNeedingAttention()),
});
byId("reset").onclick = resetAnswers;
byId("use-recorded").onclick = toggleRecorded;
byId("annotator").value = readStorage(ANNOTATOR_KEY) ?? "";
byId("annotator").oninput = ({ target }) => {
  writeStorage(ANNOTATOR_KEY, target.value);
  choosePerson(target.value);
  showAll();
};
byId("save").onclick = saveAnswers;
byId("as-text").onclick = showAsText;
byId("copy").onclick = copyText;
byId("show-maps").parentElement.hidden = !model.images[0].maps;
byId("show-maps").onchange = byId("picture").onload = window.onresize = () => showMap();
window.onstorage = () => {
  model.images.forEach(restoreAnswers); // the same page in another tab
  showAll();
};
choosePerson(byId("annotator").value);
enableArrowKeys(byId("gallery"));
buildChips();
model.images.forEach(updateThumbnail);
showImage(nextNeedingAttention() ?? model.images[0]);
