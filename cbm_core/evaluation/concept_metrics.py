"""Scores the prediction of each concept, over the rows where its true value is known."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.row_blocks import row_blocks
from cbm_core.schema import Concept

PerConcept = dict[str, dict[str, float]]  # each concept's count and scores, by the concept's name
SCORE_NAMES = ("error", "f1", "macro_f1", "auc", "rmse")


def score_concepts(logits: Tensor, truth: Tensor, concepts: Sequence[Concept]) -> PerConcept:
    """Score each concept: a real one by its RMSE, and any other by its error, F1, macro F1 and AUC.

    Args:
        logits: (rows, units) The model's output for the concepts, on the CPU.
        truth: (rows, concepts) The true values, or NaN where they are unknown.
        concepts: The concepts, in the order of the columns.

    Returns:
        Each concept's scores, and its `count` of known rows. A score that is not defined, such as an AUC without any
        positive row, is left out.
    """
    layout = ConceptLayout(concepts)
    outputs = np.empty((layout.width, len(logits)))  # a unit's values lie together, which is much faster to score
    targets = np.empty((len(concepts), len(logits)), truth.numpy().dtype)
    for block in row_blocks(len(logits), 8 * layout.width):  # the table has several copies in float64
        outputs[:, block.rows] = layout.probabilities(logits[block.rows].double()).numpy().T
        targets[:, block.rows] = truth[block.rows].numpy().T
    scores: PerConcept = {}
    for concept, units, target in zip(concepts, layout.units, targets, strict=True):
        is_known = ~np.isnan(target)
        scores[concept.name] = {"count": int(is_known.sum())}
        if is_known.any():
            scores[concept.name] |= _score_concept(concept, outputs[units].compress(is_known, axis=1), target[is_known])
    return scores


def mean_concept_scores(per_concept: PerConcept) -> dict[str, float]:
    """Average each score over the concepts in `per_concept` that have it. The names get the prefix `concept_`."""
    means = {}
    for name in SCORE_NAMES:
        if values := [scores[name] for scores in per_concept.values() if name in scores]:
            means[f"concept_{name}"] = fmean(values)
    return means


def _score_concept(concept: Concept, output: NDArray[Any], target: NDArray[Any]) -> dict[str, float]:
    """Score one concept from its probabilities or real values `output` (units, rows), and its `target` (rows,)."""
    if concept.kind == "real":
        return {"rmse": float(np.sqrt(np.mean((output[0] - target) ** 2)))}
    is_binary = concept.kind == "binary"
    predicted = output[0] > 0.5 if is_binary else output.argmax(0)

    # F1 and AUC take each value against the rest. A binary concept has one unit, which stands for the value 1.
    f1_by_value = {}
    for value in np.flatnonzero(np.bincount(np.concatenate([predicted, target]).astype(np.int64))).tolist():
        is_predicted, is_true = predicted == value, target == value
        f1_by_value[value] = 2 * (is_predicted & is_true).sum() / (is_predicted.sum() + is_true.sum())
    aucs = []
    for value, probability in enumerate(output, start=1 if is_binary else 0):
        is_true = target == value
        if is_true.any() and not is_true.all():
            aucs.append(auc(np.sort(probability[is_true]), np.sort(probability[~is_true])))

    scores = {"error": float(np.mean(predicted != target))}
    if f1s := [f1 for value, f1 in f1_by_value.items() if value == 1 or not is_binary]:
        scores["f1"] = fmean(f1s)
    scores["macro_f1"] = fmean(f1_by_value.values())
    if aucs:
        scores["auc"] = fmean(aucs)
    return scores


def auc(positives: NDArray[Any], sorted_negatives: NDArray[Any]) -> float:
    """Return the area under the ROC curve, from the scores of the `positives` and the `sorted_negatives`.

    It is the probability that a positive scores higher than a negative. A tie counts half.
    """
    below = sorted_negatives.searchsorted(positives)
    below_or_equal = sorted_negatives.searchsorted(positives, "right")
    return float((below + below_or_equal).mean() / (2 * len(sorted_negatives)))
