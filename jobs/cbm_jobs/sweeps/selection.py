"""Chooses the best point of each recipe, and the winner of the whole sweep. Only the val split counts."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from cbm_core.errors import UserError, suggest
from cbm_core.evaluation.metrics import metric_as_cost
from cbm_core.methods import method_type
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.halving import Halving
from cbm_distributed.worker.val_size import why_val_is_too_small
from cbm_jobs.runs.attempts import is_finished
from cbm_jobs.sweeps.checks import TrialChecks
from cbm_jobs.sweeps.grid import AshaOptions
from cbm_jobs.sweeps.trials import PointTrials, Trial

CONCEPT_STAGE = "concepts"


@dataclass(frozen=True)
class Selection:
    """The trials of one recipe, and the val metrics that choose between their points."""

    trials: Sequence[Trial]
    metrics: list[str]  # a later metric decides only between points that are equal in the earlier ones
    tie_breakers: list[str]  # decide after `metrics`, because accuracies on a small split are often equal

    @classmethod
    def for_recipe(cls, trials: Sequence[Trial], metric: str | None, checks: TrialChecks) -> Self:
        """Decide which metrics choose between the points of one recipe.

        By default it is the metric that chooses the kept epoch. If the method first trains a concept network, a
        concept metric chooses that network, and the label's metric then chooses among its label heads.

        Args:
            trials: All trials of the recipe.
            metric: The metric that the grid names, if any.
            checks: Tells which metrics each trial measures.

        Raises:
            UserError: If some trial does not measure `metric`, or the trials have no metric in common.
        """
        first = trials[0]
        checked = [checks.check(trial.config) for trial in trials]
        main_metrics = [name for name in checked[0].metrics if all(name in other.metrics for other in checked)]
        measured = [name for name in checked[0].measured if all(name in other.measured for other in checked)]
        if not main_metrics:
            raise UserError(f"The methods in the grid of {first.recipe} have no metric in common.")
        if metric is not None:
            if metric not in measured:
                raise UserError(f"metric={metric} is not measured for {first.recipe}. {suggest(metric, measured)}")
            return cls(trials, [metric], main_metrics)

        metric = first.config.select
        if metric not in measured or any(trial.config.select != metric for trial in trials):
            metric = main_metrics[0]
        if metric.startswith("concept"):
            return cls(trials, list(dict.fromkeys([metric, main_metrics[0]])), main_metrics)
        concept_metric = next((name for name in main_metrics if name.startswith("concept")), None)
        if (
            concept_metric
            and all(map(_has_concept_stage, trials))
            and not why_val_is_too_small(checks.dataset, first.config, concept_metric)
        ):
            return cls(trials, [concept_metric, metric], main_metrics)
        return cls(trials, [metric], main_metrics)

    @property
    def has_rivals(self) -> bool:
        """Whether the recipe has more than one point."""
        return len({trial.label for trial in self.trials}) > 1

    def best_point(self, sweep: RunFolder, with_controls: bool = True) -> PointTrials:
        """Return the trials of the point with the best mean on val, or an empty list if no point has finished.

        A point counts only if all its seeds have finished in the `sweep`'s folder. Of equal points, the first in the
        grid is taken. Points with shuffled privileged information take part only `with_controls`.
        """
        points: dict[str, PointTrials] = {}
        for trial in self.trials:
            if with_controls or not trial.is_control:
                points.setdefault(trial.label, []).append(trial)
        finished = [point for point in points.values() if are_finished(sweep, point)]
        return best_on_val(sweep, finished, [*self.metrics, *self.tie_breakers])

    def halvings(self, asha: AshaOptions, sweep: RunFolder) -> dict[str, Halving]:
        """Return ASHA's stopping rule for each trial that it may stop, by the trial's name.

        Only the trials of the first seed compete. The other seeds of a point run only if its first seed finishes, so
        that a point has all its seeds or none. The rungs are files in the `sweep`'s folder.
        """
        first = self.trials[0]
        metric = self.metrics[0]
        rungs = sweep.path / "rungs" / first.recipe.replace("/", "-")
        grace_epochs = asha.grace_epochs or max(1, min(trial.config.epochs for trial in self.trials) // 10)
        if not self.has_rivals:
            return {}
        return {
            trial.name: Halving(
                rungs,
                trial.name,
                role=f"{CONCEPT_STAGE}/" if metric.startswith("concept") and _has_concept_stage(trial) else "",
                metric=metric,
                keeps_last=trial.config.select == "last",
                grace_epochs=grace_epochs,
                reduction=asha.reduction,
            )
            for trial in self.trials
            if trial.config.seed == first.config.seed
        }


def are_finished(sweep: RunFolder, trials: Sequence[Trial]) -> bool:
    """Return whether all these `trials` have finished in the `sweep`'s folder."""
    return all(is_finished(sweep.trial(trial.name)) for trial in trials)


def best_on_val(sweep: RunFolder, points: Sequence[PointTrials], metrics: Sequence[str]) -> PointTrials:
    """Return the point with the best mean over its seeds on val. Of equal points, the first is taken.

    Args:
        sweep: The sweep's folder.
        points: Finished points. If there are none, the result is an empty list.
        metrics: A later metric decides only between points that are equal in the earlier ones.
    """

    def mean_costs(point: PointTrials) -> list[float]:
        by_seed = [_val_scores(sweep, trial) for trial in point]
        return [statistics.fmean(metric_as_cost(name, scores.get(name, 0)) for scores in by_seed) for name in metrics]

    return min(points, key=mean_costs, default=[])


def choose_winner(sweep: RunFolder, points: Sequence[PointTrials], selections: Sequence[Selection]) -> Trial | None:
    """Return the trial that the sweep's folder stands for: the first seed of the point that is best on val.

    Args:
        sweep: The sweep's folder.
        points: The best point of each recipe. Unfinished points and controls never win.
        selections: The points are ranked by the first of these recipes' label metrics that all points have.

    Returns:
        The winner, or None if no point can win or the points have no metric in common.
    """
    candidates = [point for point in points if point and not point[0].is_control and are_finished(sweep, point)]
    if len(candidates) < 2:
        return candidates[0][0] if candidates else None
    preferred = [selection.metrics[-1] for selection in selections]
    preferred += [name for selection in selections for name in selection.tie_breakers]
    scores = [_val_scores(sweep, point[0]) for point in candidates]
    shared_metrics = [name for name in preferred if all(name in of_point for of_point in scores)]
    return best_on_val(sweep, candidates, shared_metrics)[0] if shared_metrics else None


def _val_scores(sweep: RunFolder, trial: Trial) -> dict[str, float]:
    return (sweep.trial(trial.name).metrics() or {}).get("val", {})


def _has_concept_stage(trial: Trial) -> bool:
    """Return whether the trial's method trains a concept network first, as a stage of its own."""
    return CONCEPT_STAGE in method_type(trial.config.method.name).parents(trial.config)
