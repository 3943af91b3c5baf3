"""The experiments' figures."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cbm_jobs.common.plots import Rows, panels_of
from cbm_jobs.studies.tram_toy import GRID, MARGINAL, Trial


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
