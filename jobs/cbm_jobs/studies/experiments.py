"""The papers' experiments that need no data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from cbm_core.events import Emit, Progress
from cbm_jobs.studies import plots
from cbm_jobs.studies.cbm_theory import LinearSetting
from cbm_jobs.studies.tram_theory import PrivilegedSetting
from cbm_jobs.studies.tram_toy import ToySetting

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Outcome:
    result: dict[str, Any]  # its lists are tables, of which `rows` is the main one; `summary` is for people
    plot: "Callable[[], Figure]"


def cbm_theory(setting: LinearSetting, emit: Emit) -> Outcome:
    rows = []
    for done, sizes in enumerate(setting.sizes, start=1):
        rows += setting.simulate(*sizes)
        emit(Progress("simulating", done, len(setting.sizes)))
    independent, standard = (row["simulated"] - setting.noise for row in rows[-2:])
    ratio, bound = independent / standard, setting.ratio_bound()
    summary = (
        "as_printed is the paper's formula, whose Lemma 1 lacks a factor k in its last term.\n"
        f"At the last size the excess risks' ratio is {ratio:.3f}. "
        f"As n1 = n2 grows, Proposition 1 bounds it by {bound:.3f}."
    )
    result = {"rows": rows, "excess_ratio": ratio, "ratio_bound": bound, "summary": summary}
    return Outcome(result, partial(plots.excess_risks, rows, setting.noise))


def tram_theory(setting: PrivilegedSetting, emit: Emit) -> Outcome:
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
    result = {"rows": rows, "propositions": propositions, "variance": [setting.mixture_variance()], "summary": summary}
    return Outcome(result, partial(plots.privileged_risks, rows))


def tram_toy(setting: ToySetting, emit: Emit) -> Outcome:
    rows: list[dict[str, float]] = []
    examples = []
    for noise in setting.noises:
        trials = []
        for number in range(setting.trials):
            trials.append(setting.trial(noise, number))
            emit(Progress("training", len(rows) * setting.trials + number + 1, len(setting.noises) * setting.trials))
        without, with_pi = ([trial.rmse(name) for trial in trials] for name in ("no_pi", "pi"))
        gains = [first - second for first, second in zip(without, with_pi, strict=True)]
        row = {"noise": float(noise), "rmse_no_pi": fmean(without), "rmse_pi": fmean(with_pi), "gain": fmean(gains)}
        rows.append({**row, "standard_error": stdev(gains) / len(gains) ** 0.5})
        examples.append(trials[0])
    summary = f"RMSE to the true marginal of a linear fit on frozen features, the mean of {setting.trials} trials."
    return Outcome({"rows": rows, "summary": summary}, partial(plots.toy_fits, rows, examples))


@dataclass(frozen=True)
class Experiment:
    what: str
    setting: type[LinearSetting | PrivilegedSetting | ToySetting]
    run: Callable[[Any, Emit], Outcome]


EXPERIMENTS = {
    "cbm-theory": Experiment("Koh et al., appendix C: the risks of linear models", LinearSetting, cbm_theory),
    "tram-theory": Experiment("Collier et al., appendices C and E: linear models", PrivilegedSetting, tram_theory),
    "tram-toy": Experiment("Collier et al., appendix H: features for a noisy sine", ToySetting, tram_toy),
}
