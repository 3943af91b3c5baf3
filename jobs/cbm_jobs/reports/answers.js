// Keeps the answers through a reload, and saves them as the table that --answers reads.

const ANNOTATOR = "cbm-report annotator";

// A browser may forbid storage, or have it full.
function stored(key, value) {
  try {
    if (value === undefined) return JSON.parse(localStorage.getItem(key));
    value === null ? localStorage.removeItem(key) : localStorage.setItem(key, JSON.stringify(value));
  } catch {
    document.getElementById("no-storage").hidden = false;
  }
  return null;
}

const hasAnswers = (image) => image.skipped.length > 0 || image.answers.some((code) => code !== null);

function restore(image) {
  Object.assign(image, stored(`cbm-report ${image.key}`) ?? { answers: unanswered(), skipped: [] });
}

function keep(image) {
  stored(`cbm-report ${image.key}`, hasAnswers(image) ? { answers: image.answers, skipped: image.skipped } : null);
}

function answerCell(image, concept, j) {
  const code = image.answers[j];
  if (code === null) return image.skipped.includes(j) ? "can't tell" : "";
  if (concept.kind === "real") return Number((code * concept.std + concept.mean).toPrecision(7));
  return concept.kind === "binary" ? code : concept.categories[code];
}

function answersAsCsv(annotator) {
  const formula = new RegExp(`^(?:${model.formula})`);
  const cell = (value) => (typeof value === "number" ? value : `"${(formula.test(value) ? `'${value}` : value).replaceAll('"', '""')}"`);
  const who = (text) => (annotator ? [text] : []);
  const rows = model.images.filter(hasAnswers).map((image) => {
    return [image.name, ...who(annotator), ...model.concepts.map((concept, j) => answerCell(image, concept, j))];
  });
  const header = ["image", ...who("annotator"), ...model.concepts.map((concept) => concept.name)];
  return `\ufeff${[header, ...rows].map((row) => `${row.map(cell).join(",")}\r\n`).join("")}`; // the mark is for Excel
}

function saveAnswers(annotator) {
  const href = URL.createObjectURL(new Blob([answersAsCsv(annotator)], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "answers.csv" }).click();
}
