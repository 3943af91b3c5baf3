"""Draws confusion matrices: the label's, and those of the concepts with the lowest recall."""

import math
from collections.abc import Mapping
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cbm_core.evaluation.confusion import Confusion

MOST_VALUES = 24  # in one matrix
MOST_CONCEPTS = 12
CONCEPTS_PER_ROW = 4
MOST_LETTERS = 24  # of a value's name


def draw_confusions(label_name: str, label: Confusion, concepts: Mapping[str, Confusion], title: str) -> Figure:
    """Return a figure with the label's matrix at the top, and the 12 weakest concepts' below it.

    Args:
        label_name: The heading of the label's matrix.
        label: The label's matrix. If it is empty, it is left out.
        concepts: Each concept's matrix, by its name.
        title: The figure's title.
    """
    if len(concepts) > MOST_CONCEPTS:
        title += f", with the {MOST_CONCEPTS} weakest of {len(concepts):,} concepts"
    weakest = sorted(concepts, key=lambda name: fmean(row["recall"] for row in concepts[name].values()))[:MOST_CONCEPTS]
    heights = [min(10, 3 + 0.3 * len(label))] if label else []  # of each row of panels, in inches
    first_concept_cell = len(heights) * CONCEPTS_PER_ROW
    heights += [3.0] * math.ceil(len(weakest) / CONCEPTS_PER_ROW)
    figure = Figure((13 if concepts else heights[0] + 1, sum(heights)), layout="constrained")
    figure.suptitle(f"{title}. Rows are true values, and columns predicted ones.", parse_math=False, wrap=True)
    grid = figure.add_gridspec(len(heights), CONCEPTS_PER_ROW, height_ratios=heights)
    if label:
        _draw_matrix(figure.add_subplot(grid[0, :]), label_name, label)
    for cell, name in enumerate(weakest, start=first_concept_cell):
        _draw_matrix(figure.add_subplot(grid[cell]), name, concepts[name])
    return figure


def _draw_matrix(axes: Axes, title: str, matrix: Confusion) -> None:
    """Draw one matrix. A cell shows its count, and its colour shows its share of the row."""
    values = list(dict.fromkeys([*matrix, *(value for row in matrix.values() for value in row["predicted"])]))
    if len(values) > MOST_VALUES:
        title += f": the most confused {MOST_VALUES} of {len(values):,}"
        values = _most_confused_values(matrix)
    rows = [matrix.get(value, {"count": 1, "predicted": {}}) for value in values]
    counts = [[row["predicted"].get(value, 0) for value in values] for row in rows]
    row_names = [value[:MOST_LETTERS] for value in values]
    column_names = row_names
    not_shown = [sum(row["predicted"].values()) - sum(shown) for row, shown in zip(rows, counts, strict=True)]
    if any(not_shown):
        counts = [[*shown, rest] for shown, rest in zip(counts, not_shown, strict=True)]
        column_names = [*row_names, "(others)"]
    shares = [[count / row["count"] for count in shown] for row, shown in zip(rows, counts, strict=True)]

    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for y, shown in enumerate(counts):
        for x, count in enumerate(shown):
            if count:
                color = "white" if shares[y][x] > 0.6 else "black"
                axes.text(x, y, count, ha="center", va="center", size=8, color=color)
    axes.set_xticks(range(len(column_names)), column_names, rotation=45, ha="right", parse_math=False, size=8)
    axes.set_yticks(range(len(row_names)), row_names, parse_math=False, size=8)
    axes.set_title(title, parse_math=False, size=10)


def _most_confused_values(matrix: Confusion) -> list[str]:
    """Return 24 values: those with the lowest recall, each followed by the value that it is most often taken for."""
    values = []
    for value in sorted(matrix, key=lambda value: matrix[value]["recall"]):
        mistakes = [predicted for predicted in matrix[value]["predicted"] if predicted != value]
        values += [value, *mistakes[:1]]
    return list(dict.fromkeys(values))[:MOST_VALUES]
