"""Answers "did it help?": whether any method beat the baseline, and whether privileged information was the reason."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from cbm_core.config import RunConfig
from cbm_core.errors import UserError
from cbm_core.methods import method_type
from cbm_core.schema import Schema
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.comparisons.groups import RunGroup
from cbm_jobs.comparisons.intervals import judge_difference
from cbm_jobs.comparisons.pairing import RunPairing
from cbm_jobs.comparisons.results import Difference
from cbm_jobs.runs.recipe_files import Recipe
from cbm_jobs.sweeps.grid import Grid
from cbm_jobs.sweeps.results import SweepVerdict
from cbm_jobs.sweeps.selection import are_finished, best_on_val
from cbm_jobs.sweeps.trials import PointTrials

BASELINE = "baseline"


def drop_unsuitable_recipes(grid: Grid, schema: Schema) -> tuple[Grid, list[str]]:
    """Return the `grid` without the recipes that need classes or privileged columns which `schema` lacks.

    Returns:
        The new grid, and the names of the recipes that were dropped.

    Raises:
        UserError: If the grid lacks the baseline, or has nothing to compare with it.
    """
    if BASELINE not in grid.recipe or len(grid.recipe) < 2:
        raise UserError(f"A verdict needs the recipe {BASELINE}, and another to compare with it.")

    def suits_the_data(config: RunConfig) -> bool:
        lacks_classes = not method_type(config.method.name).takes_label(schema.label)
        lacks_privileged = _uses_privileged(config) and not schema.privileged
        return not (lacks_classes or lacks_privileged)

    dropped = [name for name in grid.recipe if not suits_the_data(Recipe(name).config({}))]
    return grid.model_copy(update={"recipe": tuple(name for name in grid.recipe if name not in dropped)}), dropped


@dataclass(frozen=True)
class Finalists:
    """The points that a verdict compares. A point is an empty list if there is no finished one of its kind."""

    metric: str
    baseline: PointTrials
    without_pi: PointTrials  # the best method that uses no privileged information
    with_pi: PointTrials  # the best method that uses it
    unfinished: list[str]  # the recipes that could not take part

    @classmethod
    def choose(cls, sweep: RunFolder, points: Mapping[str, PointTrials], metric: str) -> Self:
        """Choose the best method with privileged information, and the best without it.

        Args:
            sweep: The sweep's folder.
            points: The best point of each recipe, by the recipe's name.
            metric: The val metric that chooses.
        """
        finished = {recipe: point for recipe, point in points.items() if are_finished(sweep, point)}
        unfinished = [recipe for recipe in points if recipe not in finished]
        baseline = finished.pop(BASELINE, [])
        without_pi = [point for point in finished.values() if not _uses_privileged(point[0].config)]
        with_pi = [point for point in finished.values() if _uses_privileged(point[0].config)]
        return cls(
            metric,
            baseline,
            best_on_val(sweep, without_pi, [metric]),
            best_on_val(sweep, with_pi, [metric]),
            unfinished,
        )

    @property
    def control(self) -> PointTrials:
        """The best method with privileged information, with that information shuffled."""
        return [trial.as_shuffled_control() for trial in self.with_pi]

    def verdict(self, split: str, groups: Sequence[RunGroup]) -> SweepVerdict:
        """Compare the finalists with the baseline on `split`, and the best method that uses PI with its control.

        `groups` are all the sweep's finished points. Each counts as a comparison, as it does in the table.
        """
        points = {
            "baseline": self.baseline,
            "without_pi": self.without_pi,
            "with_pi": self.with_pi,
            "control": self.control,
        }
        by_label = {group.label: group for group in groups}
        labels = {role: point[0].label for role, point in points.items() if point and point[0].label in by_label}
        baseline = by_label[labels["baseline"]] if "baseline" in labels else None
        pairing = RunPairing(split)
        pairs = [(group, baseline) for group in groups if baseline and group is not baseline]
        from_baseline = {
            group.label: differences.get(self.metric)
            for (group, _), differences in zip(pairs, pairing.differences(pairs), strict=True)
        }
        gains = {role: from_baseline.get(labels.get(role, "")) for role in ("without_pi", "with_pi")}
        gains["pi"] = None
        if "control" in labels:
            against_control = by_label[labels["with_pi"]], by_label[labels["control"]]
            gains["pi"] = pairing.differences([*pairs, against_control])[-1].get(self.metric)
        return {
            "split": split,
            "metric": self.metric,
            "rows": labels,
            "differences": gains,
            "sentence": self._put_into_words(split, labels, gains),
        }

    def _put_into_words(self, split: str, labels: Mapping[str, str], gains: Mapping[str, Difference | None]) -> str:
        """Return the verdict as a few sentences. `labels` and `gains` are its "rows" and "differences"."""
        method_gains = {role: gain for role in ("without_pi", "with_pi") if (gain := gains[role])}
        if not method_gains:
            return "There is no verdict, since the baseline or all its rivals are unfinished."
        judgements = {judge_difference(self.metric, gain) for gain in method_gains.values()}
        if "better" in judgements:
            answer = "Yes"
        elif judgements == {"worse"}:
            answer = "No"
        else:
            answer = "Not clearly"
        text = f"Did it help? {answer}."
        for role, gain in method_gains.items():
            text += f" The best method {role.removesuffix('_pi')} privileged information, {labels[role]},"
            text += f" changes the baseline's {split} {self.metric} by {self._format_gain(gain)}."
        if pi_gain := gains["pi"]:
            effects = {"better": "helps", "worse": "does harm"}
            effect = effects.get(judge_difference(self.metric, pi_gain), "makes no clear difference")
            text += f" The privileged information itself {effect}:"
            text += f" {self._format_gain(pi_gain)} against its shuffled control."
        text += f" The intervals cover the seeds, the choice of {split} images and the number of methods tried."
        if self.unfinished:
            text += f" These did not finish, and were left out: {', '.join(self.unfinished)}."
        if split == "val":
            text += " The data has no test split, and these methods were chosen on val, so the figures are too good."
        return text

    def _format_gain(self, gain: Difference) -> str:
        """Return a gain with its interval. An accuracy is given in percentage points."""
        is_accuracy = self.metric.endswith("accuracy")

        def signed(value: float) -> str:
            return f"{100 * value:+.1f}" if is_accuracy else f"{value:+.3f}"

        amount = f"{signed(gain['mean'])} points" if is_accuracy else signed(gain["mean"])
        if gain["low"] is None or gain["high"] is None:
            return f"{amount} (one seed, so no interval)" if gain["pairs"] == 1 else f"{amount} (no interval)"
        return f"{amount} (95% interval {signed(gain['low'])} to {signed(gain['high'])})"


def _uses_privileged(config: RunConfig) -> bool:
    """Return whether a run with this config learns from real privileged information, and is not a control."""
    method = method_type(config.method.name)
    return (method.needs_privileged or method.reads_privileged) and config.privileged.control == "none"
