"""The simulations: the papers' experiments that make up their data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from cbm_core.events import Emit, Progress
from cbm_jobs.studies.cbm_theory import LinearSetting
from cbm_jobs.studies.plots import plot_excess_risks, plot_privileged_risks, plot_toy_fits
from cbm_jobs.studies.results import ExperimentResult
from cbm_jobs.studies.tram_theory import PrivilegedSetting
from cbm_jobs.studies.tram_toy import ToySetting

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class SimulationOutcome:
    """A simulation's tables, and a function that draws its figure."""

    result: ExperimentResult
    plot: "Callable[[], Figure]"


def simulate_cbm_theory(setting: LinearSetting, emit: Emit) -> SimulationOutcome:
    """Compare the simulated and exact risks of a linear bottleneck and a standard model, at each size."""
    rows = []
    for done, sizes in enumerate(setting.sizes, start=1):
        rows += setting.simulate(*sizes)
        emit(Progress("simulating", done, len(setting.sizes)))
    independent, standard = (row["simulated"] - setting.best_risk for row in rows[-2:])
    ratio = independent / standard
    bound = setting.ratio_bound()
    summary = (
        "as_printed is the paper's formula, whose Lemma 1 lacks a factor k in its last term.\n"
        f"At the last size the excess risks' ratio is {ratio:.3f}. "
        f"As n1 = n2 grows, Proposition 1 bounds it by {bound:.3f}."
    )
    result: ExperimentResult = {"rows": rows, "excess_ratio": ratio, "ratio_bound": bound, "summary": summary}
    return SimulationOutcome(result, partial(plot_excess_risks, rows, setting.best_risk))


def simulate_tram_theory(setting: PrivilegedSetting, emit: Emit) -> SimulationOutcome:
    """Compare the simulated and exact risks of linear models with and without privileged information."""
    rows, propositions = [], []
    for done, strength in enumerate(setting.strengths, start=1):
        risks, claims = setting.risks(strength)
        rows += risks
        propositions += claims
        emit(Progress("simulating", done, len(setting.strengths)))
    summary = (
        "First the risks of equations 9 to 12, then what PI takes off them, then the variance of appendix C.\n"
        "as_printed is the paper's text: its sufficient conditions lack a factor σ²/n, and its variance is misprinted."
    )
    result: ExperimentResult = {
        "rows": rows,
        "propositions": propositions,
        "variance": [setting.mixture_variance()],
        "summary": summary,
    }
    return SimulationOutcome(result, partial(plot_privileged_risks, rows))


def simulate_tram_toy(setting: ToySetting, emit: Emit) -> SimulationOutcome:
    """Measure how much privileged information improves the learnt features, at each level of noise."""
    rows: list[dict[str, float]] = []
    first_trials = []
    for noise in setting.noises:
        trials = []
        for number in range(setting.trials):
            trials.append(setting.trial(noise, number))
            emit(Progress("training", len(rows) * setting.trials + number + 1, len(setting.noises) * setting.trials))
        without_pi, with_pi = ([trial.rmse(name) for trial in trials] for name in ("no_pi", "pi"))
        gains = [first - second for first, second in zip(without_pi, with_pi, strict=True)]
        row = {"noise": float(noise), "rmse_no_pi": fmean(without_pi), "rmse_pi": fmean(with_pi), "gain": fmean(gains)}
        rows.append({**row, "standard_error": stdev(gains) / len(gains) ** 0.5})
        first_trials.append(trials[0])
    summary = f"RMSE to the true marginal of a linear fit on frozen features, the mean of {setting.trials} trials."
    return SimulationOutcome({"rows": rows, "summary": summary}, partial(plot_toy_fits, rows, first_trials))


@dataclass(frozen=True)
class Simulation:
    """An experiment that needs no data set."""

    description: str
    setting: type[LinearSetting | PrivilegedSetting | ToySetting]  # its fields are the keys that can be overridden
    run: Callable[[Any, Emit], SimulationOutcome]


SIMULATIONS = {
    "cbm-theory": Simulation("Koh et al., appendix C: the risks of linear models", LinearSetting, simulate_cbm_theory),
    "tram-theory": Simulation(
        "Collier et al., appendices C and E: linear models", PrivilegedSetting, simulate_tram_theory
    ),
    "tram-toy": Simulation("Collier et al., appendix H: features for a noisy sine", ToySetting, simulate_tram_toy),
}
