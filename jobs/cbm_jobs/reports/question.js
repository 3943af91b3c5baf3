// The question beside the picture. It is no <form>, since a sandboxed frame such as MLflow's submits none.

const PAUSE = 350; // milliseconds for which a new question takes no answer

// The next question appears under the pointer, where the second half of a double click would answer it unread.
let followsAnAnswer = false;
let pause;

function ignoreRepeats() {
  followsAnAnswer = true;
  byId("choices").ariaDisabled = true;
  clearTimeout(pause);
  pause = setTimeout(() => (byId("choices").ariaDisabled = false), PAUSE);
}

const isPaused = () => byId("choices").ariaDisabled === "true";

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

function choice(text, pairs, cannotTell = false) {
  const onclick = () => {
    ignoreRepeats();
    answer(pairs(), cannotTell);
  };
  return element("button", { onclick }, text);
}

// The field for one concept of a question, and a function that reads its code.
function fieldOf(j) {
  const concept = model.concepts[j];
  const options = () => concept.categories.map((category, n) => new Option(category, n));
  const [input, read] = {
    binary: () => [element("input", { type: "checkbox" }), () => Number(input.checked)],
    real: () => [element("input", { type: "number", step: "any" }), () => zScore(concept, input)],
    categorical: () => [element("select", {}, new Option(""), ...options()), () => (input.value === "" ? null : Number(input.value))],
  }[concept.kind]();
  const label = element("label", { onpointerenter: () => showMap(j) }, input, shortName(concept));
  input.onfocus = () => showMap(j);
  return { j, label, read, isBinary: concept.kind === "binary" };
}

// An untouched list is no answer: saying no to all of it has its own button.
function fieldsAndButtons(concepts) {
  const fields = concepts.map(fieldOf);
  const [ticks, pairs] = [fields.filter((field) => field.isBinary), () => fields.map(({ j, read }) => [j, read()])];
  const send = Object.assign(choice("Answer", pairs), { id: "answer", disabled: true });
  const none = Object.assign(choice("none of these", pairs), { hidden: !ticks.length });
  const oninput = () => {
    send.disabled = !fields.some(({ read, isBinary }) => (isBinary ? read() : read() !== null));
    none.disabled = ticks.some(({ read }) => read());
  };
  const hint = ticks.length ? element("span", { className: "quiet" }, "Tick all that hold.") : "";
  return [element("div", { oninput }, hint, ...fields.map(({ label }) => label)), send, none];
}

function showQuestion(image, question, isSure) {
  const [box, concepts] = [byId("question"), question?.concepts ?? []];
  const only = concepts.length === 1 && model.concepts[concepts[0]];
  const hadFocus = box.contains(document.activeElement);
  const lead = isSure ? "Sure enough to stop. To go on, check " : "Check next: ";
  byId("next").replaceChildren(question ? lead : "Every question is answered.", element("b", {}, readable(only ? only.name : (question?.name ?? ""))));
  Object.assign(byId("next").dataset, { name: question?.name ?? "", sure: isSure });
  const asked = JSON.stringify([image.key, concepts, person]);
  if (box.dataset.asked === asked) return; // its ticks stay
  box.dataset.asked = asked;
  const parts = [];
  if (only && only.kind !== "real") {
    const codes = only.kind === "binary" ? [1, 0] : [...only.categories.keys()];
    parts.push(...codes.map((code) => choice(valueText(only, code), () => [[concepts[0], code]])));
  } else if (question) parts.push(...fieldsAndButtons(concepts));
  if (question) parts.push(choice("can't tell", () => concepts.map((j) => [j, null]), true));
  byId("choices").replaceChildren(...parts);
  if (hadFocus) (box.querySelector("input, select, button") ?? byId("next")).focus({ preventScroll: true });
}
