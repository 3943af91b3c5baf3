"""The analyses' pictures."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cbm_jobs.studies.tram_toy import GRID, MARGINAL, Trial

Rows = Sequence[Mapping[str, Any]]
MOST_BARS = 40


def panels_of(count: int, width: float, height: float, title: str) -> tuple[Figure, list[Axes]]:
    figure = Figure((width, height), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = list(figure.subplots(1, count, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    return figure, panels


def intervention_curve(curve: Rows, title: str) -> Figure:
    figure, (axes,) = panels_of(1, 6.5, 4, title)
    metric = "rmse" if "rmse" in curve[0] else "accuracy"
    values = [point[metric] for point in curve]
    axes.errorbar(range(len(curve)), values, [point.get(f"{metric}_std", 0) for point in curve], marker="o", ms=4)
    axes.axhline(values[0], color="grey", linestyle=":", label="no corrections")
    axes.set(xlabel="groups of concepts corrected", ylabel=metric)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return figure


def bars(rows: Rows, name: str, metrics: Sequence[str], title: str) -> Figure:
    """A panel for each metric that occurs, with a bar for each of the first rows."""
    title += f" ({MOST_BARS} of {len(rows)})" if len(rows) > MOST_BARS else ""
    rows = rows[:MOST_BARS]
    metrics = [metric for metric in metrics if any(metric in row for row in rows)] or metrics[:1]
    figure, panels = panels_of(len(metrics), 4 + 2.5 * len(metrics), 1.4 + 0.22 * len(rows), title)
    for axes, metric in zip(panels, metrics, strict=True):
        axes.barh(range(len(rows)), [row.get(metric, 0) for row in rows])
        for position in (position for position, row in enumerate(rows) if metric not in row):
            axes.text(0, position, " undefined", va="center", fontsize=8, color="grey")
        axes.set(xlabel=metric, ylim=(len(rows) - 0.4, -0.6), yticks=[])
    panels[0].set_yticks(range(len(rows)), [row[name] for row in rows], parse_math=False, fontsize=9)
    return figure


def excess_risks(rows: Rows, floor: float) -> Figure:
    figure, (axes,) = panels_of(1, 6.5, 4, "Excess squared error in the linear model")
    equal_sizes = [row for row in rows if row["n1"] == row["n2"]]
    for colour, model in enumerate(("independent", "standard")):
        own = [row for row in equal_sizes or rows if row["model"] == model]
        sizes = [row["n1"] for row in own]
        axes.plot(sizes, [row["closed_form"] - floor for row in own], label=f"{model}, closed form", color=f"C{colour}")
        simulated, errors = [row["simulated"] - floor for row in own], [row["standard_error"] for row in own]
        axes.errorbar(sizes, simulated, errors, fmt="o", color=f"C{colour}", label=f"{model}, simulated")
    axes.set(xscale="log", yscale="log", xlabel="training points", ylabel="excess risk")
    axes.legend(frameon=False)
    return figure


def privileged_risks(rows: Rows) -> Figure:
    figure, panels = panels_of(2, 9, 4, "Excess risk: closed forms (lines) and simulation (dots)")
    for position, model in enumerate(dict.fromkeys(row["model"] for row in rows)):
        axes, colour, own = panels[position // 2], f"C{position % 2}", [row for row in rows if row["model"] == model]
        strengths, closed, simulated, errors = (
            [row[key] for row in own] for key in ("strength", "closed_form", "simulated", "standard_error")
        )
        axes.plot(strengths, closed, color=colour, label=f"{model} (equation {own[0]['equation']})")
        axes.errorbar(strengths, simulated, errors, fmt="o", color=colour)
        axes.set(xlabel="‖v‖, the effect of the privileged information", yscale="log")
        axes.legend(frameon=False)
    return figure


def toy_fits(rows: Rows, trials: Sequence[Trial]) -> Figure:
    figure, panels = panels_of(len(rows), 1 + 3 * len(rows), 3.8, "Linear fits on frozen features, in the first trial")
    for axes, row, trial in zip(panels, rows, trials, strict=True):
        axes.scatter(trial.x, trial.y, s=2, color="0.8", linewidths=0)
        axes.plot(GRID, MARGINAL, "k--", label="true marginal")
        for name, label in {"no_pi": "without PI", "pi": "with PI"}.items():
            axes.plot(GRID, trial.fits[name], label=f"{label}: RMSE {trial.rmse(name):.3f}")
        axes.set(title=f"ε of sd {row['noise']:g}", xlabel="x", ylim=(-1.6, 1.6))
        axes.legend(loc="lower left", fontsize=8)
    return figure


def histogram(values: Sequence[float], name: str, title: str) -> Figure:
    figure, (axes,) = panels_of(1, 6.5, 4, title)
    axes.hist(values, bins=40)
    axes.set(xlabel=name, ylabel="annotations")
    return figure
