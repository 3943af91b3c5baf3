// The question beside the picture. It uses no <form>, because a sandboxed frame such as MLflow's cannot submit one.

const PAUSE_MS = 350; // a new question takes no answer for this long

// The next question appears under the pointer, where the second half of a double click would answer it unread.
let followsAnAnswer = false;
let pauseTimer;

// Disable the choices for a moment, and ignore the rest of a double click.
function ignoreRepeats() {
  followsAnAnswer = true;
  byId("choices").ariaDisabled = true;
  clearTimeout(pauseTimer);
  pauseTimer = setTimeout(() => (byId("choices").ariaDisabled = false), PAUSE_MS);
}

const isPaused = () => byId("choices").ariaDisabled === "true";

// Stop a click that belongs to the same double click as an answer, or that comes during the pause.
function dropRepeatedClick(event) {
  followsAnAnswer = (followsAnAnswer && event.detail > 1) || (isPaused() && byId("choices").contains(event.target));
  if (!followsAnAnswer) return;
  event.preventDefault();
  event.stopPropagation();
}

document.addEventListener("click", dropRepeatedClick, true);
byId("choices").onkeydown = (event) => {
  if (event.key !== "Enter") return;
  if (event.repeat) event.preventDefault();
  else if (event.target.matches("input")) {
    event.preventDefault();
    byId("answer").click();
  }
};

// Return a button that answers with the result of `pairs()`.
function choiceButton(text, pairs, cannotTell = false) {
  const onclick = () => {
    ignoreRepeats();
    applyAnswers(pairs(), cannotTell);
  };
  return element("button", { onclick }, text);
}

// Return the field for concept `j` of a question, with a function `read` that gives its code.
function createField(j) {
  const concept = model.concepts[j];
  const options = () => concept.categories.map((category, n) => new Option(category, n));
  const [input, read] = {
    binary: () => [element("input", { type: "checkbox" }), () => Number(input.checked)],
    real: () => [element("input", { type: "number", step: "any" }), () => zScore(concept, input)],
    categorical: () => [
      element("select", {}, new Option(""), ...options()),
      () => (input.value === "" ? null : Number(input.value)),
    ],
  }[concept.kind]();
  const label = element("label", { onpointerenter: () => showMap(j) }, input, shortName(concept));
  input.onfocus = () => showMap(j);
  return { j, label, read, isBinary: concept.kind === "binary" };
}

// Return the fields and buttons of a question about several concepts, or about a real one.
// An untouched list is not an answer: "none of these" has a button of its own.
function createAnswerForm(concepts) {
  const fields = concepts.map(createField);
  const ticks = fields.filter((field) => field.isBinary);
  const pairs = () => fields.map(({ j, read }) => [j, read()]);
  const send = Object.assign(choiceButton("Answer", pairs), { id: "answer", disabled: true });
  const none = Object.assign(choiceButton("none of these", pairs), { hidden: !ticks.length });
  const oninput = () => {
    send.disabled = !fields.some(({ read, isBinary }) => (isBinary ? read() : read() !== null));
    none.disabled = ticks.some(({ read }) => read());
  };
  const hint = ticks.length ? element("span", { className: "quiet" }, "Tick all that apply.") : "";
  return [element("div", { oninput }, hint, ...fields.map(({ label }) => label)), send, none];
}

// Show the next question with its choices. `isSure` says that the model is already sure enough to stop.
function showQuestion(image, question, isSure) {
  const box = byId("question");
  const concepts = question?.concepts ?? [];
  const only = concepts.length === 1 && model.concepts[concepts[0]];
  const hadFocus = box.contains(document.activeElement);
  const lead = isSure ? "Sure enough to stop. To go on, check " : "Check next: ";
  byId("next").replaceChildren(
    question ? lead : "Every question is answered.",
    element("b", {}, readableName(only ? only.name : (question?.name ?? ""))),
  );
  Object.assign(byId("next").dataset, { name: question?.name ?? "", sure: isSure });
  const asked = JSON.stringify([image.key, concepts, person]);
  if (box.dataset.asked === asked) return; // the same question keeps its ticks
  box.dataset.asked = asked;
  const parts = [];
  if (only && only.kind !== "real") {
    const codes = only.kind === "binary" ? [1, 0] : [...only.categories.keys()];
    parts.push(...codes.map((code) => choiceButton(valueText(only, code), () => [[concepts[0], code]])));
  } else if (question) parts.push(...createAnswerForm(concepts));
  if (question) parts.push(choiceButton("can't tell", () => concepts.map((j) => [j, null]), true));
  byId("choices").replaceChildren(...parts);
  if (hadFocus) (box.querySelector("input, select, button") ?? byId("next")).focus({ preventScroll: true });
}
