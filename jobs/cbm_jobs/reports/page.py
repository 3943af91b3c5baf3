"""Fills in the page's template, and lays out its chart. Every value is escaped as it is inserted."""

import math
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from cbm_core.answers.intervention_curves import NOTICEABLE_CHANGE, Curve, curve_metric
from cbm_core.schema import Label

FOLDER = Path(__file__).parent
METRIC_NAMES = {
    "accuracy": "accuracy",
    "top5_accuracy": "top-5 accuracy",
    "rmse": "root mean squared error",
    "quadratic_kappa": "quadratic kappa",
    "auc": "mean AUC",
    "average_precision": "average precision",
    "mae": "mean absolute error",
    "concept_error": "concept error",
    "concept_auc": "mean concept AUC",
}
PERCENT_METRICS = ("accuracy", "top5_accuracy", "concept_error")
# The chart's size and margins, which the <svg> in page.html repeats.
WIDTH, HEIGHT = 520, 300
LEFT_MARGIN, BOTTOM_MARGIN, OTHER_MARGINS = 52, 44, 12


def render_page(metrics: Mapping[str, float], curves: Mapping[str, Curve], **parts: Any) -> str:
    """Return the page as HTML.

    Args:
        metrics: The model's scores on the split, for the header.
        curves: The intervention curves, by their captions.
        **parts: The other variables of page.html.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(FOLDER), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.globals["file_text"] = lambda name: Markup((FOLDER / name).read_text("utf-8"))
    environment.filters["shown"] = lambda value: f"{value:.4g}" if isinstance(value, float) else value
    tiles = {text: _format_metric(name, metrics[name]) for name, text in METRIC_NAMES.items() if name in metrics}
    if "accuracy" in metrics:  # then the AUC is a minor metric
        tiles.pop(METRIC_NAMES["auc"], None)
    return environment.get_template("page.html").render(
        tiles=tiles, chart=_lay_out_chart(curves) if curves else None, **parts
    )


def score_decimals(label: Label) -> int:
    """Return how many decimals a score needs to show a hundredth of a logit, or of a real `label`'s spread."""
    return max(0, 2 - math.floor(math.log10(label.std)))


def _format_metric(metric: str, value: float, digits: int = 1) -> str:
    return f"{value:.{digits}%}" if metric in PERCENT_METRICS else f"{value:#.3g}".rstrip(".")


def _describe_curve(name: str, curve: Curve, metric: str) -> str:
    """Return a caption with the curve's first and last value, and its largest fall if those two values hide it."""
    values = [point[metric] for point in curve]
    sign = -1 if metric == "rmse" else 1  # so that higher is better
    start, end = _format_metric(metric, values[0]), _format_metric(metric, values[-1])
    text = f"{name.capitalize()}: {METRIC_NAMES[metric]} goes from {start} to {end}"
    best_so_far = list(accumulate((sign * value for value in values), max))
    falls = [best - sign * value for best, value in zip(best_so_far, values, strict=True)]
    groups = falls.index(max(falls))
    fall_between_ends = max(0, sign * (values[0] - values[-1]))
    if falls[groups] - fall_between_ends <= NOTICEABLE_CHANGE * (values[0] if metric == "rmse" else 1):
        return f"{text}."
    peak, worst = _format_metric(metric, sign * best_so_far[groups]), _format_metric(metric, values[groups])
    return f"{text}, and on the way it worsens from {peak} to {worst}, at {groups} of {len(values) - 1} groups."


def _lay_out_chart(curves: Mapping[str, Curve]) -> dict[str, Any]:
    """Return the captions, ticks and points of the curves' chart, in the coordinates of its SVG."""
    from matplotlib.ticker import MaxNLocator

    first = next(iter(curves.values()))
    metric = curve_metric(first)
    groups = len(first) - 1
    values = [point[metric] for curve in curves.values() for point in curve]
    low, high = min(values), max(values)
    if metric != "rmse":  # show a range of at least 10 points, so that noise does not look like a trend
        low = max(0, min(low, high - 0.1))
        high = max(high, low + 0.1)
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high)

    def x(count: float) -> float:
        return round(LEFT_MARGIN + count / groups * (WIDTH - LEFT_MARGIN - OTHER_MARGINS), 1)

    def y(value: float) -> float:
        return round(
            float(
                OTHER_MARGINS + (ticks[-1] - value) / (ticks[-1] - ticks[0]) * (HEIGHT - BOTTOM_MARGIN - OTHER_MARGINS)
            ),
            1,
        )

    counts = [int(count) for count in MaxNLocator(7, integer=True).tick_values(0, groups) if 0 <= count <= groups]
    return {
        "metric": METRIC_NAMES[metric],
        "captions": [_describe_curve(name, curve, metric) for name, curve in curves.items()],
        "x_ticks": [(x(count), count) for count in counts],
        "y_ticks": [(y(tick), _format_metric(metric, tick, digits=0)) for tick in ticks],
        "lines": {
            name: [
                (x(point["groups"]), y(point[metric]), f"{point['groups']}: {_format_metric(metric, point[metric])}")
                for point in curve
            ]
            for name, curve in curves.items()
        },
    }
