"""Confidence intervals for paired differences, which cover the seeds, the images and the number of comparisons."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.95
# Pooling may multiply a comparison's degrees of freedom by at most this. With 4, simulations in which a quarter of 30
# methods were unstable gave a false "better" in over 5% of the tables.
MOST_POOLING = 3


class Difference(TypedDict):
    mean: float
    low: float | None  # the ends of the interval; None with one pair of seeds, or an unknown image error
    high: float | None
    pairs: int


class ImageError(NamedTuple):
    """How much a difference would vary if other images were drawn."""

    variance: float
    degrees: int  # of freedom


class Paired(NamedTuple):
    """One comparison, by one metric."""

    by_seed: Sequence[float]  # the difference between the two runs of each seed
    images: ImageError | None


class _Pool(NamedTuple):
    """The variances over seeds of all comparisons."""

    mean: float
    median: float
    degrees: float  # of freedom of the mean (Satterthwaite)


def jackknife(without_block: NDArray[np.float64], units: int, is_share: bool) -> ImageError:
    """The image error from a difference's values with each block of images left out.

    A share, such as accuracy, gets one imagined win and one loss among its `units` independent images. Otherwise two
    models that agree on a few images would seem certain to agree on all.
    """
    degrees = len(without_block) - 1
    return ImageError(degrees * float(without_block.var()) + (2 / units**2 if is_share else 0), degrees)


def intervals(family: Sequence[Paired]) -> list[Difference]:
    """An interval for each comparison, such that all hold together with 95% confidence (Bonferroni).

    The margins for the seeds and for the images each have their own Student quantile, and add up in squares.
    """
    quantile = 1 - (1 - CONFIDENCE) / 2 / max(1, len(family))
    pool = _pooled([paired.by_seed for paired in family if len(paired.by_seed) > 1])
    results: list[Difference] = []
    for by_seed, images in family:
        mean, pairs = statistics.fmean(by_seed), len(by_seed)
        if pairs == 1 or images is None:
            results.append({"mean": mean, "low": None, "high": None, "pairs": pairs})
            continue
        of_images = _student(images.degrees, quantile) * math.sqrt(images.variance)
        margin = math.hypot(_seed_margin(by_seed, pool, quantile), of_images)
        results.append({"mean": mean, "low": mean - margin, "high": mean + margin, "pairs": pairs})
    return results


def _pooled(family: Sequence[Sequence[float]]) -> _Pool:
    variances = [_variance(by_seed) for by_seed in family]
    noise = sum(variance**2 / (len(by_seed) - 1) for variance, by_seed in zip(variances, family, strict=True))
    if not noise:
        return _Pool(0, 0, math.inf)
    return _Pool(statistics.fmean(variances), statistics.median_low(variances), sum(variances) ** 2 / noise)


def _seed_margin(by_seed: Sequence[float], pool: _Pool, quantile: float) -> float:
    """Three seeds say little of their own spread, so a comparison borrows from the others.

    It takes the larger of its variance and the pool's mean, with the pool's degrees of freedom. The margin is never
    less than the uncorrected one of its seeds alone. So that one unstable method does not hide the gains of all
    others, it is never more than the corrected one of its seeds or of the pool's median.
    """
    variance, degrees = _variance(by_seed), len(by_seed) - 1
    pooled = _student(min(pool.degrees, MOST_POOLING * degrees), quantile) * math.sqrt(max(variance, pool.mean))
    least = _student(degrees, (1 + CONFIDENCE) / 2) * math.sqrt(variance)
    most = _student(degrees, quantile) * math.sqrt(max(variance, pool.median))
    return min(max(pooled, least), most) / math.sqrt(len(by_seed))


def _variance(values: Sequence[float]) -> float:
    mean = statistics.fmean(values)
    return sum((value - mean) ** 2 for value in values) / (len(values) - 1)


def _student(degrees: float, quantile: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees, quantile))
