"""Chooses among a recipe's points, on the val split alone."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from cbm_core.errors import UserError, suggest
from cbm_core.evaluation.metrics import cost
from cbm_core.methods import method_type
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.enough_val import too_little_val
from cbm_distributed.worker.halving import Halving
from cbm_jobs.runs.attempts import is_finished
from cbm_jobs.sweeps.checks import Checks
from cbm_jobs.sweeps.grid import Asha
from cbm_jobs.sweeps.trials import Trial

CONCEPT_STAGE = "concepts"


@dataclass(frozen=True)
class Selection:
    """The trials of one recipe."""

    trials: Sequence[Trial]
    metrics: list[str]  # a later one decides only between points that are equal in the earlier
    offered: list[str]  # and then these, since accuracies on a small split often tie

    @classmethod
    def of(cls, trials: Sequence[Trial], metric: str | None, checks: Checks) -> "Selection":
        """An x→c stage is chosen by its concepts, and then a label head on it by the label."""
        each = [checks.of(trial.config) for trial in trials]
        offered = [name for name in each[0].metrics if all(name in other.metrics for other in each)]
        measured = [name for name in each[0].measured if all(name in other.measured for other in each)]
        if not offered:
            raise UserError(f"The methods in the grid of {trials[0].recipe} have no metric in common.")
        if metric is not None:
            if metric not in measured:
                raise UserError(f"metric={metric} is not measured for {trials[0].recipe}. {suggest(metric, measured)}")
            return cls(trials, [metric], offered)
        selects = {trial.config.select for trial in trials}
        own = trials[0].config.select if len(selects) == 1 and selects <= set(measured) else offered[0]
        of_concepts = [name for name in offered if name.startswith("concept")][:1]
        if own.startswith("concept"):
            of_concepts, own = [own], offered[0]
        elif not all(map(_has_concept_stage, trials)) or (
            of_concepts and too_little_val(checks.dataset, trials[0].config, of_concepts[0])
        ):
            of_concepts = []
        return cls(trials, list(dict.fromkeys([*of_concepts, own])), offered)

    @property
    def has_rivals(self) -> bool:
        return len({trial.label for trial in self.trials}) > 1

    def best(self, sweep: RunFolder) -> list[Trial]:
        """The point with the best mean, of those whose seeds are all finished. Of equals, the first in the grid."""
        points: dict[str, list[Trial]] = {}
        for trial in self.trials:
            points.setdefault(trial.label, []).append(trial)

        names = [*self.metrics, *self.offered]

        def costs(point: list[Trial]) -> list[float]:
            vals = [(sweep.trial(trial.name).metrics() or {})["val"] for trial in point]
            return [statistics.fmean(cost(name, val.get(name, 0)) for val in vals) for name in names]

        whole = [point for point in points.values() if all(is_finished(sweep.trial(trial.name)) for trial in point)]
        return min(whole, key=costs, default=[])

    def halvings(self, asha: Asha, sweep: RunFolder) -> dict[str, Halving]:
        """Only the first seed competes. The others follow it, so that a point has all its seeds or none."""
        first, metric = self.trials[0], self.metrics[0]
        rungs = sweep.path / "rungs" / first.recipe.replace("/", "-")
        grace = asha.grace_epochs or max(1, min(trial.config.epochs for trial in self.trials) // 10)
        return {
            trial.name: Halving(
                rungs,
                trial.name,
                role=f"{CONCEPT_STAGE}/" if metric.startswith("concept") and _has_concept_stage(trial) else "",
                metric=metric,
                keeps_last=trial.config.select == "last",
                grace_epochs=grace,
                reduction=asha.reduction,
            )
            for trial in self.trials
            if self.has_rivals and trial.config.seed == first.config.seed
        }


def _has_concept_stage(trial: Trial) -> bool:
    return CONCEPT_STAGE in method_type(trial.config.method.name).parents(trial.config)
