"""Where a phrase's score turns from no to yes, and how well that agrees with people's answers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.evaluation.concept_metrics import auc
from cbm_core.models.solving import Scaling, minimise

USUAL_THRESHOLD = 0.5  # in standard deviations above the phrase's mean
USUAL_SLOPE, DOUBT = 1.5, 1.5  # of the logistic curve before any answer, and the spread of its two numbers


def thresholds(train: Tensor, answered: Tensor, answers: Tensor) -> Tensor:
    """For each phrase, from its scores on training images, and on others with `answers` from 0 to 1, or NaN.

    A logistic curve is fitted to the answers, and says what share of all images show the concept. That share gets yes.
    Cutting the curve at one half would leave no yes at all for a rare concept that the model sees dimly.
    """
    scaling, is_known = Scaling.of(train), ~answers.isnan()
    usual = torch.tensor([[USUAL_SLOPE], [-USUAL_SLOPE * USUAL_THRESHOLD]])
    curve = usual.repeat(1, train.shape[1]).requires_grad_()

    def logits(scores: Tensor) -> Tensor:
        return curve[0] * (scores - scaling.mean) / scaling.std + curve[1]

    def objective() -> Tensor:
        losses = F.binary_cross_entropy_with_logits(logits(answered), answers.nan_to_num(), reduction="none")
        return (losses * is_known).sum() + (curve - usual).square().sum() / (2 * DOUBT**2)

    result = scaling.mean + USUAL_THRESHOLD * scaling.std
    if is_known.any():
        minimise(objective, [curve], 200)
        shares = logits(train).detach().sigmoid().mean(0)
        for n in is_known.any(0).nonzero()[:, 0].tolist():
            result[n] = train[:, n].quantile(1 - shares[n])
    return result


def agreement(scores: Tensor, threshold: float, answers: Tensor) -> dict[str, Any]:
    """For one phrase. Images that people are evenly divided on do not count."""
    yes, no = scores[answers > 0.5], scores[answers < 0.5]
    if not (count := len(yes) + len(no)):
        return {}
    found = {"answers": count, "agreement": ((yes > threshold).sum() + (no <= threshold).sum()).item() / count}
    return found | ({"auc": auc(yes.numpy(), no.sort().values.numpy())} if len(yes) and len(no) else {})
