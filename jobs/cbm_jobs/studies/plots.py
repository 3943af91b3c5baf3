"""Draws the figures of the papers' experiments."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cbm_jobs.common.plots import Rows, new_figure
from cbm_jobs.studies.tram_toy import TRUE_MARGINAL, X_GRID, ToyTrial


def plot_beside_published(rows: Rows, metrics: Sequence[str], title: str) -> Figure:
    """Plot each of a study's `rows` beside the published figure, with one panel for each of the `metrics`."""
    figure, panels = new_figure(len(metrics), 3.5 + 3 * len(metrics), 2 + 0.3 * len(rows), title)
    for axes, metric in zip(panels, metrics, strict=True):
        for column, style, label in ((metric, "oC0", "ours"), (f"published_{metric}", "xk", "published")):
            if positions := [position for position, row in enumerate(rows) if row[column] is not None]:
                values = [rows[position][column] for position in positions]
                stds = [rows[position].get(f"{column}_std") or 0 for position in positions]
                axes.errorbar(values, positions, xerr=stds, fmt=style, label=label)
        axes.set(xlabel=metric, ylim=(len(rows) - 0.4, -0.6), yticks=[])
    panels[0].set_yticks(range(len(rows)), [row["model"] for row in rows], fontsize=9)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def plot_curves(by_model: Mapping[str, Rows], x_label: str, metric: str, title: str) -> Figure:
    """Plot one curve for each model.

    Args:
        by_model: Each model's points, with the keys "x", "mean" and "std".
        x_label: What "x" counts.
        metric: The name of the test metric on the y axis.
        title: The figure's title.
    """
    figure, (axes,) = new_figure(1, 7, 4.5, title)
    for model, points in by_model.items():
        xs, means, stds = ([point[key] or 0 for point in points] for key in ("x", "mean", "std"))
        axes.errorbar(xs, means, stds, marker="o", ms=4, label=model)
        if isinstance(xs[-1], int):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel=x_label, ylabel=f"test {metric}")
    axes.legend(frameon=False)
    return figure


def plot_excess_risks(rows: Rows, best_risk: float) -> Figure:
    """Plot the `rows` of cbm-theory: each model's risk above `best_risk`, against the number of training points."""
    figure, (axes,) = new_figure(1, 6.5, 4, "Excess squared error in the linear model")
    shown = [row for row in rows if row["n1"] == row["n2"]] or rows
    for model, colour in (("independent", "C0"), ("standard", "C1")):
        model_rows = [row for row in shown if row["model"] == model]
        sizes = [row["n1"] for row in model_rows]
        closed_form = [row["closed_form"] - best_risk for row in model_rows]
        simulated = [row["simulated"] - best_risk for row in model_rows]
        errors = [row["standard_error"] for row in model_rows]
        axes.plot(sizes, closed_form, label=f"{model}, closed form", color=colour)
        axes.errorbar(sizes, simulated, errors, fmt="o", color=colour, label=f"{model}, simulated")
    axes.set(xscale="log", yscale="log", xlabel="training points", ylabel="excess risk")
    axes.legend(frameon=False)
    return figure


def plot_privileged_risks(rows: Rows) -> Figure:
    """Plot the `rows` of tram-theory: each model's risk against the strength of the privileged information."""
    figure, panels = new_figure(2, 9, 4, "Excess risk: closed forms (lines) and simulation (dots)")
    for position, model in enumerate(dict.fromkeys(row["model"] for row in rows)):
        axes = panels[position // 2]
        colour = f"C{position % 2}"
        model_rows = [row for row in rows if row["model"] == model]
        strengths, closed_form, simulated, errors = (
            [row[key] for row in model_rows] for key in ("strength", "closed_form", "simulated", "standard_error")
        )
        axes.plot(strengths, closed_form, color=colour, label=f"{model} (equation {model_rows[0]['equation']})")
        axes.errorbar(strengths, simulated, errors, fmt="o", color=colour)
        axes.set(xlabel="‖v‖, the effect of the privileged information", yscale="log")
        axes.legend(frameon=False)
    return figure


def plot_toy_fits(rows: Rows, trials: Sequence[ToyTrial]) -> Figure:
    """Plot the data and the two fits of tram-toy. `rows` and `trials` have an entry for each level of noise."""
    figure, panels = new_figure(len(rows), 1 + 3 * len(rows), 3.8, "Linear fits on frozen features, in the first trial")
    for axes, row, trial in zip(panels, rows, trials, strict=True):
        axes.scatter(trial.x, trial.y, s=2, color="0.8", linewidths=0)
        axes.plot(X_GRID, TRUE_MARGINAL, "k--", label="true marginal")
        for name, label in {"no_pi": "without PI", "pi": "with PI"}.items():
            axes.plot(X_GRID, trial.fits[name], label=f"{label}: RMSE {trial.rmse(name):.3f}")
        axes.set(title=f"ε of sd {row['noise']:g}", xlabel="x", ylim=(-1.6, 1.6))
        axes.legend(loc="lower left", fontsize=8)
    return figure
