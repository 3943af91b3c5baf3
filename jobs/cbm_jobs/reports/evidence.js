// Weighs answers as evidence in the browser, as cbm_core/answers/ and cbm_core/inference/ do.

const evidence = model.evidence;
const groups = [...new Set(model.concepts.map((concept) => concept.group))];
// Return the positions of a group's concepts.
const membersOf = (group) => model.concepts.flatMap((concept, j) => (concept.group === group ? [j] : []));

for (const key of ["logLikelihood", "guess", "known", "answerRate"]) evidence[key] = decodeFloats(evidence[key]);
for (const image of model.images) image.beliefs = decodeFloats(image.beliefs);
evidence.costs = new Map(evidence.costs);
let valueCount = 0;
model.concepts.forEach((concept, j) => {
  concept.firstValue = valueCount;
  valueCount += evidence.sizes[j];
});

// Return an answer's position among its concept's possible values. A real answer is put into a bin.
const answerValue = (concept, code) =>
  concept.kind === "real" ? evidence.edges.filter((edge) => code > edge).length : code;

// Return, for each class, the log probability of this answer about a concept.
function logLikelihood(concept, value) {
  const count = model.label.classes.length;
  return evidence.logLikelihood.subarray(
    (concept.firstValue + value) * count,
    (concept.firstValue + value + 1) * count,
  );
}

// Return two probabilities of an answer: that a person knew the concept and gave it, and that they guessed it.
function answerChances(image, j, code) {
  const concept = model.concepts[j];
  const unit = image.beliefs[concept.first + (concept.kind === "categorical" ? code : 0)];
  let belief = unit;
  if (concept.kind === "real") belief = 1;
  else if (concept.kind === "binary" && code === 0) belief = 1 - unit;
  return [evidence.known[j] * belief, evidence.guess[concept.firstValue + answerValue(concept, code)]];
}

// Return the classes' logits, or the real label, after the answers are weighed against the image.
function outputsWithEvidence(image, answers) {
  if (evidence.route === "concepts") {
    const share = (j) => {
      const [knew, guessed] = answerChances(image, j, answers[j]);
      return (evidence.weight * knew) / (evidence.weight * knew + guessed + evidence.tiny);
    };
    return headOutputs(image, answers, share).map((value) => value / evidence.temperature);
  }
  image.alone ??= headOutputs(image, noAnswers());
  const logits = image.alone.map((logit) => logit / evidence.temperature);
  model.concepts.forEach((concept, j) => {
    if (answers[j] === null) return;
    logLikelihood(concept, answerValue(concept, answers[j])).forEach(
      (term, c) => (logits[c] += evidence.weight * term),
    );
  });
  return logits;
}

// Return the mutual information between the class and the answers about the concepts in `part`.
// `belief` has the current probability of each class.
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

// Return how much an answer about concept `j` would tell about the label, if evidence goes through the concepts.
function informationOfConcept(image, answers, j) {
  const concept = model.concepts[j];
  const spread = Math.sqrt(evidence.known[j] + evidence.guess[concept.firstValue]);
  const real = concept.kind === "real";
  const codes = real
    ? [-spread, spread].map((step) => image.units[concept.first] + step)
    : [...Array(evidence.sizes[j]).keys()];
  const weights = codes.map((code) => (real ? 1 : sum(answerChances(image, j, code))));
  const results = codes.map((code) => outputsWithEvidence(image, withAnswer(answers, j, code)));
  return (
    expectedInformation(
      results,
      weights.map((weight) => weight / sum(weights)),
    ) * evidence.answerRate[j]
  );
}

// Return the open group that tells most for its cost, or null. A group is closed once any of its concepts was asked.
function bestNextGroup(image, answers, skipped, actual) {
  const open = groups.filter((group) => membersOf(group).every((j) => answers[j] === null && !skipped.includes(j)));
  const informationInGroup = (group) =>
    evidence.route === "concepts"
      ? membersOf(group).map((j) => informationOfConcept(image, answers, j))
      : evidence.parts
          .filter(([j]) => model.concepts[j].group === group)
          .map((part) => informationOfPart(part, softmax(actual)));
  return open.length
    ? open[argmax(open.map((group) => sum(informationInGroup(group)) / (evidence.costs.get(group) ?? 1)))]
    : null;
}

// Like `explainOverrides`, with answers as evidence. `ofAnswers` is the part of each contribution that its answer adds.
function explainEvidence(image, answers, skipped) {
  const actual = outputsWithEvidence(image, answers);
  const winner = argmax(actual);
  const ofAnswers = answers.map((code, j) =>
    code === null
      ? 0
      : winnerScore(actual, winner) - winnerScore(outputsWithEvidence(image, withAnswer(answers, j, null)), winner),
  );
  const contributions = explainOverrides(image, noAnswers(), [], winner).contributions.map(
    (asRead, j) => asRead / evidence.temperature + ofAnswers[j],
  );
  const group = bestNextGroup(image, answers, skipped, actual);
  return {
    actual,
    contributions,
    ofAnswers,
    question: group === null ? null : { name: group, concepts: membersOf(group) },
  };
}
