"""Draws the charts that several analyses use."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Rows = Sequence[Mapping[str, Any]]
MOST_BARS = 40


def new_figure(count: int, width: float, height: float, title: str) -> tuple[Figure, list[Axes]]:
    """Return a new figure and its panels, which stand side by side in the project's style.

    Args:
        count: The number of panels.
        width: The figure's width in inches.
        height: The figure's height in inches.
        title: The text above all panels.
    """
    figure = Figure((width, height), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = list(figure.subplots(1, count, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    return figure, panels


def bar_chart(rows: Rows, name: str, metrics: Sequence[str], title: str) -> Figure:
    """Draw a horizontal bar chart of the first 40 rows, with one panel for each metric.

    Args:
        rows: One dict for each bar.
        name: The key that holds a bar's label.
        metrics: The keys to draw. One that no row has gets no panel.
        title: The text above all panels.

    Returns:
        The figure.
    """
    if len(rows) > MOST_BARS:
        title += f" ({MOST_BARS} of {len(rows)})"
    rows = rows[:MOST_BARS]
    metrics = [metric for metric in metrics if any(metric in row for row in rows)] or metrics[:1]
    figure, panels = new_figure(len(metrics), 4 + 2.5 * len(metrics), 1.4 + 0.22 * len(rows), title)
    for axes, metric in zip(panels, metrics, strict=True):
        axes.barh(range(len(rows)), [row.get(metric, 0) for row in rows])
        for position, row in enumerate(rows):
            if metric not in row:
                axes.text(0, position, " undefined", va="center", fontsize=8, color="grey")
        axes.set(xlabel=metric, ylim=(len(rows) - 0.4, -0.6), yticks=[])
    panels[0].set_yticks(range(len(rows)), [row[name] for row in rows], parse_math=False, fontsize=9)
    return figure
