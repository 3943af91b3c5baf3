"""The experiments' figures."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cbm_jobs.output.plots import Rows, panels_of


def beside_published(rows: Rows, metrics: Sequence[str], title: str) -> Figure:
    figure, panels = panels_of(len(metrics), 3.5 + 3 * len(metrics), 2 + 0.3 * len(rows), title)
    for axes, metric in zip(panels, metrics, strict=True):
        for key, style in {metric: "oC0", f"published_{metric}": "xk"}.items():
            if known := [
                (row[key], y, row.get(f"{key}_std") or 0) for y, row in enumerate(rows) if row[key] is not None
            ]:
                values, positions, spreads = zip(*known, strict=True)
                axes.errorbar(
                    values, positions, xerr=spreads, fmt=style, label="ours" if key == metric else "published"
                )
        axes.set(xlabel=metric, ylim=(len(rows) - 0.4, -0.6), yticks=[])
    panels[0].set_yticks(range(len(rows)), [row["model"] for row in rows], fontsize=9)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def curves(by_model: Mapping[str, Rows], across: str, metric: str, title: str) -> Figure:
    figure, (axes,) = panels_of(1, 7, 4.5, title)
    for model, points in by_model.items():
        xs, means, spreads = ([point[key] or 0 for point in points] for key in ("x", "mean", "std"))
        axes.errorbar(xs, means, spreads, marker="o", ms=4, label=model)
        if isinstance(xs[-1], int):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel=across, ylabel=f"test {metric}")
    axes.legend(frameon=False)
    return figure
