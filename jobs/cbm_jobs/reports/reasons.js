// The two sums that give the current image's prediction: the concepts' contributions, and each class's rule.

const REASONS_SHOWN = 10;

const fixed = (value, digits) => (Number(value.toFixed(digits)) || 0).toFixed(digits).replace("-", "−");
const signed = (value) => fixed(value, model.decimals).replace(/^(?!−)/, "+");

// How likely the model finds a value, and what the label head takes it for, which can be the other value.
function readingText(image, concept) {
  const [beliefs, degrees] = [unitsOf(image, concept, null), degreesOf(image, concept, null)];
  if (concept.kind === "real") return `read as ${valueText(concept, beliefs[0])}`;
  const unit = argmax(degrees);
  const value = valueText(concept, concept.kind === "binary" ? Number(degrees[0] > 0.5) : unit);
  return `counts as ${value} (${fixed(degrees[unit], 2)}), ${percent(beliefs[unit])} likely`;
}

function reasonText(image, j, ofAnswers) {
  const [concept, code] = [model.concepts[j], inUse(image).answers[j]];
  if (code === null) return readingText(image, concept);
  if (!asEvidence()) return `set to ${valueText(concept, code)}`;
  return `${readingText(image, concept)}; ${trial ? "recorded as" : "you said"} ${valueText(concept, code)} (${signed(ofAnswers[j])})`;
}

function restText() {
  if (model.images[0].predicted.length > unitCount) return "the start, and what else the embeddings hold of the image";
  return layers.length > 1 ? "the start, and how the concepts act together" : "the start, with every concept neutral";
}

function showReasons(image, { actual, contributions, ofAnswers }) {
  const ranked = contributions.map((value, j) => [value, j]).filter(([value, j]) => model.concepts[j].varies || Math.abs(value) > 1e-3);
  ranked.sort((a, b) => Math.abs(b[0]) - Math.abs(a[0]));
  const longest = Math.max(Math.abs(ranked[0][0]), 0.5 * model.label.std); // small reasons look small
  const rows = ranked.slice(0, REASONS_SHOWN).map(([value, j]) => {
    const { name } = model.concepts[j];
    const text = element("span", {}, readable(name), element("small", { className: "quiet" }, reasonText(image, j, ofAnswers)));
    return Object.assign(bar(text, signed(value), value / longest, { name, value }), { onpointerenter: () => showMap(j) });
  });
  byId("contributions").replaceChildren(...rows);
  const [others, total] = [ranked.slice(REASONS_SHOWN).map(([value]) => value), score(actual, argmax(actual))];
  const line = (text, value, className = "") => element("div", { className }, element("span", {}, text), element("output", {}, signed(value)));
  byId("sum").replaceChildren(
    others.length ? line(counted(others.length, "other concept"), sum(others)) : "",
    line(restText(), total - sum(contributions)),
    line(isReal ? model.label.name : "score above the average class", total, "total"),
  );
}

// Fills in the rules' last column, and puts the classes in the order of their scores.
function showRules(image, actual) {
  const cards = [...document.querySelectorAll(".rule")];
  if (!cards.length) return;
  const { answers } = inUse(image);
  const overrides = asEvidence() ? unanswered() : answers;
  const centred = (values) => {
    const centre = isReal ? 0 : mean(values);
    return values.map((value) => value - centre);
  };
  const degrees = model.concepts.flatMap((concept, j) => degreesOf(image, concept, overrides[j]));
  const [byHead, temperature] = [outputs(image, overrides), asEvidence() ? evidence.temperature : 1];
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
