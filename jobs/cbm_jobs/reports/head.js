// Runs and explains the label head in the browser, as cbm_core/models/bottleneck.py and cbm_core/inference/ do.
// The page joins all its scripts into one, so they share their names. explorer.py writes the data in `model`.
//
// A list of answers, or `corrections`, has a `code` for each concept: 0 or 1 for a binary one, a category's position,
// a z-score for a real one, or null if it is not answered. `j` is always a concept's position.
// A *unit* is one number of the bottleneck. A categorical concept has one for each category.
"use strict";

const model = JSON.parse(document.getElementById("model").textContent);
const isReal = model.label.classes.length === 0;

// Return the bytes of a base64 text.
const decodeBytes = (text) => Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
// Return the 32-bit floats of a base64 text.
const decodeFloats = (text) => new Float32Array(decodeBytes(text).buffer);
// Return a list of answers in which no concept is answered.
const noAnswers = () => model.concepts.map(() => null);
// Return a copy of `corrections` in which concept `j` has this `code`.
const withAnswer = (corrections, j, code) => corrections.map((old, n) => (n === j ? code : old));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => sum(values) / values.length;
const argmax = (values) => values.reduce((best, value, n) => (value > values[best] ? n : best), 0);
const entropy = (chances) => -sum(chances.map((p) => (p > 0 ? p * Math.log(p) : 0)));

const layers = model.layers.map((layer) => ({ weight: decodeFloats(layer.weight), bias: decodeFloats(layer.bias) }));
for (const image of model.images) {
  for (const key of ["units", "degrees", "predicted", "absent", "present"]) image[key] = decodeFloats(image[key]);
}
let unitCount = 0;
for (const concept of model.concepts) {
  concept.first = unitCount;
  concept.width = concept.categories.length || 1;
  unitCount += concept.width;
}

// Return a concept's probabilities, or its z-score: from the answer `code`, or from the model if that is null.
function unitsOf(image, concept, code) {
  if (code === null) return Array.from(image.units.subarray(concept.first, concept.first + concept.width));
  return concept.categories.length ? concept.categories.map((_, n) => Number(n === code)) : [code];
}

// Return what each of a concept's units counts as in the label head, from 0 for a typical no to 1 for a typical yes.
function degreesOf(image, concept, code) {
  return code === null
    ? Array.from(image.degrees.subarray(concept.first, concept.first + concept.width))
    : unitsOf(image, concept, code);
}

// Run the label head with these corrections, and return the classes' logits or the real label.
// `share(j)` says how far concept `j` moves from the model's value to its correction, from 0 to 1.
function headOutputs(image, corrections, share = () => 1) {
  let values = Array.from(image.predicted);
  const perUnit = values.length / unitCount;
  model.concepts.forEach((concept, j) => {
    if (corrections[j] === null) return;
    const part = share(j);
    unitsOf(image, concept, corrections[j]).forEach((unit, n) => {
      for (let at = (concept.first + n) * perUnit, end = at + perUnit; at < end; at++) {
        values[at] += part * (image.absent[at] + unit * (image.present[at] - image.absent[at]) - values[at]);
      }
    });
  });
  layers.forEach(({ weight, bias }, depth) => {
    const inputs = values;
    values = Array.from(bias, (total, row) => {
      for (let n = 0; n < inputs.length; n++) total += weight[row * inputs.length + n] * inputs[n];
      return depth < layers.length - 1 ? Math.max(0, total) : total;
    });
  });
  return isReal ? [values[0] * model.label.std + model.label.mean] : values;
}

// Return the probabilities for these logits.
function softmax(logits) {
  const top = Math.max(...logits);
  const weights = logits.map((logit) => Math.exp(logit - top));
  const total = sum(weights);
  return weights.map((weight) => weight / total);
}

// Return how much a question tells about the label: the mutual information, or the variance for a real label.
// `answers` has the head's outputs after each possible answer, and `chances` has each answer's probability.
function expectedInformation(answers, chances) {
  const expected = (values) => sum(values.map((value, n) => chances[n] * value));
  if (isReal) {
    const centre = expected(answers.flat());
    return expected(answers.map(([value]) => (value - centre) ** 2));
  }
  const given = answers.map(softmax);
  return entropy(given[0].map((_, c) => expected(given.map((chances) => chances[c])))) - expected(given.map(entropy));
}

// Return the logit of the class `winner` above the mean of all classes, or the real label.
const winnerScore = (values, winner) => (isReal ? values[0] : values[winner] - mean(values));

// Explain a prediction in which answers override their concepts. Return the head's outputs (`actual`), each concept's
// contribution to the score of `winner`, and the most informative question that is neither answered nor `skipped`.
function explainOverrides(image, corrections, skipped, winner) {
  const actual = headOutputs(image, corrections);
  winner ??= argmax(actual);
  const openQuestions = [];
  const contributions = model.concepts.map((concept, j) => {
    const outputsIf = (code) => headOutputs(image, withAnswer(corrections, j, code));
    const units = unitsOf(image, concept, corrections[j]);
    const real = concept.kind === "real";
    let chances = units;
    if (real)
      chances = [0.5, 0.5]; // a little below and a little above the current value
    else if (concept.kind === "binary") chances = [1 - units[0], units[0]];
    const answers = chances.map((_, n) => outputsIf(real ? units[0] + (2 * n - 1) * model.realDoubt : n));
    if (corrections[j] === null && !skipped.includes(j))
      openQuestions.push({ j, real, worth: expectedInformation(answers, chances) });
    return (
      winnerScore(actual, winner) - mean((real ? [outputsIf(0)] : answers).map((values) => winnerScore(values, winner)))
    );
  });
  openQuestions.sort((a, b) => a.real - b.real || b.worth - a.worth);
  const [best] = openQuestions;
  const question = best ? { name: model.concepts[best.j].name, concepts: [best.j] } : null;
  return { actual, contributions, question };
}
