"""Confusion matrices: the label's, and those of the concepts that are read worst."""

from collections.abc import Sequence
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cbm_core.evaluation.confusion import Confusion

MOST_VALUES = 24
MOST_CONCEPTS, COLUMNS = 12, 4
LETTERS = 24


def matrices(named: Sequence[tuple[str, Confusion]], starts_with_label: bool, title: str) -> Figure:
    label, concepts = named[: int(starts_with_label)], named[int(starts_with_label) :]
    if len(concepts) > MOST_CONCEPTS:
        title += f", with the {MOST_CONCEPTS} weakest of {len(concepts):,} concepts"
    concepts = sorted(concepts, key=lambda pair: fmean(own["recall"] for own in pair[1].values()))[:MOST_CONCEPTS]
    heights = [min(10, 3 + 0.3 * len(matrix)) for _, matrix in label] + [3.0] * -(-len(concepts) // COLUMNS)
    figure = Figure((13 if concepts else heights[0] + 1, sum(heights)), layout="constrained")
    figure.suptitle(f"{title}. Rows are true values, and columns predicted ones.", parse_math=False, wrap=True)
    grid = figure.add_gridspec(len(heights), COLUMNS, height_ratios=heights)
    places = [grid[0, :] for _ in label] + [grid[len(label) * COLUMNS + n] for n in range(len(concepts))]
    for place, (name, matrix) in zip(places, [*label, *concepts], strict=True):
        _draw(figure.add_subplot(place), name, matrix)
    return figure


def _draw(axes: Axes, name: str, matrix: Confusion) -> None:
    names = list(dict.fromkeys([*matrix, *(other for own in matrix.values() for other in own["predicted"])]))
    if len(names) > MOST_VALUES:  # the weakest, each with what it is most often taken for
        weakest = sorted(matrix, key=lambda value: matrix[value]["recall"])
        pairs = [[value, *[own for own in matrix[value]["predicted"] if own != value][:1]] for value in weakest]
        name += f": the most confused {MOST_VALUES} of {len(names):,}"
        names = list(dict.fromkeys(value for pair in pairs for value in pair))[:MOST_VALUES]
    rows = [matrix.get(value, {"count": 1, "predicted": {}}) for value in names]
    counts = [[row["predicted"].get(value, 0) for value in names] for row in rows]
    others = [sum(row["predicted"].values()) - sum(own) for row, own in zip(rows, counts, strict=True)]
    counts = [[*own, other] for own, other in zip(counts, others, strict=True)] if any(others) else counts
    shares = [[count / row["count"] for count in own] for row, own in zip(rows, counts, strict=True)]
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for y, own in enumerate(counts):
        for x, count in enumerate(own):
            if count:
                axes.text(
                    x, y, count, ha="center", va="center", size=8, color="white" if shares[y][x] > 0.6 else "black"
                )
    short = [value[:LETTERS] for value in names]
    axes.set_xticks(
        range(len(counts[0])), short + ["(others)"] * any(others), rotation=45, ha="right", parse_math=False, size=8
    )
    axes.set_yticks(range(len(names)), short, parse_math=False, size=8)
    axes.set_title(name, parse_math=False, size=10)
