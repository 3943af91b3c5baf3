"""Ranges for the number of wrong answers and for each annotator's reliability, before any review."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cbm_core.label_noise.agreement import Reals, Z, reliability_interval, wilson_interval
from cbm_core.label_noise.limits import design_effect

PRIOR_ROWS = 4  # of the crowd's mean, with which each annotator's record starts


class Range(NamedTuple):
    low: float
    high: float


def wrong_range(least_score: Reals, contradicted: Reals, group: NDArray[Any]) -> Range:
    """The fewest and the most wrong answers that the data allow, with a margin for chance at each end.

    Args:
        least_score: As in `Verdicts`, for each answer.
        contradicted: The same.
        group: Answers with the same number, such as those about one image or one patient, may err together.
    """
    count, groups = len(group), torch.tensor(group)
    effect = design_effect(torch.tensor(contradicted), groups)
    low = least_score.sum() - Z * np.sqrt(effect * (least_score * (1 - least_score)).sum())
    share = max(contradicted.mean(), least_score.mean())
    high = count * wilson_interval(np.array(share), np.array(count / effect))[1]
    return Range(max(0.0, float(np.floor(low))), min(float(count), float(np.ceil(high))))


def reliabilities(annotator: NDArray[Any], score: Reals, contradicted: Reals) -> tuple[Reals, Reals, Reals]:
    """The share of each annotator's answers that are right: an estimate, and the ends of its 95% interval.

    The scores give the hopeful view of a person, and the independent opinions the harsh one. The interval covers both,
    and the estimate lies between them. With few answers it stays near the crowd's.

    Args:
        annotator: Who gave each answer. Every number from 0 to the largest must occur.
        score: As in `Verdicts`, for each answer.
        contradicted: The same.
    """
    rows = np.bincount(annotator)
    hopeful, harsh = (1 - np.bincount(annotator, wrong) / rows for wrong in (score, contradicted))
    by_scores, by_opinions = reliability_interval(hopeful, rows, score), wilson_interval(harsh, rows)
    # A share of n answers is a multiple of 1 / n.
    low = np.floor(np.minimum(by_scores[0], by_opinions[0]) * rows) / rows
    high = np.ceil(by_scores[1] * rows) / rows
    middle = (hopeful + harsh) / 2
    estimate = (middle * rows + PRIOR_ROWS * np.average(middle, weights=rows)) / (rows + PRIOR_ROWS)
    return estimate.clip(low, high), low, high
