"""Writes a sweep's tables and plots to its folder, from which they reach its MLflow run."""

import statistics
import time
from collections.abc import Collection, Sequence
from typing import cast

from cbm_core.events import Point, ignore_event
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.common.figure_files import save_figure
from cbm_jobs.comparisons.compare import save_comparison
from cbm_jobs.comparisons.groups import RunGroup, find_baseline
from cbm_jobs.comparisons.plots import plot_heat_map
from cbm_jobs.comparisons.results import Comparison
from cbm_jobs.comparisons.setting_names import short_key_names
from cbm_jobs.comparisons.table import build_comparison
from cbm_jobs.runs.attempts import is_finished, recording_history, run_settings
from cbm_jobs.sweeps.results import TrialSummary
from cbm_jobs.sweeps.selection import Selection
from cbm_jobs.sweeps.trials import Trial
from cbm_shards.format.dataset import Dataset

SYMBOLS_IN_PAPERS = {"method.temperature": "τ", "method.distill_weight": "λ", "method.concept_weight": "λ"}


def summarise_trial(sweep: RunFolder, trial: Trial) -> TrialSummary:
    """Return the settings, the status and the scores of a `trial`, as the `sweep`'s folder has them now."""
    run = sweep.trial(trial.name)
    record = run.record()
    summary: TrialSummary = {
        "name": trial.name,
        "recipe": trial.recipe,
        "point": trial.point,
        "seed": trial.config.seed,
        "run": str(run.path),
        "status": record.status.lower() if record else "new",
        "reason": record.error if record else None,
    }
    return cast(TrialSummary, {**summary, **(run.metrics() or {})})


def group_finished_trials(
    sweep: RunFolder, trials: Sequence[Trial], dataset: Dataset, chosen_labels: Collection[str] = ()
) -> list[RunGroup]:
    """Return the finished trials, in one group for each point.

    Args:
        sweep: The sweep's folder.
        trials: The trials to look for.
        dataset: The data that they trained on.
        chosen_labels: The labels of the points to mark as chosen.
    """
    groups: dict[str, RunGroup] = {}
    for trial in trials:
        if is_finished(run := sweep.trial(trial.name)):
            settings = run_settings(trial.config, dataset)
            seed = settings.pop("seed")
            if trial.label not in groups:
                groups[trial.label] = RunGroup(trial.label, trial.recipe, settings, chosen=trial.label in chosen_labels)
            groups[trial.label].runs[seed] = run
    return list(groups.values())


def save_comparisons(
    sweep: RunFolder, trials: Sequence[Trial], dataset: Dataset, chosen: Sequence[Trial] = ()
) -> dict[str, Comparison]:
    """Compare the finished trials on val and on test, and write the tables and figures.

    A retrained point has trained on val. So the val table leaves it out, and stars the point that it repeats.

    Args:
        sweep: The sweep's folder.
        trials: All the trials.
        dataset: The data that they trained on.
        chosen: The trials whose points get a star.

    Returns:
        The comparisons, by split. It is empty if no trial has finished.
    """
    not_retrained = [trial for trial in trials if trial.retrained_from is None]
    groups_by_split = {
        "val": group_finished_trials(
            sweep, not_retrained, dataset, {trial.retrained_from or trial.label for trial in chosen}
        ),
        "test": group_finished_trials(sweep, trials, dataset, {trial.label for trial in chosen}),
    }
    comparisons = {}
    for split, groups in groups_by_split.items():
        if groups and split in dataset.manifest.splits:
            comparisons[split] = build_comparison(groups, split, find_baseline(groups, None))
            save_comparison(sweep, comparisons[split], groups)
    return comparisons


def save_heat_map(sweep: RunFolder, selection: Selection, best: Trial) -> None:
    """Plot one recipe's val metric over its grid. The last axis runs across, and the other axes run down.

    Args:
        sweep: The sweep's folder, to whose analyses/ the figure goes.
        selection: The recipe's trials and its metric.
        best: A trial of the chosen point, whose cell gets a frame.
    """
    metric = selection.metrics[0]
    *row_axes, column_axis = best.point

    def cell_of(trial: Trial) -> tuple[str, str]:
        return ", ".join(trial.point[axis] for axis in row_axes), trial.point[column_axis]

    seeds_by_cell: dict[tuple[str, str], list[TrialSummary]] = {}
    for trial in selection.trials:
        seeds_by_cell.setdefault(cell_of(trial), []).append(summarise_trial(sweep, trial))
    cells: dict[tuple[str, str], float | str] = {}
    for cell, seeds in seeds_by_cell.items():
        unfinished = [seed["status"] for seed in seeds if "val" not in seed]
        cells[cell] = unfinished[0] if unfinished else statistics.fmean(seed["val"][metric] for seed in seeds)
    names = {**short_key_names(list(best.point)), **SYMBOLS_IN_PAPERS}
    axis_labels = ", ".join(names[axis] for axis in row_axes), names[column_axis]
    figure = plot_heat_map(cells, cell_of(best), axis_labels, metric, f"{best.recipe}: val {metric}")
    save_figure(figure, sweep.analyses / f"heat-map-{best.recipe.replace('/', '-')}.png")


def log_best_metrics(sweep: RunFolder, groups: Sequence[RunGroup]) -> None:
    """Add the mean metrics of the chosen one of `groups` to the `sweep`'s history, for its MLflow run.

    The step is the number of finished trials, because a later command may finish a better point.
    """
    best = next(group for group in groups if group.chosen)
    means = {
        f"{split}/{name}": statistics.fmean(by_seed.values())
        for split in ("val", "test")
        for name, by_seed in best.metrics(split).items()
    }
    with recording_history(sweep, ignore_event) as record:
        record(Point(sum(len(group.runs) for group in groups), time.time(), means))
