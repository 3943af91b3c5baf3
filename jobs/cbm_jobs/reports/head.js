// The label head and its explanation, as bottleneck.py and explanations.py in cbm_core work them out.
// Corrections hold a code for each concept, or null: 0 or 1, a category's position, or a z-score.
"use strict";

const model = JSON.parse(document.getElementById("model").textContent);
const isReal = model.label.classes.length === 0;

const bytesOf = (text) => Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
const unpack = (text) => new Float32Array(bytesOf(text).buffer);
const unanswered = () => model.concepts.map(() => null);
const replaced = (corrections, j, code) => corrections.map((old, n) => (n === j ? code : old));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => sum(values) / values.length;
const argmax = (values) => values.reduce((best, value, n) => (value > values[best] ? n : best), 0);
const entropy = (chances) => -sum(chances.map((p) => (p > 0 ? p * Math.log(p) : 0)));

const layers = model.layers.map((layer) => ({ weight: unpack(layer.weight), bias: unpack(layer.bias) }));
for (const image of model.images) {
  for (const key of ["units", "degrees", "predicted", "absent", "present"]) image[key] = unpack(image[key]);
}
let unitCount = 0;
for (const concept of model.concepts) {
  concept.first = unitCount;
  concept.width = concept.categories.length || 1;
  unitCount += concept.width;
}

// A concept's probabilities, or its z-score.
function unitsOf(image, concept, code) {
  if (code === null) return Array.from(image.units.subarray(concept.first, concept.first + concept.width));
  return concept.categories.length ? concept.categories.map((_, n) => Number(n === code)) : [code];
}

// What the label head takes each of a concept's units for, from 0 for a no to 1 for a yes.
function degreesOf(image, concept, code) {
  return code === null ? Array.from(image.degrees.subarray(concept.first, concept.first + concept.width)) : unitsOf(image, concept, code);
}

// `share` says how far each concept goes from the model's value to the correction.
function outputs(image, corrections, share = () => 1) {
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

function softmax(logits) {
  const top = Math.max(...logits);
  const weights = logits.map((logit) => Math.exp(logit - top));
  const total = sum(weights);
  return weights.map((weight) => weight / total);
}

function information(answers, chances) {
  const expected = (values) => sum(values.map((value, n) => chances[n] * value));
  if (isReal) {
    const centre = expected(answers.flat());
    return expected(answers.map(([value]) => (value - centre) ** 2));
  }
  const given = answers.map(softmax);
  return entropy(given[0].map((_, c) => expected(given.map((chances) => chances[c])))) - expected(given.map(entropy));
}

const score = (values, winner) => (isReal ? values[0] : values[winner] - mean(values));

function explain(image, corrections, skipped, winner) {
  const actual = outputs(image, corrections);
  winner ??= argmax(actual);
  const open = [];
  const contributions = model.concepts.map((concept, j) => {
    const given = (code) => outputs(image, replaced(corrections, j, code));
    const units = unitsOf(image, concept, corrections[j]);
    const real = concept.kind === "real";
    const chances = real ? [0.5, 0.5] : concept.kind === "binary" ? [1 - units[0], units[0]] : units;
    const answers = chances.map((_, n) => given(real ? units[0] + (2 * n - 1) * model.realDoubt : n));
    if (corrections[j] === null && !skipped.includes(j)) open.push({ j, real, worth: information(answers, chances) });
    return score(actual, winner) - mean((real ? [given(0)] : answers).map((values) => score(values, winner)));
  });
  open.sort((a, b) => a.real - b.real || b.worth - a.worth);
  const question = open.length ? { name: model.concepts[open[0].j].name, concepts: [open[0].j] } : null;
  return { actual, contributions, question };
}
