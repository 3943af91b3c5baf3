"""Writes a sweep's tables and plots to its folder, from which they reach its MLflow run."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from cbm_core.errors import CbmError
from cbm_core.events import Point, ignore
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.common.figure_files import save_figure
from cbm_jobs.comparisons import plots
from cbm_jobs.comparisons.compare import save_comparison
from cbm_jobs.comparisons.groups import Group, find_baseline
from cbm_jobs.comparisons.labels import short_names
from cbm_jobs.comparisons.table import comparison
from cbm_jobs.runs.attempts import is_finished, recording_history, run_settings
from cbm_jobs.sweeps.selection import Selection
from cbm_jobs.sweeps.trials import RETRAINED, Trial
from cbm_shards.format.dataset import Dataset

MOST_FAILURES_SHOWN = 20
GREEK = {"method.temperature": "τ", "method.distill_weight": "λ", "method.concept_weight": "λ"}


class TrialsFailed(CbmError):
    """Raised once all other trials have ended."""

    def __init__(self, failures: Mapping[str, str], result: dict[str, Any]) -> None:
        lines = [f"  {name}: {reason}" for name, reason in failures.items()]
        if len(lines) > MOST_FAILURES_SHOWN:
            lines[MOST_FAILURES_SHOWN:] = [f"  and {len(lines) - MOST_FAILURES_SHOWN:,} more"]
        heading = (
            f"{len(failures):,} failed, and the rest have ended. The same command retries any that did not diverge:"
        )
        super().__init__("\n".join([heading, *lines]))
        self.result = result


def groups_of(sweep: RunFolder, trials: Sequence[Trial], dataset: Dataset, chosen: Sequence[Trial] = ()) -> list[Group]:
    groups: dict[str, Group] = {}
    for trial in trials:
        if is_finished(run := sweep.trial(trial.name)):
            settings = run_settings(trial.config, dataset)
            group = groups.setdefault(trial.label, Group(trial.label, trial.recipe, settings, chosen=trial in chosen))
            group.runs[settings.pop("seed")] = run
    return list(groups.values())


def save_comparisons(sweep: RunFolder, groups: Sequence[Group], dataset: Dataset) -> dict[str, Any]:
    """By split."""
    results: dict[str, Any] = {}
    for split in ("val", "test"):
        if groups and split in dataset.manifest.splits:
            shown = _first_models(groups) if split == "val" else groups
            results[split] = comparison(shown, split, find_baseline(shown, None))
            save_comparison(sweep, results[split], shown)
    return results


def _first_models(groups: Sequence[Group]) -> list[Group]:
    """A retrained point has no val scores of its own, and its star goes to the one whose scores they are."""
    retrained = {group.label.removesuffix(RETRAINED): group for group in groups if group.label.endswith(RETRAINED)}
    firsts = [group for group in groups if not group.label.endswith(RETRAINED)]
    return [replace(group, chosen=retrained.get(group.label, group).chosen) for group in firsts]


def trial_row(sweep: RunFolder, trial: Trial) -> dict[str, Any]:
    run = sweep.trial(trial.name)
    record = run.record()
    state = {"status": record.status.lower(), "reason": record.error} if record else {"status": "new", "reason": None}
    about = {"name": trial.name, "recipe": trial.recipe, "point": trial.point, "seed": trial.config.seed}
    return {**about, "run": str(run.path), **state, **(run.metrics() or {})}


def save_heat_map(sweep: RunFolder, selection: Selection, best: Sequence[Trial]) -> None:
    """The last axis runs across, and the others down."""
    first, metric = selection.trials[0], selection.metrics[0]
    *down, across = first.point
    rows: dict[tuple[str, str], list[dict[str, Any]]] = {}

    def cell_of(trial: Trial) -> tuple[str, str]:
        return ", ".join(trial.point[axis] for axis in down), trial.point[across]

    for trial in selection.trials:
        rows.setdefault(cell_of(trial), []).append(trial_row(sweep, trial))
    cells = {
        cell: next((seed["status"] for seed in seeds if "val" not in seed), None)
        or statistics.fmean(seed["val"][metric] for seed in seeds)
        for cell, seeds in rows.items()
    }
    names = {**short_names(list(first.point)), **GREEK}
    labels = ", ".join(names[axis] for axis in down), names[across]
    figure = plots.heat_map(cells, cell_of(best[0]), labels, metric, f"{first.recipe}: val {metric}")
    save_figure(figure, sweep.analyses / f"heat-map-{first.recipe.replace('/', '-')}.png")


def log_best(sweep: RunFolder, best: Group, finished: int) -> None:
    """The step is the number of finished trials, since a later command may finish a better one."""
    means = {
        f"{split}/{name}": statistics.fmean(by_seed.values())
        for split in ("val", "test")
        for name, by_seed in best.metrics(split).items()
    }
    with recording_history(sweep, ignore) as record:
        record(Point(finished, time.time(), means))
