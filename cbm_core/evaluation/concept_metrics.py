"""How well each concept is predicted, over the rows where it is known."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cbm_core.models.concepts import ConceptLayout
from cbm_core.schema import Concept

PerConcept = dict[str, dict[str, float]]
SCORES = ("error", "f1", "macro_f1", "auc", "rmse")


def score_concepts(logits: Tensor, truth: Tensor, concepts: Sequence[Concept]) -> PerConcept:
    """A score that the rows do not define, such as an AUC with no positives, is left out."""
    layout = ConceptLayout(concepts)
    outputs, targets = layout.probabilities(logits.double()).numpy().T, truth.numpy().T
    scores: PerConcept = {}
    for concept, units, target in zip(concepts, layout.units, targets, strict=True):
        known = ~np.isnan(target)
        values = _score(concept, outputs[units][:, known], target[known]) if known.any() else {}
        scores[concept.name] = {"count": int(known.sum()), **values}
    return scores


def mean_scores(scores: PerConcept) -> dict[str, float]:
    found = {name: [own[name] for own in scores.values() if name in own] for name in SCORES}
    return {f"concept_{name}": fmean(values) for name, values in found.items() if values}


def _score(concept: Concept, output: NDArray[Any], target: NDArray[Any]) -> dict[str, float]:
    if concept.kind == "real":
        return {"rmse": float(np.sqrt(np.mean((output[0] - target) ** 2)))}
    is_binary = concept.kind == "binary"
    predicted = output[0] > 0.5 if is_binary else output.argmax(0)
    f1_of, aucs = {}, []
    for value in np.union1d(predicted, target):  # each value against the rest
        said, true = predicted == value, target == value
        f1_of[value] = 2 * (said & true).sum() / (said.sum() + true.sum())
    f1 = [score for value, score in f1_of.items() if value == 1 or not is_binary]
    for value, probability in enumerate(output, start=is_binary):
        true = target == value
        if true.any() and not true.all():
            aucs.append(auc(probability[true], np.sort(probability[~true])))
    means = {
        name: fmean(values) for name, values in (("f1", f1), ("macro_f1", f1_of.values()), ("auc", aucs)) if values
    }
    return {"error": float(np.mean(predicted != target)), **means}


def auc(positives: NDArray[Any], sorted_negatives: NDArray[Any]) -> float:
    """The chance that a positive outranks a negative, a tie counting half."""
    below, not_above = sorted_negatives.searchsorted(positives), sorted_negatives.searchsorted(positives, "right")
    return float((below + not_above).mean() / (2 * len(sorted_negatives)))
