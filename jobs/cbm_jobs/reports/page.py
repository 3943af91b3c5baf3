"""Fills in the page's template. Everything that is put into it is escaped."""

import math
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from cbm_core.answers.intervention_curves import NOTICEABLE, Curve
from cbm_core.schema import Label

FOLDER = Path(__file__).parent
METRIC_NAMES = {
    "accuracy": "accuracy",
    "top5_accuracy": "top-5 accuracy",
    "rmse": "root mean squared error",
    "mae": "mean absolute error",
    "concept_error": "concept error",
    "concept_auc": "mean concept AUC",
}
SHARES = ("accuracy", "top5_accuracy", "concept_error")
WIDTH, HEIGHT, LEFT, BOTTOM, EDGE = 520, 300, 52, 44, 12


def render(metrics: Mapping[str, float], curves: Mapping[str, Curve], **parts: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(FOLDER), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.globals["file_text"] = lambda name: Markup((FOLDER / name).read_text("utf-8"))
    environment.filters["shown"] = lambda value: f"{value:.4g}" if isinstance(value, float) else value
    tiles = {text: _format(name, metrics[name]) for name, text in METRIC_NAMES.items() if name in metrics}
    return environment.get_template("page.html").render(tiles=tiles, chart=_chart(curves) if curves else None, **parts)


def decimals_for(label: Label) -> int:
    """How many decimals points and scores get: enough for a hundredth of a logit, or of a real label's spread."""
    return max(0, 2 - math.floor(math.log10(label.std)))


def _format(metric: str, value: float, digits: int = 1) -> str:
    return f"{value:.{digits}%}" if metric in SHARES else f"{value:#.3g}".rstrip(".")


def _caption(name: str, curve: Curve, metric: str) -> str:
    """Its two ends, and any fall in between that they do not show."""
    values, sign = [point[metric] for point in curve], 1 if metric == "accuracy" else -1
    start, end = _format(metric, values[0]), _format(metric, values[-1])
    text = f"{name.capitalize()}: {METRIC_NAMES[metric]} goes from {start} to {end}"
    best_so_far = list(accumulate((sign * value for value in values), max))
    fall, count = max(
        (best - sign * value, -count) for count, (best, value) in enumerate(zip(best_so_far, values, strict=True))
    )
    if fall - max(0, sign * (values[0] - values[-1])) <= NOTICEABLE * (1 if metric == "accuracy" else values[0]):
        return f"{text}."
    peak, worst = _format(metric, sign * best_so_far[-count]), _format(metric, values[-count])
    return f"{text}, and on the way it worsens from {peak} to {worst}, at {-count} of {len(values) - 1} groups."


def _chart(curves: Mapping[str, Curve]) -> dict[str, Any]:
    from matplotlib.ticker import MaxNLocator

    first = next(iter(curves.values()))
    metric, groups = "rmse" if "rmse" in first[0] else "accuracy", len(first) - 1
    values = [point[metric] for curve in curves.values() for point in curve]
    low, high = min(values), max(values)
    if metric == "accuracy":  # at least a tenth, so that noise does not look like a trend
        low = max(0, min(low, high - 0.1))
        high = max(high, low + 0.1)
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high)

    def x(count: float) -> float:
        return round(LEFT + count / groups * (WIDTH - LEFT - EDGE), 1)

    def y(value: float) -> float:
        return round(float(EDGE + (ticks[-1] - value) / (ticks[-1] - ticks[0]) * (HEIGHT - BOTTOM - EDGE)), 1)

    counts = [int(count) for count in MaxNLocator(7, integer=True).tick_values(0, groups) if 0 <= count <= groups]
    return {
        "metric": METRIC_NAMES[metric],
        "captions": [_caption(name, curve, metric) for name, curve in curves.items()],
        "x_ticks": [(x(count), count) for count in counts],
        "y_ticks": [(y(tick), _format(metric, tick, digits=0)) for tick in ticks],
        "lines": {
            name: [(x(p["groups"]), y(p[metric]), f"{p['groups']}: {_format(metric, p[metric])}") for p in curve]
            for name, curve in curves.items()
        },
    }
