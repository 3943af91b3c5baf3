// Keeps each person's answers apart and through a reload, and saves them as the table that --answers reads.

const ANNOTATOR = "cbm-report annotator";

let person = ""; // who is answering. Answers without a name are kept under ""

// A browser may forbid storage, or have it full.
function stored(key, value) {
  try {
    if (value === undefined) return JSON.parse(localStorage.getItem(key));
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    byId("no-storage").hidden = false;
  }
  return null;
}

const answersOf = (image) => image.people.get(person) ?? { answers: unanswered(), skipped: [] };
const hasAnswers = (image) => image.people.has(person);
const imagesOf = (name) => model.images.filter((image) => image.people.has(name));
const everyone = () => [...new Set(model.images.flatMap((image) => [...image.people.keys()]))];
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function store(image) {
  stored(`cbm-report people ${image.key}`, [...image.people]);
  byId("save-status").textContent = "The answers have changed since you saved them.";
}

function restore(image) {
  const [people, ofOnePerson] = [stored(`cbm-report people ${image.key}`), stored(`cbm-report ${image.key}`)];
  image.people = new Map(people ?? []);
  if (people || !ofOnePerson) return;
  image.people.set((stored(ANNOTATOR) ?? "").trim(), ofOnePerson); // as a page of release 0.1 stored them
  store(image);
}

function keep(image, given) {
  if (given.skipped.length || given.answers.some((code) => code !== null)) image.people.set(person, given);
  else image.people.delete(person);
  store(image);
}

// "ana" is the Ana who has answered before.
function choosePerson(typed) {
  const folded = (name) => name.normalize("NFKC").toLowerCase().replace(/\s+/g, " ").trim();
  person = everyone().find((name) => folded(name) === folded(typed)) ?? typed.trim();
}

// For someone who gives their name late, or had mistyped it.
function takeOver(name) {
  for (const image of imagesOf(name)) {
    image.people.set(person, image.people.get(name)).delete(name);
    store(image);
  }
  showAll();
}

function showPeople() {
  const names = everyone();
  const lines = names.filter((name) => name !== person).map((name) => {
    const images = imagesOf(name);
    const text = `Kept apart, and saved too: the answers ${name ? `of ${name}` : "without a name"} for ${counted(images.length, "image")}.`;
    const canTakeOver = person && !images.some(hasAnswers);
    return element("p", {}, text, canTakeOver ? element("button", { onclick: () => takeOver(name) }, "They are mine") : "");
  });
  byId("others").replaceChildren(...lines);
  byId("save").disabled = !names.length;
  if (!byId("table-text").hidden) byId("csv").value = answersAsCsv();
}

function answerCell({ answers, skipped }, concept, j) {
  const code = answers[j];
  if (code === null) return skipped.includes(j) ? "can't tell" : "";
  if (concept.kind === "real") return Number((code * concept.std + concept.mean).toPrecision(7));
  return concept.kind === "binary" ? code : concept.categories[code];
}

function answersAsCsv() {
  const formula = new RegExp(`^(?:${model.formula})`);
  const cell = (value) => (typeof value === "number" ? value : `"${(formula.test(value) ? `'${value}` : value).replaceAll('"', '""')}"`);
  const hasNames = everyone().some(Boolean);
  const who = (text) => (hasNames ? [text] : []);
  const rows = model.images.flatMap((image) =>
    [...image.people].map(([name, given]) => [image.name, ...who(name), ...model.concepts.map((concept, j) => answerCell(given, concept, j))]),
  );
  const header = ["image", ...who("annotator"), ...model.concepts.map((concept) => concept.name)];
  return [header, ...rows].map((row) => `${row.map(cell).join(",")}\r\n`).join("");
}

// A frame such as MLflow's may forbid downloads, and a page is not told when one is blocked.
function saveAnswers() {
  const isFramed = window.top !== window;
  const href = URL.createObjectURL(new Blob(["\ufeff", answersAsCsv()], { type: "text/csv" })); // the mark is for Excel
  element("a", { href, download: "answers.csv" }).click();
  byId("saved").hidden = false;
  byId("save-status").textContent = isFramed
    ? "Inside another page, such as cbm ui, downloads may be blocked. Copy this text into a file named answers.csv."
    : "Look for answers.csv among your downloads.";
  if (isFramed) showAsText();
}

function showAsText() {
  byId("as-text").hidden = true;
  byId("table-text").hidden = false;
  byId("csv").value = answersAsCsv();
  byId("csv").select();
}

// navigator.clipboard is refused in a sandboxed frame.
function copyText() {
  byId("csv").select();
  const isCopied = document.execCommand("copy");
  byId("save-status").textContent = `${isCopied ? "Copied." : "Press Ctrl+C or ⌘C to copy it."} Paste it into a file named answers.csv.`;
}
