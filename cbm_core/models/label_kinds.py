"""The loss, the probabilities and the best constant guess for each kind of label.

| kind     | a model's output for a row | the target                     |
| -------- | -------------------------- | ------------------------------ |
| classes  | a logit for each class     | a class's index                |
| grades   | a logit for each grade     | a grade's index, the lowest 0  |
| findings | a logit for each finding   | 0, 1 or NaN for each finding   |
| real     | the value                  | the value                      |
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.schema import Label

TINY = 1e-12


def losses_by_row(label: Label, output: Tensor, target: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return the (rows,) losses of `output` against `target`, with this label `smoothing`.

    - Classes have the cross-entropy.
    - Grades have the mean of that and of `threshold_losses`, so a distant grade costs more than a neighbouring one.
    - Findings have the sum of the binary cross-entropies of those that are known.
    - A real label has the squared error in standard deviations, so that its units do not matter.
    """
    if label.is_real:
        return ((output - target) / label.std).square()
    if label.findings:
        return finding_losses(output, target, smoothing).sum(1)
    cross_entropy = F.cross_entropy(output, target, reduction="none", label_smoothing=smoothing)
    return (cross_entropy + threshold_losses(output, target)) / 2 if label.is_ordinal else cross_entropy


def finding_losses(logits: Tensor, target: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return the binary cross-entropy of each of the `logits`, and 0 where the `target` is unknown."""
    smoothed = target.nan_to_num(0.0).to(logits.dtype) * (1 - smoothing) + smoothing / 2
    return F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none") * ~target.isnan()


def threshold_losses(logits: Tensor, grade: Tensor) -> Tensor:
    """Return for each row the sum, over all grades k, of the cross-entropy of "is the grade at most k?".

    Like the cross-entropy, it is lowest at the true probabilities, so it leaves them calibrated.
    """
    grades = torch.arange(logits.shape[1], device=logits.device)
    is_at_most = (grades[:, None] <= grades[:-1]).to(logits.dtype)  # (grades, thresholds)
    p = logits.softmax(1)
    p_of_true_side = torch.where(grade[:, None] <= grades[:-1], p @ is_at_most, p @ (1 - is_at_most))
    return -(p_of_true_side + TINY).log().sum(1)


def grade_smoother(count: int) -> Tensor:
    """Return the (count, count) matrix that makes the logits of neighbouring grades alike.

    It keeps a steady rise or fall along the grades, and divides a pattern with n turns by n + 1. Under an L2 penalty,
    a head that is fitted through it needs more evidence to treat neighbouring grades differently.
    """
    turns = torch.arange(count)
    waves = F.normalize(torch.cos(torch.pi * turns[:, None] * (turns + 0.5) / count))  # the cosine transform
    return waves.T @ (waves / turns.clamp(min=1)[:, None])


def label_probabilities(label: Label, logits: Tensor) -> Tensor:
    """Return the probabilities for `logits`, whose last dimension has the classes or the findings."""
    return logits.sigmoid() if label.findings else logits.softmax(-1)


def outcome_probabilities(label: Label, logits: Tensor) -> Tensor:
    """Return the probability of each class, or of each finding's yes and then of each no.

    So the sum of −p log p over the last dimension is the class's entropy, or the sum of the findings' entropies.
    """
    return torch.cat([logits, -logits], -1).sigmoid() if label.findings else logits.softmax(-1)


def prior_logits(label: Label, target: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return the (label.width,) outputs of a last layer that predicts the frequencies in `target`, or the mean."""
    if label.is_real:
        return torch.zeros(1, device=target.device)
    if label.findings:
        return (((target == 1).sum(0) + 1) / ((target == 0).sum(0) + 1)).log()
    return (target.bincount(weight, label.width).float() + 1).log()


def as_classes(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return each known finding as a row with the two classes no and yes. Rows of classes are returned as they are."""
    if target.ndim == 1:
        return logits, target
    is_known = ~target.isnan()
    return F.pad(logits[is_known][:, None], (1, 0)), target[is_known].long()
