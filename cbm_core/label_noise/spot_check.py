"""The number of wrong answers, from a person's verdicts on a random sample (prediction-powered inference).

The estimate is the scores' total plus the sample's mean of (verdict − score), so poor scores widen its interval and
do not bias it. An item is one question about one image, and one verdict settles all of its answers.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbm_core.label_noise.agreement import Reals, Z

SAMPLE_SIZE = 100
FEWEST_VERDICTS = 30
MOST_BLANK = 0.1  # of the sample
NO_VERDICT = -1
LEAST_CHANCE = 1e-6
PRIOR_MEAN, PRIOR_STD = np.array([0.8, 0.0]), np.array([0.3, 3.0])  # of the recalibration's slope and shift
SHIFTS = np.linspace(-10, 25, 71)  # from none of the answers being wrong to all of them
ITEMS_FOR_VARIANCE = 4096


class Items(NamedTuple):
    """An item's outcome 0 is that nobody gave the true value. Each other outcome is that one given value is true."""

    chances: Reals  # (items, outcomes), by the scores
    votes: NDArray[np.int64]  # (items, outcomes): the answers that the outcome makes right. 0 pads a row
    draw: Reals  # (items,) from `draws`
    verdict: NDArray[np.int64]  # (items,) an outcome, or NO_VERDICT


class Checked(NamedTuple):
    wrong: float
    low: float
    high: float
    verdicts: int  # of the sample


def draws(uniform: Reals, answers: NDArray[np.int64]) -> Reals:
    """The items with the lowest draws are a random sample, of any size, in which every answer has an equal chance.

    This is priority sampling (Duffield et al. 2007). `uniform` has a random number from 0 to 1 for each item.
    """
    return uniform / answers


def checked_total(items: Items) -> Checked | None:
    """How many answers are wrong, with a 95% interval. None if too little of the sample has been reviewed.

    Verdicts outside the sample, such as those on suspects, do not enter the estimate.
    """
    order = np.argsort(items.draw, kind="stable")
    if not (size := _sample_size(items.verdict[order] != NO_VERDICT)):
        return None
    answers = items.votes.sum(1)
    wrong = answers[:, None] - items.votes  # under each outcome
    inclusion = np.minimum(1, items.draw[order[size]] * answers) if size < len(order) else np.ones(len(order))
    sample = order[:size]
    judged, blank = (sample[(items.verdict[sample] == NO_VERDICT) == is_blank] for is_blank in (False, True))

    model = _Recalibrated(items)
    slope, shift = model.fit(judged, items.verdict[judged])
    expected = (model.chances(slice(None), slope, shift) * wrong).sum(1)
    total = expected.sum() + ((wrong[judged, items.verdict[judged]] - expected[judged]) / inclusion[judged]).sum()

    some = np.argsort(expected, kind="stable")[
        np.unique(np.linspace(0, len(order) - 1, ITEMS_FOR_VARIANCE).astype(int))
    ]
    below, above = _margins(model.chances(some, slope, shift), wrong[some], inclusion[some], len(order) / len(some))

    # A row that the person left blank may be a hard one, so it counts as right at one end and as wrong at the other.
    low = total - below + ((wrong[blank].min(1) - expected[blank]) / inclusion[blank]).sum()
    high = total + above + ((answers[blank] - expected[blank]) / inclusion[blank]).sum()
    fewest, most = certain_limits(items)
    total, low, high = np.clip([total, np.floor(low + 1e-6), np.ceil(high - 1e-6)], fewest, most).tolist()
    return Checked(total, low, high, len(judged))


def _margins(chances: Reals, wrong: NDArray[np.int64], inclusion: Reals, scale: float) -> tuple[float, float]:
    """How far the true total may lie below and above the estimate. Each of these items stands for `scale` items.

    As in Wilson's interval, each total is tested with the spread that the estimate would have if it were the true one.
    Other totals come from shifting the odds that nobody is right.
    """
    nobody = np.exp(SHIFTS)[:, None] * chances[:, 0]  # (shifts, items), not yet normalised

    def moment(power: int) -> Reals:
        rest = (chances[:, 1:] * wrong[:, 1:] ** power).sum(1)
        result: Reals = (nobody * wrong[:, 0] ** power + rest) / (nobody + chances[:, 1:].sum(1))
        return result

    mean = moment(1)
    offsets = scale * (mean.sum(1) - (chances * wrong).sum())
    spreads = np.sqrt(scale * (moment(2) - mean**2).clip(0) @ (1 / inclusion - 1))
    tried = np.linspace(-1, 1, 20_001) * scale * wrong[:, 0].sum()
    fitting = tried[np.abs(tried) <= Z * np.interp(tried, offsets, spreads)]
    return -float(fitting.min(initial=0)), float(fitting.max(initial=0))


def certain_limits(items: Items) -> tuple[int, int]:
    """The fewest and the most wrong answers, by all the verdicts and by each item having one true value."""
    answers, is_open = items.votes.sum(1), items.verdict == NO_VERDICT
    settled = answers - items.votes[np.arange(len(answers)), items.verdict]
    fewest = np.where(is_open, answers - items.votes.max(1), settled)
    return int(fewest.sum()), int(np.where(is_open, answers, settled).sum())


def _sample_size(is_reviewed: NDArray[np.bool_]) -> int:
    """How far down the random order the person has come, or 0 if that is not far enough."""
    unbroken = len(is_reviewed) if is_reviewed.all() else int(is_reviewed.argmin())
    if unbroken >= min(SAMPLE_SIZE, len(is_reviewed)):
        return unbroken
    marked = is_reviewed[:SAMPLE_SIZE]
    sizes, verdicts = np.arange(1, len(marked) + 1), np.cumsum(marked)
    is_enough = marked & (verdicts >= FEWEST_VERDICTS) & (sizes - verdicts <= MOST_BLANK * sizes)
    return int(sizes[is_enough].max(initial=0))


class _Recalibrated:
    """The scores, with a slope on their logarithms and a shift on the odds that nobody is right."""

    def __init__(self, items: Items) -> None:
        self.log_chances = np.log(items.chances.clip(LEAST_CHANCE))
        self.is_nobody = np.arange(items.votes.shape[1]) == 0
        self.padding = np.where((items.votes > 0) | self.is_nobody, 0, -np.inf)

    def chances(self, items: NDArray[np.int64] | slice, slope: float, shift: float) -> Reals:
        from scipy.special import softmax

        chances: Reals = softmax(slope * self.log_chances[items] + shift * self.is_nobody + self.padding[items], axis=1)
        return chances

    def fit(self, items: NDArray[np.int64], outcomes: NDArray[np.int64]) -> tuple[float, float]:
        """The likeliest slope and shift, given these items' true outcomes."""
        from scipy.optimize import minimize

        def loss(parameters: Reals) -> float:
            right = self.chances(items, *parameters)[np.arange(len(items)), outcomes]
            return float((((parameters - PRIOR_MEAN) / PRIOR_STD) ** 2).sum() / 2 - np.log(right + 1e-300).sum())

        slope, shift = minimize(loss, PRIOR_MEAN, method="L-BFGS-B", bounds=[(0, 3), (-20, 20)]).x
        return float(slope), float(shift)
