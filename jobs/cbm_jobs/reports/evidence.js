// Answers as evidence, as answers.py, uses.py and explanations.py in cbm_core work them out.

const evidence = model.evidence;
const groups = [...new Set(model.concepts.map((concept) => concept.group))];
const membersOf = (group) => model.concepts.flatMap((concept, j) => (concept.group === group ? [j] : []));

for (const key of ["logLikelihood", "guess", "known", "answerRate"]) evidence[key] = unpack(evidence[key]);
for (const image of model.images) image.beliefs = unpack(image.beliefs);
evidence.costs = new Map(evidence.costs);
let valueCount = 0;
model.concepts.forEach((concept, j) => {
  concept.firstValue = valueCount;
  valueCount += evidence.sizes[j];
});

const valueOf = (concept, code) => (concept.kind === "real" ? evidence.edges.filter((edge) => code > edge).length : code);

function logLikelihood(concept, value) {
  const count = model.label.classes.length;
  return evidence.logLikelihood.subarray((concept.firstValue + value) * count, (concept.firstValue + value + 1) * count);
}

// The chance of an answer by someone who knew the concept, and by someone who guessed.
function knewAndGuessed(image, j, code) {
  const concept = model.concepts[j];
  const unit = image.beliefs[concept.first + (concept.kind === "categorical" ? code : 0)];
  const belief = concept.kind === "real" ? 1 : concept.kind === "binary" && code === 0 ? 1 - unit : unit;
  return [evidence.known[j] * belief, evidence.guess[concept.firstValue + valueOf(concept, code)]];
}

function weighed(image, answers) {
  if (evidence.route === "concepts") {
    const share = (j) => {
      const [knew, guessed] = knewAndGuessed(image, j, answers[j]);
      return (evidence.weight * knew) / (evidence.weight * knew + guessed + evidence.tiny);
    };
    return outputs(image, answers, share).map((value) => value / evidence.temperature);
  }
  image.alone ??= outputs(image, unanswered());
  const logits = image.alone.map((logit) => logit / evidence.temperature);
  model.concepts.forEach((concept, j) => {
    if (answers[j] === null) return;
    logLikelihood(concept, valueOf(concept, answers[j])).forEach((term, c) => (logits[c] += evidence.weight * term));
  });
  return logits;
}

function informationOfPart(part, belief) {
  let outcomes = [belief.map(() => 1)];
  for (const j of part) {
    const values = Array.from({ length: evidence.sizes[j] }, (_, value) => logLikelihood(model.concepts[j], value));
    outcomes = outcomes.flatMap((joint) => values.map((terms) => joint.map((p, c) => p * Math.exp(terms[c]))));
  }
  const expected = (values) => sum(values.map((value, c) => belief[c] * value));
  const withinClasses = belief.map((_, c) => entropy(outcomes.map((joint) => joint[c])));
  return (entropy(outcomes.map(expected)) - expected(withinClasses)) * mean(part.map((j) => evidence.answerRate[j]));
}

function informationOfConcept(image, answers, j) {
  const concept = model.concepts[j];
  const spread = Math.sqrt(evidence.known[j] + evidence.guess[concept.firstValue]);
  const real = concept.kind === "real";
  const codes = real ? [-spread, spread].map((step) => image.units[concept.first] + step) : [...Array(evidence.sizes[j]).keys()];
  const weights = codes.map((code) => (real ? 1 : sum(knewAndGuessed(image, j, code))));
  const results = codes.map((code) => weighed(image, replaced(answers, j, code)));
  return information(results, weights.map((weight) => weight / sum(weights))) * evidence.answerRate[j];
}

// A group counts as asked once any of its concepts was.
function nextGroup(image, answers, skipped, actual) {
  const open = groups.filter((group) => membersOf(group).every((j) => answers[j] === null && !skipped.includes(j)));
  const told = (group) =>
    evidence.route === "concepts"
      ? membersOf(group).map((j) => informationOfConcept(image, answers, j))
      : evidence.parts.filter(([j]) => model.concepts[j].group === group).map((part) => informationOfPart(part, softmax(actual)));
  return open.length ? open[argmax(open.map((group) => sum(told(group)) / (evidence.costs.get(group) ?? 1)))] : null;
}

function explainEvidence(image, answers, skipped) {
  const actual = weighed(image, answers);
  const winner = argmax(actual);
  const ofAnswers = answers.map((code, j) => (code === null ? 0 : score(actual, winner) - score(weighed(image, replaced(answers, j, null)), winner)));
  const contributions = explain(image, unanswered(), [], winner).contributions.map((asRead, j) => asRead / evidence.temperature + ofAnswers[j]);
  const group = nextGroup(image, answers, skipped, actual);
  return { actual, contributions, ofAnswers, question: group === null ? null : { name: group, concepts: membersOf(group) } };
}
