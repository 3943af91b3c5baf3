"""The result of `compare`, as typed dicts."""

from typing import TypedDict


class MeanAndStd(TypedDict):
    """One metric over the seeds of one setting."""

    mean: float  # over the seeds
    std: float | None  # the sample standard deviation. None if there is only one seed


class Difference(TypedDict):
    """How much one setting's metric differs from another's, with a 95% confidence interval."""

    mean: float  # of the differences, seed by seed
    low: float | None  # the interval's lower end. None with one seed, or if the effect of the images is unknown
    high: float | None  # the interval's upper end
    pairs: int  # the number of seeds that both settings have


class ComparisonRow(TypedDict):
    """The runs that differ only in their seed."""

    name: str  # the recipe, and the settings that distinguish this row from others
    recipe: str  # the recipe's name
    chosen: bool  # whether a sweep chose this setting on val
    seeds: list[int]  # in increasing order
    runs: list[str]  # the runs' folders, in the order of `seeds`
    metrics: dict[str, MeanAndStd]  # by the metric's name
    difference: dict[str, Difference]  # from the baseline, by metric. Empty if the two cannot be paired


class Comparison(TypedDict):
    """A table of settings and their scores on one split."""

    split: str  # "val" or "test"
    baseline: str | None  # the name of the baseline's row, if there is one
    rows: list[ComparisonRow]  # the baseline comes first
    notes: list[str]  # sentences that explain the table, and warn if the comparison is unfair
