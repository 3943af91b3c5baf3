"""Means and standard deviations over seeds."""

import statistics
from collections.abc import Collection
from typing import TypedDict


class Spread(TypedDict):
    mean: float
    std: float | None  # of the sample; None for one seed


def spread(values: Collection[float]) -> Spread:
    return {"mean": statistics.fmean(values), "std": statistics.stdev(values) if len(values) > 1 else None}
