// Shows two sums that each give the current prediction: the concepts' contributions, and each class's rule.

const REASONS_SHOWN = 10;

// Format a number with so many decimals and a real minus sign, and never as −0.
const fixed = (value, digits) => (Number(value.toFixed(digits)) || 0).toFixed(digits).replace("-", "−");
// Format a score with its sign, also if it is positive.
const signed = (value) => fixed(value, model.decimals).replace(/^(?!−)/, "+");

// Describe what a concept counts as in the label head, and how likely the model finds it. The two can disagree.
function readingText(image, concept) {
  const beliefs = unitsOf(image, concept, null);
  const degrees = degreesOf(image, concept, null);
  if (concept.kind === "real") return `read as ${valueText(concept, beliefs[0])}`;
  const unit = argmax(degrees);
  const value = valueText(concept, concept.kind === "binary" ? Number(degrees[0] > 0.5) : unit);
  return `counts as ${value} (${fixed(degrees[unit], 2)}), ${percent(beliefs[unit])} likely`;
}

// Describe concept `j` under its contribution: how the model read it, and any answer.
function reasonText(image, j, ofAnswers) {
  const concept = model.concepts[j];
  const code = activeAnswers(image).answers[j];
  if (code === null) return readingText(image, concept);
  if (!asEvidence()) return `set to ${valueText(concept, code)}`;
  return `${readingText(image, concept)}; ${triedValues ? "recorded as" : "you said"} ${valueText(concept, code)} (${signed(ofAnswers[j])})`;
}

// Describe the part of the score that no single concept contributes.
function remainderText() {
  if (model.images[0].predicted.length > unitCount) return "the start, and what else the embeddings hold of the image";
  return layers.length > 1 ? "the start, and how the concepts act together" : "the start, with every concept neutral";
}

// Show the largest contributions, and the lines that complete their sum.
function showReasons(image, { actual, contributions, ofAnswers }) {
  const ranked = contributions
    .map((value, j) => [value, j])
    .filter(([value, j]) => model.concepts[j].varies || Math.abs(value) > 1e-3);
  ranked.sort((a, b) => Math.abs(b[0]) - Math.abs(a[0]));
  const longest = Math.max(Math.abs(ranked[0][0]), 0.5 * model.label.std); // small reasons look small
  const rows = ranked.slice(0, REASONS_SHOWN).map(([value, j]) => {
    const { name, sight } = model.concepts[j];
    const doubt = { recited: " (recited)", partly: " (partly seen)" }[sight?.verdict];
    const text = element(
      "span",
      {},
      readableName(name),
      doubt ? element("em", { className: sight.verdict === "recited" ? "bad" : "", title: sight.reason }, doubt) : "",
      element("small", { className: "quiet" }, reasonText(image, j, ofAnswers)),
    );
    return Object.assign(barRow(text, signed(value), value / longest, { name, value }), {
      onpointerenter: () => showMap(j),
    });
  });
  byId("contributions").replaceChildren(...rows);
  const others = ranked.slice(REASONS_SHOWN).map(([value]) => value);
  const total = winnerScore(actual, argmax(actual));
  const line = (text, value, className = "") =>
    element("div", { className }, element("span", {}, text), element("output", {}, signed(value)));
  byId("sum").replaceChildren(
    others.length ? line(countWithNoun(others.length, "other concept"), sum(others)) : "",
    line(remainderText(), total - sum(contributions)),
    line(isReal ? model.label.name : "score above the average class", total, "total"),
  );
}

// Work out each class's rule for this image, and sort the classes by their scores.
function showRules(image, actual) {
  const cards = [...document.querySelectorAll(".rule")];
  if (!cards.length) return;
  const { answers } = activeAnswers(image);
  const overrides = asEvidence() ? noAnswers() : answers;
  const centred = (values) => {
    const centre = isReal ? 0 : mean(values);
    return values.map((value) => value - centre);
  };
  const degrees = model.concepts.flatMap((concept, j) => degreesOf(image, concept, overrides[j]));
  const byHead = headOutputs(image, overrides);
  const temperature = asEvidence() ? evidence.temperature : 1;
  const byRule = model.rulesAreCentred ? centred(byHead) : byHead;
  const ofAnswers = centred(actual.map((value, c) => value - byHead[c] / temperature));
  const chances = softmax(actual);
  const average = `Here the average class scores ${signed(mean(byHead) / temperature)}, and “Why” counts from there.`;
  byId("average").textContent = isReal || model.rulesAreCentred ? "" : average;
  cards.forEach((card, c) => {
    const fill = (line, value, isShown = true) => {
      line.hidden = !isShown;
      line.querySelector("output").textContent = signed(value);
      return value;
    };
    const line = (name) => card.querySelector(`.${name}`);
    const terms = [...card.querySelectorAll(".term")].map((term) => {
      const degree = degrees[term.dataset.unit];
      term.querySelector(".times").textContent = `× ${fixed(degree, 3)}`;
      return fill(term, term.dataset.points * degree);
    });
    const start = fill(line("start"), Number(line("start").dataset.points));
    if (line("more")) fill(line("more"), byRule[c] - start - sum(terms));
    fill(line("calibration"), byRule[c] / temperature - byRule[c], temperature !== 1);
    fill(line("answers"), ofAnswers[c], asEvidence() && answers.some((code) => code !== null));
    fill(line("total"), byRule[c] / temperature + ofAnswers[c]);
    line("total").querySelector(".times").textContent = isReal ? "" : percent(chances[c], 1);
  });
  [...actual.keys()].sort((a, b) => actual[b] - actual[a]).forEach((c, rank) => (cards[c].style.order = rank));
  Object.assign(byId("rule-picture"), { src: image.picture, alt: image.name, hidden: false });
}
