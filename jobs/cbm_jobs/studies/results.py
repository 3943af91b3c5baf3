"""The result of `reproduce`, as a typed dict."""

from typing import Any, NotRequired, TypedDict


class ExperimentResult(TypedDict):
    """The table of one of the papers' experiments. Some experiments add further keys."""

    rows: list[dict[str, Any]]  # the main table. For a study, each model's mean scores beside the published ones
    summary: str  # sentences that explain the table
    curves: NotRequired[
        dict[str, list[dict[str, Any]]]
    ]  # a study's plotted points by model, with "x", "mean" and "std"
    departures: NotRequired[list[str]]  # how a study's settings and data differ from the paper's
    excess_ratio: NotRequired[float]  # cbm-theory: the bottleneck's excess risk over the standard model's
    ratio_bound: NotRequired[float]  # cbm-theory: the bound of Proposition 1 on that ratio
    propositions: NotRequired[list[dict[str, Any]]]  # tram-theory: what privileged information takes off each risk
    variance: NotRequired[list[dict[str, Any]]]  # tram-theory: the variance of appendix C
