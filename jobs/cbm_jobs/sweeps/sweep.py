"""`cbm sweep`."""

from collections.abc import Mapping, Sequence
from typing import Any

from cbm_core.errors import UserError
from cbm_core.events import Notice
from cbm_core.storage.files import locate, write_text
from cbm_distributed.launch.resources import resolve_slots
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.enough_val import too_little_val
from cbm_distributed.worker.halving import Halving
from cbm_jobs.common.parameter_types import DataPath, OutputFolder
from cbm_jobs.common.terminal import terminal
from cbm_jobs.comparisons.table import description
from cbm_jobs.runs.attempts import is_finished
from cbm_jobs.sweeps import results
from cbm_jobs.sweeps.checks import Checks
from cbm_jobs.sweeps.folder import list_trials, opened_sweep, refuse_other_sweep, sweep_settings
from cbm_jobs.sweeps.grid import Grid, GridLike, grid_document, load_grid
from cbm_jobs.sweeps.plan import describe_plan, plan_sentence
from cbm_jobs.sweeps.runner import TrialRunner
from cbm_jobs.sweeps.selection import Selection
from cbm_jobs.sweeps.trials import Expansion, Trial, expand
from cbm_jobs.sweeps.verdict import BASELINE, Finalists, fitted_to
from cbm_shards.format.dataset import Dataset

NO_VAL = "the data has no val split, and a choice made on test would flatter itself. Pack it with --val-fraction"


