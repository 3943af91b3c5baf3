// Stores each person's answers in the browser, and saves them as the table that --answers reads.

const ANNOTATOR_KEY = "cbm-report annotator";

let person = ""; // who is answering. Answers without a name are kept under ""

// Return the result of `action`. If the browser's storage is forbidden or full, show a warning and return null.
function tryStorage(action) {
  try {
    return action();
  } catch {
    byId("no-storage").hidden = false;
    return null;
  }
}

const readStorage = (key) => tryStorage(() => JSON.parse(localStorage.getItem(key)));
const writeStorage = (key, value) => tryStorage(() => localStorage.setItem(key, JSON.stringify(value)));

// Return the current person's answers for an image, and the concepts that they could not tell.
const answersOf = (image) => image.people.get(person) ?? { answers: noAnswers(), skipped: [] };
const hasAnswers = (image) => image.people.has(person);
// Return the images for which the person `name` has answers.
const imagesOf = (name) => model.images.filter((image) => image.people.has(name));
// Return the names of all who have answered.
const allPeople = () => [...new Set(model.images.flatMap((image) => [...image.people.keys()]))];
const countWithNoun = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

// Write everyone's answers for an image to the browser's storage.
function storeAnswers(image) {
  writeStorage(`cbm-report people ${image.key}`, [...image.people]);
  byId("save-status").textContent = "The answers have changed since you saved them.";
}

// Read everyone's answers for an image from the browser's storage.
function restoreAnswers(image) {
  const people = readStorage(`cbm-report people ${image.key}`);
  const ofOnePerson = readStorage(`cbm-report ${image.key}`); // as a page of release 0.1 stored them
  image.people = new Map(people ?? []);
  if (people || !ofOnePerson) return;
  image.people.set((readStorage(ANNOTATOR_KEY) ?? "").trim(), ofOnePerson);
  storeAnswers(image);
}

// Set the current person's answers for an image, and store them.
function keepAnswers(image, given) {
  if (given.skipped.length || given.answers.some((code) => code !== null)) image.people.set(person, given);
  else image.people.delete(person);
  storeAnswers(image);
}

// Set who is answering. Case and spaces are ignored, so "ana" is the Ana who has answered before.
function choosePerson(typed) {
  const normalised = (name) => name.normalize("NFKC").toLowerCase().replace(/\s+/g, " ").trim();
  person = allPeople().find((name) => normalised(name) === normalised(typed)) ?? typed.trim();
}

// Move the answers of `name` to the current person, who gave their name late or had mistyped it.
function takeOverAnswers(name) {
  for (const image of imagesOf(name)) {
    image.people.set(person, image.people.get(name));
    image.people.delete(name);
    storeAnswers(image);
  }
  showAll();
}

// List the other people whose answers this page holds.
function showPeople() {
  const names = allPeople();
  const lines = names
    .filter((name) => name !== person)
    .map((name) => {
      const images = imagesOf(name);
      const text = `Kept separately, and saved too: the answers ${name ? `of ${name}` : "without a name"} for ${countWithNoun(images.length, "image")}.`;
      const canTakeOver = person && !images.some(hasAnswers);
      return element(
        "p",
        {},
        text,
        canTakeOver ? element("button", { onclick: () => takeOverAnswers(name) }, "They are mine") : "",
      );
    });
  byId("others").replaceChildren(...lines);
  byId("save").disabled = !names.length;
  if (!byId("table-text").hidden) byId("csv").value = answersAsCsv();
}

// Return one answer as a cell of the saved table, in the data's units.
function answerCell({ answers, skipped }, concept, j) {
  const code = answers[j];
  if (code === null) return skipped.includes(j) ? "can't tell" : "";
  if (concept.kind === "real") return Number((code * concept.std + concept.mean).toPrecision(7));
  return concept.kind === "binary" ? code : concept.categories[code];
}

// Return everyone's answers as CSV. A text that a spreadsheet would run as a formula is escaped.
function answersAsCsv() {
  const hasNames = allPeople().some(Boolean);
  const ifNamed = (text) => (hasNames ? [text] : []);
  const rows = model.images.flatMap((image) =>
    [...image.people].map(([name, given]) => [
      image.name,
      ...ifNamed(name),
      ...model.concepts.map((concept, j) => answerCell(given, concept, j)),
    ]),
  );
  const header = ["image", ...ifNamed("annotator"), ...model.concepts.map((concept) => concept.name)];
  return csvText([header, ...rows], model.formula);
}

// Download the answers. Inside a frame such as MLflow's, also show them as text: a frame may block downloads silently.
function saveAnswers() {
  const isFramed = window.top !== window;
  download("answers.csv", answersAsCsv());
  byId("saved").hidden = false;
  byId("save-status").textContent = isFramed
    ? "Inside another page, such as cbm ui, downloads may be blocked. Copy this text into a file named answers.csv."
    : "Look for answers.csv among your downloads.";
  if (isFramed) showAsText();
}

// Show the table of answers in a text box, selected for copying.
function showAsText() {
  byId("as-text").hidden = true;
  byId("table-text").hidden = false;
  byId("csv").value = answersAsCsv();
  byId("csv").select();
}

// Copy the table to the clipboard. It uses execCommand, because a sandboxed frame refuses navigator.clipboard.
function copyText() {
  byId("csv").select();
  const isCopied = document.execCommand("copy");
  byId("save-status").textContent =
    `${isCopied ? "Copied." : "Press Ctrl+C or ⌘C to copy it."} Paste it into a file named answers.csv.`;
}
