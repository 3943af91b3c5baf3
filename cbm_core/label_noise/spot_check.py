"""Estimates the number of wrong answers from a person's verdicts on a random sample (prediction-powered inference).

    total = Σ expected + Σ (found − expected) / inclusion probability

The first sum is over all items, and `expected` is an item's number of wrong answers by the scores. The second sum is
over the sample, and `found` is that number by the verdict. So poor scores widen the interval, but do not bias the
estimate. One verdict settles all the answers about its item.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbm_core.label_noise.ranges import Z_95, Reals

SAMPLE_SIZE = 100
FEWEST_VERDICTS = 30
MOST_BLANK_SHARE = 0.1  # of the sample
NO_VERDICT = -1
LEAST_PROBABILITY = 1e-6
PRIOR_MEAN = np.array([0.8, 0.0])  # of the recalibration's slope and shift
PRIOR_STD = np.array([0.3, 3.0])
SHIFTS = np.linspace(-10, 25, 71)  # of the log odds that nobody is right: from hardly any wrong answers to all
ITEMS_FOR_VARIANCE = 4096


class ReviewItems(NamedTuple):
    """Items with their possible outcomes, and a person's verdict on some of them.

    Outcome 0 is that nobody gave the true value. Each further outcome is that one of the given values is true.
    """

    probabilities: Reals  # (items, outcomes) by the scores
    votes: NDArray[np.int64]  # (items, outcomes) the number of answers that the outcome makes right. 0 pads a row
    draw: Reals  # (items,) the random key for sampling. The items with the lowest keys are the sample
    verdict: NDArray[np.int64]  # (items,) an outcome, or NO_VERDICT


class WrongTotal(NamedTuple):
    """An estimate of the number of wrong answers, with its 95% interval."""

    wrong: float
    low: float
    high: float
    verdicts: int  # the number of verdicts on the sample that it rests on


def priority_sampling_keys(uniform: Reals, answer_counts: NDArray[np.int64]) -> Reals:
    """Return each item's key for priority sampling (Duffield et al. 2007).

    The items with the lowest keys are a random sample, of any size, in which every answer has an equal chance.

    Args:
        uniform: (items,) Random numbers from 0 to 1.
        answer_counts: (items,) The number of answers about each item.
    """
    return uniform / answer_counts


def estimate_wrong_total(items: ReviewItems) -> WrongTotal | None:
    """Estimate how many answers about `items` are wrong. Return None if too little of the sample has a verdict.

    Verdicts outside the random sample, such as those on the top suspects, do not enter the estimate.
    """
    order = np.argsort(items.draw, kind="stable")
    sample_size = _reviewed_sample_size(items.verdict[order] != NO_VERDICT)
    if not sample_size:
        return None
    answer_counts = items.votes.sum(1)
    wrong = answer_counts[:, None] - items.votes  # (items, outcomes)
    inclusion = np.ones(len(order))  # the probability that an item is in the sample
    if sample_size < len(order):
        inclusion = np.minimum(1, items.draw[order[sample_size]] * answer_counts)
    sample = order[:sample_size]
    is_blank = items.verdict[sample] == NO_VERDICT
    reviewed, blank = sample[~is_blank], sample[is_blank]

    recalibration = _Recalibration(items)
    slope, shift = recalibration.fit(reviewed, items.verdict[reviewed])
    expected = (recalibration.probabilities(slice(None), slope, shift) * wrong).sum(1)
    found = wrong[reviewed, items.verdict[reviewed]]
    total = expected.sum() + ((found - expected[reviewed]) / inclusion[reviewed]).sum()

    # For speed, the variance is computed from items at evenly spaced quantiles of `expected`.
    ranks = np.unique(np.linspace(0, len(order) - 1, ITEMS_FOR_VARIANCE).astype(int))
    subset = np.argsort(expected, kind="stable")[ranks]
    probabilities = recalibration.probabilities(subset, slope, shift)
    below, above = _margins(probabilities, wrong[subset], inclusion[subset], len(order) / len(subset))

    # An item that the person left blank may be a hard one, so it counts as right at one end and as wrong at the other.
    low = total - below + ((wrong[blank].min(1) - expected[blank]) / inclusion[blank]).sum()
    high = total + above + ((answer_counts[blank] - expected[blank]) / inclusion[blank]).sum()
    fewest, most = certain_bounds(items)
    total, low, high = np.clip([total, np.floor(low + 1e-6), np.ceil(high - 1e-6)], fewest, most).tolist()
    return WrongTotal(total, low, high, len(reviewed))


def _margins(probabilities: Reals, wrong: NDArray[np.int64], inclusion: Reals, scale: float) -> tuple[float, float]:
    """Return how far the true total may lie below and above the estimate, with 95% confidence.

    As in Wilson's interval, each possible total is tested with the standard error that the estimate would have if that
    total were true. The possible totals come from shifting the log odds that nobody is right.

    Args:
        probabilities: (items, outcomes) The recalibrated probability of each outcome.
        wrong: (items, outcomes) The number of wrong answers under each outcome.
        inclusion: (items,) The probability that the item is in the sample.
        scale: The number of items that each of these stands for.
    """
    nobody_right = np.exp(SHIFTS)[:, None] * probabilities[:, 0]  # (shifts, items), not normalised

    def moment(power: int) -> Reals:
        somebody_right = (probabilities[:, 1:] * wrong[:, 1:] ** power).sum(1)
        total_mass = nobody_right + probabilities[:, 1:].sum(1)
        result: Reals = (nobody_right * wrong[:, 0] ** power + somebody_right) / total_mass
        return result

    mean = moment(1)
    offsets = scale * (mean.sum(1) - (probabilities * wrong).sum())  # (shifts,) from the estimate
    standard_errors = np.sqrt(scale * (moment(2) - mean**2).clip(0) @ (1 / inclusion - 1))
    tested = np.linspace(-1, 1, 20_001) * scale * wrong[:, 0].sum()
    accepted = tested[np.abs(tested) <= Z_95 * np.interp(tested, offsets, standard_errors)]
    return -float(accepted.min(initial=0)), float(accepted.max(initial=0))


def certain_bounds(items: ReviewItems) -> tuple[int, int]:
    """Return the fewest and the most wrong answers that are logically possible for `items`.

    The bounds follow from all the verdicts, also outside the sample, and from each item having only one true value.
    """
    answer_counts = items.votes.sum(1)
    is_open = items.verdict == NO_VERDICT
    wrong_by_verdict = answer_counts - items.votes[np.arange(len(answer_counts)), items.verdict]
    fewest = np.where(is_open, answer_counts - items.votes.max(1), wrong_by_verdict)
    most = np.where(is_open, answer_counts, wrong_by_verdict)
    return int(fewest.sum()), int(most.sum())


def _reviewed_sample_size(is_reviewed: NDArray[np.bool_]) -> int:
    """Return how far down the random order the person has reviewed, or 0 if that is not far enough.

    `is_reviewed` is in that order. A sample needs 30 verdicts, and at most a tenth of it may be blank.
    """
    before_first_blank = len(is_reviewed) if is_reviewed.all() else int(is_reviewed.argmin())
    if before_first_blank >= min(SAMPLE_SIZE, len(is_reviewed)):
        return before_first_blank
    is_reviewed = is_reviewed[:SAMPLE_SIZE]
    sizes = np.arange(1, len(is_reviewed) + 1)
    verdicts = np.cumsum(is_reviewed)
    is_enough = is_reviewed & (verdicts >= FEWEST_VERDICTS) & (sizes - verdicts <= MOST_BLANK_SHARE * sizes)
    return int(sizes[is_enough].max(initial=0))


class _Recalibration:
    """Platt scaling of the outcomes' probabilities: softmax(slope · log p + shift · [nobody is right])."""

    def __init__(self, items: ReviewItems) -> None:
        self.log_p = np.log(items.probabilities.clip(LEAST_PROBABILITY))
        self.is_nobody_right = np.arange(items.votes.shape[1]) == 0
        self.padding = np.where((items.votes > 0) | self.is_nobody_right, 0, -np.inf)

    def probabilities(self, items: NDArray[np.int64] | slice, slope: float, shift: float) -> Reals:
        """Return the recalibrated probabilities (items, outcomes) of the items at these positions."""
        from scipy.special import softmax

        result: Reals = softmax(slope * self.log_p[items] + shift * self.is_nobody_right + self.padding[items], axis=1)
        return result

    def fit(self, items: NDArray[np.int64], outcomes: NDArray[np.int64]) -> tuple[float, float]:
        """Return the most probable slope and shift, given the true `outcomes` of the items at these positions."""
        from scipy.optimize import minimize

        def negative_log_posterior(parameters: Reals) -> float:
            likelihoods = self.probabilities(items, *parameters)[np.arange(len(items)), outcomes]
            return float((((parameters - PRIOR_MEAN) / PRIOR_STD) ** 2).sum() / 2 - np.log(likelihoods + 1e-300).sum())

        slope, shift = minimize(negative_log_posterior, PRIOR_MEAN, method="L-BFGS-B", bounds=[(0, 3), (-20, 20)]).x
        return float(slope), float(shift)
