"""The pictures of a comparison."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from cbm_core.evaluation.metrics import cost, is_higher_better
from cbm_jobs.common.plots import MOST_BARS, panels_of
from cbm_jobs.comparisons.groups import Group
from cbm_jobs.comparisons.table import Comparison, shown_metrics

COLOURS = 10
Cells = Mapping[tuple[str, str], float | str]  # by row and column: a value, or why there is none


def means(result: Comparison) -> Figure:
    rows, names = result["rows"][:MOST_BARS], shown_metrics(result)
    cut = f" ({len(rows)} of {len(result['rows'])})" * (len(rows) < len(result["rows"]))
    title = f"Mean ± standard deviation over seeds, on {result['split']}{cut}"
    keys = {"orange: chosen on val": any(row["chosen"] for row in rows), "dotted: the baseline": result["baseline"]}
    title += "".join(f"; {key}" for key, applies in keys.items() if applies)
    figure, panels = panels_of(max(1, len(names)), 4.5 + 2.5 * len(names), 1.5 + 0.25 * len(rows), title)
    for axes, name in zip(panels, names, strict=False):
        for position, row in enumerate(rows):
            if values := row["metrics"].get(name):
                axes.errorbar(values["mean"], position, xerr=values["std"], fmt="o", color=f"C{row['chosen']:d}")
                if row["name"] == result["baseline"]:
                    axes.axvline(values["mean"], color="grey", linestyle=":")
        axes.set(xlabel=name, ylim=(len(rows) - 0.4, -0.6), yticks=[])
    panels[0].set_yticks(range(len(rows)), [row["name"] for row in rows], parse_math=False, fontsize=9)
    return figure


def trade_off(result: Comparison) -> Figure | None:
    """None unless several rows predict both the label and concepts."""
    names = shown_metrics(result)
    task, concept = (
        next((name for name in names if name in pair), "")
        for pair in (("accuracy", "rmse"), ("concept_error", "concept_rmse"))
    )
    rows = [row for row in result["rows"] if {task, concept} <= row["metrics"].keys()]
    if len(rows) < 2:
        return None
    figure, (axes,) = panels_of(1, 9, 4.5, f"The label's error against the concepts', on {result['split']}")
    rows.sort(key=lambda row: cost(task, row["metrics"][task]["mean"]))
    for rank, row in enumerate(rows):
        x, y = row["metrics"][concept], row["metrics"][task]
        error = 1 - y["mean"] if task == "accuracy" else y["mean"]
        axes.errorbar(x["mean"], error, y["std"], x["std"], fmt="o", **_style(rank, row["name"]))
    axes.set(xlabel=concept, ylabel="label error" if task == "accuracy" else "label rmse")
    _legend(axes, len(rows))
    return figure


def learning_curves(groups: Sequence[Group], metric: str) -> Figure | None:
    """A line for each run, of the val metric or else of the training loss."""
    histories = {group.label: [run.history()[0] for run in group.runs.values()] for group in groups}
    for key in (f"val_curve/{metric}", "train/loss"):
        lines = {label: [line for run in runs if (line := _line(run, key))] for label, runs in histories.items()}
        if any(lines.values()):
            break
    else:
        return None
    figure, (axes,) = panels_of(1, 9, 4.5, "Learning curves, a line for each seed")
    name = key.partition("/")[2]
    ranked = sorted(
        (label for label in lines if lines[label]), key=lambda label: min(cost(name, y) for _, y in lines[label][0])
    )
    for rank, label in enumerate(ranked):
        for number, line in enumerate(lines[label]):
            style = _style(rank, "_" if number else label)
            axes.plot(*zip(*line, strict=True), linewidth=1.2, marker="." if len(line) < 15 else "", **style)
    axes.set(xlabel="epoch", ylabel=key.replace("_curve", "").replace("/", " "))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(axes, len(ranked))
    return figure


def heat_map(cells: Cells, chosen: tuple[str, str] | None, labels: tuple[str, str], metric: str, title: str) -> Figure:
    rows, columns = (list(dict.fromkeys(cell[side] for cell in cells)) for side in (0, 1))
    size = min(30, 3.5 + 0.95 * len(columns)), min(30, 1.6 + 0.55 * len(rows))
    figure, (axes,) = panels_of(1, *size, title)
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
    axes.set_yticks(range(len(rows)), rows, parse_math=False)
    axes.set_xticks(range(len(columns)), columns, parse_math=False)
    axes.set_ylabel(labels[0], rotation=90 if len(labels[0]) > 1 else 0, labelpad=10, parse_math=False)
    axes.set_xlabel(labels[1], parse_math=False)
    axes.grid(False)
    return figure


def _line(history: Sequence[Any], key: str) -> list[tuple[float, float]]:
    epochs = {point.step: point.values["train/epoch"] for point in history if "train/epoch" in point.values}
    return sorted((epochs[p.step], p.values[key]) for p in history if key in p.values and p.step in epochs)


def _style(rank: int, label: str) -> dict[str, Any]:
    return (
        {"color": f"C{rank}", "label": label.replace("$", r"\$")} if rank < COLOURS else {"color": "0.82", "zorder": 1}
    )


def _legend(axes: Axes, count: int) -> None:
    title = f"the best {COLOURS} of {count}" if count > COLOURS else None
    axes.legend(title=title, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)
