"""Chooses the score at which a phrase turns from no to yes, and measures its agreement with people's answers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.evaluation.concept_metrics import auc
from cbm_core.models.solving import Scaling, minimise

DEFAULT_THRESHOLD = 0.5  # in standard deviations above the phrase's mean. About 30% of the images then get yes
PRIOR_SLOPE = 1.5  # of the logistic curve, before any answer
PRIOR_STD = 1.5  # of the curve's slope and intercept
ITERATIONS = 200


def fit_thresholds(train_scores: Tensor, answered_scores: Tensor, answers: Tensor) -> Tensor:
    """Return the score (phrases,) above which an image gets yes.

    A phrase without answers gets the default threshold. For the others, a logistic curve is fitted to the answers
    (Platt scaling). The curve says what share of the training images show the concept, and that share gets yes. To cut
    the curve at one half would leave no yes at all for a rare concept that the model sees only faintly.

    Args:
        train_scores: (images, phrases) The model's scores for training images.
        answered_scores: (answered images, phrases) Its scores for the images that people have answered.
        answers: (answered images, phrases) The share of those people who said yes, or NaN without an answer.
    """
    scaling = Scaling.of(train_scores)
    thresholds = scaling.mean + DEFAULT_THRESHOLD * scaling.std
    is_answered = ~answers.isnan()
    if not is_answered.any():
        return thresholds
    prior_curve = torch.tensor([[PRIOR_SLOPE], [-PRIOR_SLOPE * DEFAULT_THRESHOLD]])
    curve = prior_curve.repeat(1, train_scores.shape[1]).requires_grad_()  # (2, phrases): slopes and intercepts

    def logits(scores: Tensor) -> Tensor:
        return curve[0] * (scores - scaling.mean) / scaling.std + curve[1]

    def negative_log_posterior() -> Tensor:
        losses = F.binary_cross_entropy_with_logits(logits(answered_scores), answers.nan_to_num(), reduction="none")
        return (losses * is_answered).sum() + (curve - prior_curve).square().sum() / (2 * PRIOR_STD**2)

    minimise(negative_log_posterior, [curve], ITERATIONS)
    yes_shares = logits(train_scores).detach().sigmoid().mean(0)
    for phrase in is_answered.any(0).nonzero()[:, 0].tolist():
        thresholds[phrase] = train_scores[:, phrase].quantile(1 - yes_shares[phrase])
    return thresholds


def agreement_with_answers(scores: Tensor, threshold: float, answers: Tensor) -> dict[str, Any]:
    """Compare one phrase's scores with people's answers. An image on which people are evenly divided does not count.

    Args:
        scores: (images,) The model's scores.
        threshold: The score above which the model says yes.
        answers: (images,) The share of people who said yes, or NaN without an answer.

    Returns:
        The number of `answers`, the share of them in `agreement` with the model, and the `auc`. Each is left out if
        it is not defined.
    """
    yes_scores = scores[answers > 0.5]
    no_scores = scores[answers < 0.5]
    count = len(yes_scores) + len(no_scores)
    if not count:
        return {}
    agreeing = ((yes_scores > threshold).sum() + (no_scores <= threshold).sum()).item()
    result = {"answers": count, "agreement": agreeing / count}
    if len(yes_scores) and len(no_scores):
        result["auc"] = auc(yes_scores.numpy(), no_scores.sort().values.numpy())
    return result
