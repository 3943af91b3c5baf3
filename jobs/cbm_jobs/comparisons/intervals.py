"""Confidence intervals for paired differences.

An interval covers three sources of chance: the seeds, the choice of images, and the number of comparisons.
"""

import math
import statistics
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbm_core.evaluation.metrics import metric_as_cost
from cbm_jobs.comparisons.results import Difference, MeanAndStd

CONFIDENCE = 0.95
# Pooling may multiply a comparison's degrees of freedom by at most this. With 4, simulations in which a quarter of 30
# methods were unstable gave a false "better" in over 5% of the tables.
MAX_POOLING_FACTOR = 3


class ImageVariance(NamedTuple):
    """How much a difference would vary if it were measured on another sample of images."""

    variance: float
    degrees_of_freedom: int


class PairedDifferences(NamedTuple):
    """The differences between two settings in one metric."""

    by_seed: Sequence[float]  # the difference between the two runs of each seed
    images: ImageVariance | None  # None if it is unknown


class _PooledVariance(NamedTuple):
    """A summary of all comparisons' variances over seeds."""

    mean: float
    median: float
    degrees_of_freedom: float  # of the mean, by Satterthwaite's formula


def mean_and_std(values: Collection[float]) -> MeanAndStd:
    """Return the mean of `values`, and their sample standard deviation if there are two or more."""
    return {"mean": statistics.fmean(values), "std": statistics.stdev(values) if len(values) > 1 else None}


def jackknife_variance(without_block: NDArray[np.float64], units: int, is_share: bool) -> ImageVariance:
    """Estimate how much a difference depends on the choice of images, by the block jackknife.

    Args:
        without_block: The difference with each block of images left out, of shape (blocks,).
        units: The number of independent images.
        is_share: Whether the metric is a share, such as accuracy. A share gets one imagined win and one imagined loss.
            Otherwise two models that agree on a few images would seem certain to agree on all.

    Returns:
        The variance, with its degrees of freedom.
    """
    degrees = len(without_block) - 1
    imagined_variance = 2 / units**2 if is_share else 0
    return ImageVariance(degrees * float(without_block.var()) + imagined_variance, degrees)


def confidence_intervals(comparisons: Sequence[PairedDifferences]) -> list[Difference]:
    """Return each comparison's mean and interval. All intervals hold together with 95% confidence (Bonferroni).

    The margin for the seeds and the margin for the images each use their own quantile of Student's t. The two margins
    add up in squares.
    """
    quantile = 1 - (1 - CONFIDENCE) / 2 / max(1, len(comparisons))
    pool = _pool_variances([paired.by_seed for paired in comparisons if len(paired.by_seed) > 1])
    results: list[Difference] = []
    for by_seed, images in comparisons:
        mean = statistics.fmean(by_seed)
        pairs = len(by_seed)
        if pairs == 1 or images is None:
            results.append({"mean": mean, "low": None, "high": None, "pairs": pairs})
            continue
        image_margin = _t_quantile(images.degrees_of_freedom, quantile) * math.sqrt(images.variance)
        margin = math.hypot(_seed_margin(by_seed, pool, quantile), image_margin)
        results.append({"mean": mean, "low": mean - margin, "high": mean + margin, "pairs": pairs})
    return results


def judge_difference(metric: str, difference: Difference) -> str:
    """Return "better" or "worse" if the interval of a `difference` in `metric` excludes zero.

    Otherwise return "unclear", or "needs 2 seeds" if there is only one.
    """
    if difference["low"] is None or difference["high"] is None:
        return "needs 2 seeds" if difference["pairs"] == 1 else "unclear"
    best_cost, worst_cost = sorted(
        [metric_as_cost(metric, difference["low"]), metric_as_cost(metric, difference["high"])]
    )
    if worst_cost < 0:
        return "better"
    return "worse" if best_cost > 0 else "unclear"


def _pool_variances(comparisons: Sequence[Sequence[float]]) -> _PooledVariance:
    """Summarise the variances of several comparisons, each given as its differences by seed."""
    variances = [_sample_variance(by_seed) for by_seed in comparisons]
    noise = sum(variance**2 / (len(by_seed) - 1) for variance, by_seed in zip(variances, comparisons, strict=True))
    if not noise:
        return _PooledVariance(0, 0, math.inf)
    return _PooledVariance(statistics.fmean(variances), statistics.median_low(variances), sum(variances) ** 2 / noise)


def _seed_margin(by_seed: Sequence[float], pool: _PooledVariance, quantile: float) -> float:
    """Return the part of an interval's half-width that is due to the seeds.

    Three seeds estimate their variance poorly. So a comparison uses the larger of its variance and the pool's mean,
    with the pool's degrees of freedom. Two limits apply. The margin is at least that of a plain t interval over its
    seeds. It is at most the Bonferroni margin for the larger of its variance and the pool's median, so that one
    unstable method does not hide the gains of all others.
    """
    variance = _sample_variance(by_seed)
    degrees = len(by_seed) - 1
    pooled_degrees = min(pool.degrees_of_freedom, MAX_POOLING_FACTOR * degrees)
    pooled = _t_quantile(pooled_degrees, quantile) * math.sqrt(max(variance, pool.mean))
    lower_limit = _t_quantile(degrees, (1 + CONFIDENCE) / 2) * math.sqrt(variance)
    upper_limit = _t_quantile(degrees, quantile) * math.sqrt(max(variance, pool.median))
    return min(max(pooled, lower_limit), upper_limit) / math.sqrt(len(by_seed))


def _sample_variance(values: Sequence[float]) -> float:
    mean = statistics.fmean(values)
    return sum((value - mean) ** 2 for value in values) / (len(values) - 1)


def _t_quantile(degrees_of_freedom: float, quantile: float) -> float:
    """Return a quantile of Student's t distribution."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, quantile))