def sweep(
    grid: GridLike,
    data: DataPath,
    out: OutputFolder,
    overrides: Mapping[str, Any] | None = None,
    *,
    parallel: int | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    stages: OutputFolder | None = None,
    dry_run: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Train every point of a grid, and choose the best point of each recipe on the val split.

    The same call again resumes the unfinished trials. Afterwards, `out` can be used as a run: it stands for the winner.

    Args:
        grid: A YAML file, or a built-in grid: did-it-help, cub, oai, concept-weight or distillation. In Python, also a
            dict with the keys of such a file.
        data: A packed data set.
        out: The sweep's folder.
        overrides: Keys of the grid or the config to change, such as seeds, recipe, epochs or grid.batch_size.
        parallel: How many trials run at a time. By default, as many as fit.
        workers: How many data-parallel workers each trial has.
        cpus_per_worker: The cores for each worker. By default, an equal share of the machine's cores.
        gpus_per_worker: The GPUs for each worker. With 0.25, four trials share a GPU. By default 1 if this machine
            has a GPU, else 0.
        stages: A folder in which to share finished stages with other sweeps and runs.
        dry_run: Train nothing, and only list the trials, the stages that they share, and the resources.
        quiet: Print only warnings.

    Returns:
        The trials with their scores, the best point of each recipe, the winner, and the tables of results. A dry run
        returns only the keys of `SweepPlan`.

    Raises:
        UserError: If the grid has a mistake, or `out` holds another job or another grid.
        TrialsFailed: If a trial failed. It is raised after all other trials have ended, and its `result` has theirs.
    """
    loaded, folder = load_grid(grid, overrides or {}), RunFolder(locate(out))
    dataset = Dataset(data)
    loaded, unfit = fitted_to(loaded, dataset.schema) if loaded.verdict else (loaded, [])
    expansion = expand(loaded, folder.defaults())
    trials, has_val = expansion.trials, "val" in dataset.manifest.splits
    slots = resolve_slots(len(trials), parallel, workers, cpus_per_worker, gpus_per_worker)
    if not has_val and (expansion.retrains or loaded.asha):
        raise UserError(f"{'asha' if loaded.asha else 'Retraining the best'} has to choose, but {NO_VAL}.")
    if not has_val and loaded.verdict:
        raise UserError(f"A verdict has to choose between methods, but {NO_VAL}.")
    settings = sweep_settings(_own_settings(loaded, expansion), trials, dataset)
    refuse_other_sweep(folder, settings)

    with terminal(quiet) as emit:
        if unfit:
            emit(Notice(f"These need class labels or privileged columns, and are left out: {', '.join(unfit)}."))
        checks = Checks(trials, dataset, locate(stages) if stages else folder.store(), emit)
        recipes = dict.fromkeys(trial.recipe for trial in trials)
        selections = {
            name: Selection.of([t for t in trials if t.recipe == name], loaded.metric, checks) for name in recipes
        }
        if not has_val and any(selection.has_rivals for selection in selections.values()):
            emit(Notice(f"No trial will be chosen: {NO_VAL}.", warning=True))
        rivalries = [selection for selection in selections.values() if selection.has_rivals]
        for reason in {too_little_val(dataset, own.trials[0].config, own.metrics[0]) for own in rivalries} - {None}:
            emit(Notice(f"The choice between trials will be largely luck: {reason}.", warning=True))
        plan = describe_plan(folder, trials, slots, stages)
        plan["selection"] = {name: c.metrics for name, c in selections.items() if has_val and c.has_rivals}
        plan["retrains"] = sorted(expansion.retrains)
        halvings: dict[str, Halving] = {}
        for selection in selections.values():
            halvings |= selection.halvings(loaded.asha, folder) if loaded.asha else {}
        plan["asha"] = _rung_epochs(trials, halvings)
        if dry_run:
            return plan

        metric = f"{'val' if has_val else 'test'}/{next(iter(selections.values())).metrics[0]}"
        with opened_sweep(folder, settings, grid_document(loaded), trials, metric, checks, stages, emit):
            emit(Notice(plan_sentence(plan)))
            runner = TrialRunner(folder, checks, slots, emit)
            runner.run(trials, halvings)
            best = {name: point for name in plan["selection"] if (point := selections[name].best(folder))}
            for name, point in best.items():
                results.save_heat_map(folder, selections[name], point)

            retrained = {name: [t.retrained() for t in best[name]] for name in best if name in expansion.retrains}
            if again := [trial for point in retrained.values() for trial in point]:
                emit(Notice("Training the best again, on train and val."))
                runner.slots = resolve_slots(len(again), parallel, workers, cpus_per_worker, gpus_per_worker)
                runner.run(again)
            best |= {name: point for name, point in retrained.items() if _are_finished(folder, point)}
            chosen, verdict = [trial for point in best.values() for trial in point], None
            if loaded.verdict:
                points = {
                    name: best.get(name) or list(own.trials)
                    for name, own in selections.items()
                    if name in best or not own.has_rivals
                }
                finalists = Finalists.of(folder, points, selections[BASELINE].metrics[0])
                if finalists.control:
                    emit(
                        Notice(
                            f"Training {finalists.with_it[0].label} again, with its privileged information shuffled."
                        )
                    )
                    runner.run(finalists.control)
                again, chosen = [*again, *finalists.control], [*chosen, *finalists.without, *finalists.with_it]
                groups = results.groups_of(folder, [*trials, *again], dataset)
                verdict = finalists.verdict("test" if "test" in dataset.manifest.splits else "val", groups)
            result = {**plan, **_save_results(folder, [*trials, *again], best, chosen, verdict, dataset)}
            if runner.failures:
                raise results.TrialsFailed(runner.failures, result)
    return result


def _own_settings(grid: Grid, expansion: Expansion) -> dict[str, Any]:
    trials = expansion.trials
    axes = {f"grid.{axis}": list(dict.fromkeys(t.point[axis] for t in trials if axis in t.point)) for axis in grid.grid}
    return {
        "job": "sweep",
        "recipe": list(dict.fromkeys(trial.recipe for trial in trials)),
        "axes": list(grid.grid),
        **axes,
        "metric": grid.metric,
        "asha": grid.asha and grid.asha.model_dump(),
        "retrains": sorted(expansion.retrains),
        **({"verdict": True} if grid.verdict else {}),
    }


def _rung_epochs(trials: Sequence[Trial], halvings: Mapping[str, Halving]) -> dict[str, list[int]]:
    judged = sorted((trial for trial in trials if trial.name in halvings), key=lambda trial: trial.config.epochs)
    rungs = {trial.recipe: halvings[trial.name].rungs_until(trial.config.epochs - 1) for trial in judged}
    if idle := [recipe for recipe, epochs in rungs.items() if not epochs]:
        raise UserError(f"ASHA could stop no trial of {idle[0]}: its epochs must exceed asha.grace_epochs.")
    return rungs


def _are_finished(folder: RunFolder, trials: Sequence[Trial]) -> bool:
    return all(is_finished(folder.trial(trial.name)) for trial in trials)


def _save_results(
    folder: RunFolder,
    trials: Sequence[Trial],
    best: Mapping[str, list[Trial]],
    chosen: Sequence[Trial],
    verdict: Mapping[str, Any] | None,
    dataset: Dataset,
) -> dict[str, Any]:
    list_trials(folder, trials, chosen)
    groups = results.groups_of(folder, trials, dataset, chosen)
    comparisons = results.save_comparisons(folder, groups, dataset)
    if comparisons:
        winners = [f"**{group.label}**" for group in groups if group.chosen]
        opening = verdict["sentence"] if verdict else f"Chosen on val: {', '.join(winners)}." if winners else ""
        shown = comparisons[verdict["split"]] if verdict else next(iter(comparisons.values()))
        write_text(folder.summary, description(shown, opening))
    if len({trial.recipe for trial in trials}) == len(best) == 1:
        finished = sum(len(group.runs) for group in groups)
        results.log_best(folder, next(group for group in groups if group.chosen), finished)
    return {
        "trials": [results.trial_row(folder, trial) for trial in trials],
        "best": {
            name: {"point": point[0].point, "runs": [str(folder.trial(trial.name).path) for trial in point]}
            for name, point in best.items()
        },
        "comparisons": comparisons,
        **({"verdict": verdict} if verdict else {}),
    }
