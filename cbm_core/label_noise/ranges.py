"""Ranges for the number of wrong answers and for each annotator's reliability, before a person reviews any answer."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cbm_core.label_noise.noise_bounds import design_effect

Reals = NDArray[np.float64]
Z_95 = 1.959964  # a 95% interval reaches this many standard errors to each side
PRIOR_ANSWERS = 4  # each annotator's estimate starts from this many answers at the crowd's mean


class CountRange(NamedTuple):
    """The two ends of a range for a number of answers."""

    low: float
    high: float


def wrong_count_range(least_score: Reals, contradicted: Reals, group: NDArray[Any]) -> CountRange:
    """Return the fewest and the most wrong answers that the data allow, with a margin for chance at each end.

    Args:
        least_score: (answers,) The probability of being wrong, with the least noise that fits the answers.
        contradicted: (answers,) The share of independent opinions that differ from the answer.
        group: (answers,) Answers with the same number, such as those about one patient, may be wrong together.
    """
    count = len(group)
    variance_factor = design_effect(torch.tensor(contradicted), torch.tensor(group))
    low = least_score.sum() - Z_95 * np.sqrt(variance_factor * (least_score * (1 - least_score)).sum())
    highest_share = max(contradicted.mean(), least_score.mean())
    high = count * wilson_interval(np.array(highest_share), np.array(count / variance_factor))[1]
    return CountRange(max(0.0, float(np.floor(low))), min(float(count), float(np.ceil(high))))


def annotator_reliabilities(annotator: NDArray[Any], score: Reals, contradicted: Reals) -> tuple[Reals, Reals, Reals]:
    """Estimate the share of each annotator's answers that are right, with a 95% interval.

    The scores give an optimistic share, and the independent opinions a pessimistic one. The interval covers Wilson's
    intervals of both. The estimate is midway between them, and stays near the crowd's if there are few answers.

    Args:
        annotator: (answers,) Who gave each answer. Every number from 0 to the largest must occur.
        score: (answers,) The probability that the answer is wrong.
        contradicted: (answers,) The share of independent opinions that differ from the answer.

    Returns:
        The estimates, the lower ends and the upper ends, each (annotators,).
    """
    counts = np.bincount(annotator)
    optimistic = 1 - np.bincount(annotator, score) / counts
    pessimistic = 1 - np.bincount(annotator, contradicted) / counts
    optimistic_low, optimistic_high = reliability_interval(optimistic, counts, score)
    pessimistic_low, _ = wilson_interval(pessimistic, counts)
    # A share of n answers is a multiple of 1 / n.
    low = np.floor(np.minimum(optimistic_low, pessimistic_low) * counts) / counts
    high = np.ceil(optimistic_high * counts) / counts
    middle = (optimistic + pessimistic) / 2
    estimate = (middle * counts + PRIOR_ANSWERS * np.average(middle, weights=counts)) / (counts + PRIOR_ANSWERS)
    return estimate.clip(low, high), low, high


def reliability_interval(reliability: Reals, counts: NDArray[Any], scores: NDArray[Any]) -> tuple[Reals, Reals]:
    """Return Wilson's 95% interval for reliabilities that come from scores, and not from known truth.

    A score near one half says less than a score of 0 or 1, so an answer counts as less than one trial. It counts as
    the variance of the scores, over the variance that they would have if all were 0 or 1.

    Args:
        reliability: (annotators,) One minus each annotator's mean score.
        counts: (annotators,) The number of answers of each.
        scores: (answers,) The probability of being wrong, for the answers of all annotators.
    """
    noise_rate = float(scores.mean())
    # With 0.01 on both sides, an answer counts nearly in full where hardly any answer is wrong.
    trials_per_answer = (float(scores.var()) + 0.01) / (noise_rate * (1 - noise_rate) + 0.01)
    return wilson_interval(reliability, counts * trials_per_answer)


def wilson_interval(share: Reals, trials: NDArray[Any]) -> tuple[Reals, Reals]:
    """Return the lower and upper ends of Wilson's 95% interval for a `share` of independent `trials`."""
    spread = Z_95**2 / trials
    margin = np.sqrt(spread * (share * (1 - share)).clip(0) + spread**2 / 4)
    low = (share + spread / 2 - margin) / (1 + spread)
    high = (share + spread / 2 + margin) / (1 + spread)
    return low.clip(0, 1), high.clip(0, 1)
