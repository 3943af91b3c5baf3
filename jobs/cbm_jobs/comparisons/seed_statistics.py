"""Means, standard deviations and paired confidence intervals over seeds."""

import math
import statistics
from collections.abc import Collection, Mapping
from typing import TypedDict

CONFIDENCE = 0.95


class Spread(TypedDict):
    mean: float
    std: float | None  # of the sample; None for one seed


class Difference(TypedDict):
    mean: float
    low: float | None  # the ends of Student's interval; None for one pair
    high: float | None
    pairs: int


def spread(values: Collection[float]) -> Spread:
    return {"mean": statistics.fmean(values), "std": statistics.stdev(values) if len(values) > 1 else None}


def paired_difference(by_seed: Mapping[int, float], baseline: Mapping[int, float]) -> Difference | None:
    """Runs of one seed share their initial backbone and order of samples, which pairing takes out of the noise."""
    from scipy.special import stdtrit

    differences = [value - baseline[seed] for seed, value in by_seed.items() if seed in baseline]
    if not differences:
        return None
    pairs, mean = len(differences), statistics.fmean(differences)
    if pairs == 1:
        return {"mean": mean, "low": None, "high": None, "pairs": 1}
    margin = float(stdtrit(pairs - 1, (1 + CONFIDENCE) / 2)) * statistics.stdev(differences) / math.sqrt(pairs)
    return {"mean": mean, "low": mean - margin, "high": mean + margin, "pairs": pairs}
