"""Whether any method beat the baseline, and whether its privileged information was the reason."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from cbm_core.config import RunConfig
from cbm_core.errors import UserError
from cbm_core.evaluation.metrics import cost
from cbm_core.methods import method_type
from cbm_core.schema import Schema
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.comparisons.groups import Group
from cbm_jobs.comparisons.intervals import Difference
from cbm_jobs.comparisons.pairing import Pairing
from cbm_jobs.comparisons.table import verdict_on
from cbm_jobs.runs.attempts import is_finished
from cbm_jobs.runs.recipe_files import Recipe
from cbm_jobs.sweeps.grid import Grid
from cbm_jobs.sweeps.trials import Trial

BASELINE = "baseline"
Point = list[Trial]  # its seeds


def uses_privileged(config: RunConfig) -> bool:
    kind = method_type(config.method.name)
    return (kind.needs_privileged or kind.reads_privileged) and config.privileged.control == "none"


def fitted_to(grid: Grid, schema: Schema) -> tuple[Grid, list[str]]:
    """The grid without the recipes that this data cannot serve, and their names."""
    if BASELINE not in grid.recipe or len(grid.recipe) < 2:
        raise UserError(f"A verdict needs the recipe {BASELINE}, and another to compare with it.")

    def fits(config: RunConfig) -> bool:
        lacks_classes = method_type(config.method.name).needs_classes and schema.label.is_real
        return not lacks_classes and (bool(schema.privileged) or not uses_privileged(config))

    left_out = [name for name in grid.recipe if not fits(Recipe(name).config({}))]
    return grid.model_copy(update={"recipe": tuple(name for name in grid.recipe if name not in left_out)}), left_out


@dataclass(frozen=True)
class Finalists:
    sweep: RunFolder
    metric: str
    baseline: Point
    without: Point  # the best without privileged information. Empty if there is none
    with_it: Point
    unfinished: list[str]

    @classmethod
    def of(cls, sweep: RunFolder, points: Mapping[str, Point], metric: str) -> Self:
        """`points` has each recipe's best, and they compete on val."""
        whole = {name: point for name, point in points.items() if all(is_finished(sweep.trial(t.name)) for t in point)}
        unfinished = [name for name in points if name not in whole]
        baseline = whole.pop(BASELINE, [])

        def best(uses: bool) -> Point:
            rivals = [point for point in whole.values() if uses_privileged(point[0].config) == uses]
            return min(
                rivals,
                key=lambda point: cost(metric, statistics.fmean(_scores(sweep, point, "val", metric).values())),
                default=[],
            )

        return cls(sweep, metric, baseline, best(False), best(True), unfinished)

    @property
    def control(self) -> Point:
        return [trial.shuffled() for trial in self.with_it]

    def verdict(self, split: str, groups: Sequence[Group]) -> dict[str, Any]:
        """`groups` are all the sweep's finished points. Each counts as a comparison, as it does in the table."""
        points = {
            "baseline": self.baseline,
            "without_pi": self.without,
            "with_pi": self.with_it,
            "control": self.control,
        }
        by_label = {group.label: group for group in groups}
        names = {role: point[0].label for role, point in points.items() if point and point[0].label in by_label}
        baseline = by_label[names["baseline"]] if "baseline" in names else None
        pairing, pairs = Pairing(split), [(group, baseline) for group in groups if baseline and group is not baseline]
        of_label = {group.label: found for (group, _), found in zip(pairs, pairing.differences(pairs), strict=True)}
        gains = {role: of_label.get(names.get(role, ""), {}).get(self.metric) for role in ("without_pi", "with_pi")}
        gains["pi"] = None
        if "control" in names:
            against_control = by_label[names["with_pi"]], by_label[names["control"]]
            gains["pi"] = pairing.differences([*pairs, against_control])[-1].get(self.metric)
        return {
            "split": split,
            "metric": self.metric,
            "rows": names,
            "differences": gains,
            "sentence": self._sentence(split, names, gains),
        }

    def _sentence(self, split: str, names: Mapping[str, str], gains: Mapping[str, Difference | None]) -> str:
        of_methods = {role: gain for role in ("without_pi", "with_pi") if (gain := gains[role])}
        if not of_methods:
            return "There is no verdict, since the baseline or all its rivals are unfinished."
        verdicts = {verdict_on(self.metric, gain) for gain in of_methods.values()}
        answer = "Yes" if "better" in verdicts else "No" if verdicts == {"worse"} else "Not clearly"
        text, kinds = f"Did it help? {answer}.", {"without_pi": "without", "with_pi": "with"}
        for role, gain in of_methods.items():
            text += f" The best method {kinds[role]} privileged information, {names[role]},"
            text += f" changes the baseline's {split} {self.metric} by {self._amount(gain)}."
        if gain := gains["pi"]:
            findings = {"better": "helps", "worse": "does harm"}
            finding = findings.get(verdict_on(self.metric, gain), "makes no clear difference")
            text += f" The privileged information itself {finding}: {self._amount(gain)} against its shuffled control."
        text += f" The intervals cover the seeds, the choice of {split} images and the number of methods tried."
        if self.unfinished:
            text += f" These did not finish, and were left out: {', '.join(self.unfinished)}."
        if split == "val":
            text += " The data has no test split, and val chose these methods, so the figures flatter them."
        return text

    def _amount(self, gain: Difference) -> str:
        scale, digits, unit = (100, 1, " points") if self.metric.endswith("accuracy") else (1, 3, "")
        if gain["low"] is None or gain["high"] is None:
            return f"{scale * gain['mean']:+.{digits}f}{unit} ({'one seed, so ' * (gain['pairs'] == 1)}no interval)"
        mean, low, high = (f"{scale * value:+.{digits}f}" for value in (gain["mean"], gain["low"], gain["high"]))
        return f"{mean}{unit} (95% interval {low} to {high})"


def _scores(sweep: RunFolder, point: Sequence[Trial], split: str, metric: str) -> dict[int, float]:
    found = {trial.config.seed: sweep.trial(trial.name).metrics() for trial in point}
    return {seed: metrics[split][metric] for seed, metrics in found.items() if metrics}
