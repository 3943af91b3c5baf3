"""Draws the figures of a comparison."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from cbm_core.evaluation.metrics import is_higher_better, metric_as_cost
from cbm_core.events import Point
from cbm_jobs.common.plots import MOST_BARS, new_figure
from cbm_jobs.comparisons.display import shown_metrics
from cbm_jobs.comparisons.groups import RunGroup
from cbm_jobs.comparisons.results import Comparison

COLOUR_COUNT = 10  # further lines and points are grey


def plot_means(comparison: Comparison) -> Figure:
    """Plot each row's mean and standard deviation, with one panel for each metric."""
    rows = comparison["rows"][:MOST_BARS]
    names = shown_metrics(comparison)
    title = f"Mean ± standard deviation over seeds, on {comparison['split']}"
    if len(rows) < len(comparison["rows"]):
        title += f" ({len(rows)} of {len(comparison['rows'])})"
    if any(row["chosen"] for row in rows):
        title += "; orange: chosen on val"
    if comparison["baseline"]:
        title += "; dotted: the baseline"
    figure, panels = new_figure(max(1, len(names)), 4.5 + 2.5 * len(names), 1.5 + 0.25 * len(rows), title)
    for axes, name in zip(panels, names, strict=False):
        for position, row in enumerate(rows):
            if values := row["metrics"].get(name):
                colour = "C1" if row["chosen"] else "C0"
                axes.errorbar(values["mean"], position, xerr=values["std"], fmt="o", color=colour)
                if row["name"] == comparison["baseline"]:
                    axes.axvline(values["mean"], color="grey", linestyle=":")
        axes.set(xlabel=name, ylim=(len(rows) - 0.4, -0.6), yticks=[])
    panels[0].set_yticks(range(len(rows)), [row["name"] for row in rows], parse_math=False, fontsize=9)
    return figure


def plot_trade_off(comparison: Comparison) -> Figure | None:
    """Plot each row's label error against its concept error. Return None unless several rows have both."""
    names = shown_metrics(comparison)
    label_metric = next((name for name in names if name in ("accuracy", "rmse")), "")
    concept_metric = next((name for name in names if name in ("concept_error", "concept_rmse")), "")
    rows = [row for row in comparison["rows"] if {label_metric, concept_metric} <= row["metrics"].keys()]
    if len(rows) < 2:
        return None
    figure, (axes,) = new_figure(1, 9, 4.5, f"Label error against concept error, on {comparison['split']}")
    rows.sort(key=lambda row: metric_as_cost(label_metric, row["metrics"][label_metric]["mean"]))
    for rank, row in enumerate(rows):
        x, y = row["metrics"][concept_metric], row["metrics"][label_metric]
        label_error = 1 - y["mean"] if label_metric == "accuracy" else y["mean"]
        axes.errorbar(x["mean"], label_error, y["std"], x["std"], fmt="o", **_style_by_rank(rank, row["name"]))
    axes.set(xlabel=concept_metric, ylabel="label error" if label_metric == "accuracy" else "label rmse")
    _add_legend(axes, len(rows))
    return figure


def plot_learning_curves(groups: Sequence[RunGroup], metric: str) -> Figure | None:
    """Plot each run's val `metric` by epoch, or else its training loss. Return None if no run logged either."""
    histories = {group.label: [run.history()[0] for run in group.runs.values()] for group in groups}
    for key in (f"val_curve/{metric}", "train/loss"):
        curves = {
            label: [curve for history in of_group if (curve := _values_by_epoch(history, key))]
            for label, of_group in histories.items()
        }
        if any(curves.values()):
            break
    else:
        return None

    def best_cost_of_first_run(label: str) -> float:
        return min(metric_as_cost(key.partition("/")[2], value) for _, value in curves[label][0])

    figure, (axes,) = new_figure(1, 9, 4.5, "Learning curves, a line for each seed")
    ranked = sorted((label for label in curves if curves[label]), key=best_cost_of_first_run)
    for rank, label in enumerate(ranked):
        for number, curve in enumerate(curves[label]):
            style = _style_by_rank(rank, "_" if number else label)  # matplotlib leaves "_" out of the legend
            axes.plot(*zip(*curve, strict=True), linewidth=1.2, marker="." if len(curve) < 15 else "", **style)
    axes.set(xlabel="epoch", ylabel=key.replace("_curve", "").replace("/", " "))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _add_legend(axes, len(ranked))
    return figure


def plot_heat_map(
    cells: Mapping[tuple[str, str], float | str],
    chosen: tuple[str, str] | None,
    axis_labels: tuple[str, str],
    metric: str,
    title: str,
) -> Figure:
    """Plot a metric over a grid of settings. Lighter cells are better.

    Args:
        cells: By row and column, a value or a word that says why there is none.
        chosen: The row and column of the cell that gets a red frame.
        axis_labels: The names of the rows' setting and of the columns' setting.
        metric: The name of the metric, which decides whether higher is better.
        title: The figure's title.
    """
    rows = list(dict.fromkeys(row for row, _ in cells))
    columns = list(dict.fromkeys(column for _, column in cells))
    figure, (axes,) = new_figure(1, min(30, 3.5 + 0.95 * len(columns)), min(30, 1.6 + 0.55 * len(rows)), title)
    values = np.full((len(rows), len(columns)), np.nan)
    for (row, column), value in cells.items():
        values[rows.index(row), columns.index(column)] = np.nan if isinstance(value, str) else value
    image = axes.imshow(values, cmap="viridis" if is_higher_better(metric) else "viridis_r", aspect="auto")
    if (lowest := np.nanmin(values)) == np.nanmax(values):
        image.set_clim(lowest - 1, lowest + 1)
    for (row, column), value in cells.items():
        x, y = columns.index(column), rows.index(row)
        is_light = isinstance(value, str) or image.to_rgba(values[y, x])[1] > 0.6
        text = value if isinstance(value, str) else f"{value:.3f}"
        axes.text(x, y, text, ha="center", va="center", fontsize=9, color="black" if is_light else "white")
        if (row, column) == chosen:
            axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, edgecolor="red", linewidth=2.5))
    y_label, x_label = axis_labels
    axes.set_yticks(range(len(rows)), rows, parse_math=False)
    axes.set_xticks(range(len(columns)), columns, parse_math=False)
    axes.set_ylabel(y_label, rotation=90 if len(y_label) > 1 else 0, labelpad=10, parse_math=False)
    axes.set_xlabel(x_label, parse_math=False)
    axes.grid(False)
    return figure


def _values_by_epoch(history: Sequence[Point], key: str) -> list[tuple[float, float]]:
    """Return the pairs of epoch and value that a run logged for `key`."""
    epochs = {point.step: point.values["train/epoch"] for point in history if "train/epoch" in point.values}
    logged = [point for point in history if key in point.values and point.step in epochs]
    return sorted((epochs[point.step], point.values[key]) for point in logged)


def _style_by_rank(rank: int, label: str) -> dict[str, Any]:
    """Return matplotlib's keywords: a colour and a legend entry for the best ranks, and grey for the others."""
    if rank < COLOUR_COUNT:
        return {"color": f"C{rank}", "label": label.replace("$", r"\$")}
    return {"color": "0.82", "zorder": 1}


def _add_legend(axes: Axes, count: int) -> None:
    title = f"the best {COLOUR_COUNT} of {count}" if count > COLOUR_COUNT else None
    axes.legend(title=title, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)
