"""The metrics of classes, grades and findings that are not a mean over rows. Each equals scikit-learn's."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cbm_core.evaluation.concept_metrics import auc
from cbm_core.models.row_blocks import row_blocks

MEANS_OVER_FINDINGS = ("auc", "average_precision", "f1")


class FindingScores(TypedDict):
    """How well one finding is predicted. A score is left out if the split lacks the rows that it needs."""

    count: int  # the number of rows in which the finding is known
    present: int  # the number of those in which it is present
    threshold: float  # the probability from which the model calls it present
    auc: NotRequired[float]  # the area under the ROC curve
    average_precision: NotRequired[float]  # the area under the curve of precision against recall
    precision: NotRequired[float]  # at the threshold, the share of the model's yeses that are right
    recall: NotRequired[float]  # at the threshold, the share of the present rows that it finds
    f1: NotRequired[float]  # the harmonic mean of those two


def balanced_accuracy(label: Tensor, is_correct: Tensor) -> float:
    """Return the mean recall of the classes that occur in `label`."""
    counts = label.bincount()
    return (label.bincount(is_correct.double()) / counts)[counts > 0].mean().item()


def class_auc(logits: Tensor, label: Tensor) -> float | None:
    """Return the mean AUC of each class's probability against all other classes, or None if only one class occurs."""
    labels, table = label.numpy(), logits.numpy()
    if len(classes := np.unique(labels)) < 2:
        return None
    normaliser = torch.cat([logits[block.rows].double().logsumexp(1) for block in row_blocks(*logits.shape)]).numpy()
    aucs = []
    for number in classes:
        log_p, is_of_class = table[:, number] - normaliser, labels == number
        aucs.append(auc(log_p[is_of_class], np.sort(log_p[~is_of_class])))
    return fmean(aucs)


def grade_metrics(grade: Tensor, predicted: Tensor) -> dict[str, float]:
    """Return Cohen's kappa with quadratic weights, and the mean absolute error in steps between grades."""
    x, y = grade.double(), predicted.double()
    by_chance = x.square().mean() + y.square().mean() - 2 * x.mean() * y.mean()  # the mean of (x − y)² over all pairs
    kappa = 1 - (x - y).square().mean() / by_chance if by_chance > 0 else torch.zeros(())
    return {"quadratic_kappa": kappa.item(), "mae": (x - y).abs().mean().item()}


def score_findings(logits: Tensor, truth: Tensor, thresholds: Sequence[float] | None = None) -> list[FindingScores]:
    """Score each finding over the rows where it is known.

    Args:
        logits: (rows, findings) the model's output.
        truth: (rows, findings) 0, 1 or NaN.
        thresholds: Each finding's threshold of probability. By default 0.5.
    """
    all_scores = []
    for column, threshold in enumerate(thresholds or [0.5] * truth.shape[1]):
        is_known = ~truth[:, column].isnan()
        score, is_present = logits[is_known, column].double(), (truth[is_known, column] == 1).numpy()
        is_called = (score.sigmoid() >= threshold).numpy()
        present, called, hits = int(is_present.sum()), int(is_called.sum()), int((is_present & is_called).sum())
        scores = FindingScores(count=len(score), present=present, threshold=threshold)
        if 0 < present < len(score):
            positives, negatives = np.sort(score.numpy()[is_present]), np.sort(score.numpy()[~is_present])
            scores["auc"] = auc(positives, negatives)
            scores["average_precision"] = _average_precision(positives, negatives)
        if called:
            scores["precision"] = hits / called
        if present:
            scores["recall"] = hits / present
            scores["f1"] = 2 * hits / (present + called)
        all_scores.append(scores)
    return all_scores


def mean_finding_scores(findings: Sequence[FindingScores]) -> dict[str, float]:
    """Average the AUC, the average precision and the F1 over the `findings` that have them."""
    entries: list[dict[str, Any]] = [dict(scores) for scores in findings]
    by_name = {name: [scores[name] for scores in entries if name in scores] for name in MEANS_OVER_FINDINGS}
    return {name: fmean(values) for name, values in by_name.items() if values}


def _average_precision(sorted_positives: NDArray[Any], sorted_negatives: NDArray[Any]) -> float:
    """Return the mean, over the positives, of the precision among the rows that score at least as high."""
    right = len(sorted_positives) - sorted_positives.searchsorted(sorted_positives)
    wrong = len(sorted_negatives) - sorted_negatives.searchsorted(sorted_positives)
    return float(np.mean(right / (right + wrong)))
