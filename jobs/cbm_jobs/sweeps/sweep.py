"""The function behind `cbm sweep`."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice
from cbm_core.storage.files import to_location, write_text
from cbm_distributed.launch.resources import resolve_slots
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.halving import Halving
from cbm_distributed.worker.val_size import why_val_is_too_small
from cbm_jobs.common.parameter_types import DataPath, OutputFolder
from cbm_jobs.common.terminal import terminal
from cbm_jobs.comparisons.display import mlflow_description
from cbm_jobs.comparisons.results import Comparison
from cbm_jobs.runs.recipe_files import defaults_for
from cbm_jobs.sweeps.checks import TrialChecks
from cbm_jobs.sweeps.folder import open_sweep, record_choices, refuse_other_sweep, sweep_settings
from cbm_jobs.sweeps.grid import Grid, GridLike, grid_document, load_grid
from cbm_jobs.sweeps.outputs import (
    group_finished_trials,
    log_best_metrics,
    save_comparisons,
    save_heat_map,
    summarise_trial,
)
from cbm_jobs.sweeps.plan import plan_sentence, plan_training
from cbm_jobs.sweeps.results import SweepPlan, SweepResult, SweepVerdict, TrialsFailed
from cbm_jobs.sweeps.runner import TrialRunner
from cbm_jobs.sweeps.selection import Selection, are_finished, choose_winner
from cbm_jobs.sweeps.trials import ExpandedGrid, PointTrials, Trial, expand_grid
from cbm_jobs.sweeps.verdict import BASELINE, Finalists, drop_unsuitable_recipes
from cbm_shards.format.dataset import Dataset

NO_VAL = "the data has no val split, and choosing on test would inflate the score. Pack it with --val-fraction"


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
) -> SweepResult:
    """Train every point of a grid, and choose the best point of each recipe on the val split.

    The same call again resumes the unfinished trials. Afterwards, `out` can be used as a run: it stands for the winner,
    which is the first seed of the point with the best mean on val, over all recipes. A shuffled control never wins.

    Args:
        grid: A YAML file, or a built-in grid: did-it-help, cub, oai, concept-weight or distillation. In Python, also a
            dict with the keys of such a file.
        data: A packed data set.
        out: The sweep's folder.
        overrides: Keys of the grid or the config to change, such as seeds, recipe, epochs or grid.batch_size.
        parallel: How many trials run at a time. By default, as many as fit: one on each GPU, or else on each core.
        workers: How many data-parallel workers each trial has.
        cpus_per_worker: The CPU cores of each worker. By default, an equal share of the machine's cores.
        gpus_per_worker: The GPUs of each worker. With 0.25, four trials share a GPU. By default 1 if this machine
            has a GPU, else 0.
        stages: A folder in which to share finished stages with other sweeps and runs. To add seeds or values to
            a sweep, give a new `out`, and here the stages/ folder of the old one.
        dry_run: Train nothing, and only list the trials, the stages that they share, and the resources.
        quiet: Print only warnings.

    Returns:
        The trials with their scores, the best point of each recipe, the winner, and the tables of results. A dry run
        returns only the keys of `SweepPlan`.

    Raises:
        UserError: If the grid has a mistake, or `out` holds another job or another grid.
        TrialsFailed: If a trial failed. It is raised after all other trials have ended, and its `result` has theirs.
    """
    loaded_grid = load_grid(grid, overrides or {})
    folder = RunFolder(to_location(out))
    dataset = Dataset(data)
    unsuitable: list[str] = []
    if loaded_grid.verdict:
        loaded_grid, unsuitable = drop_unsuitable_recipes(loaded_grid, dataset.schema)
    expanded = expand_grid(loaded_grid, defaults_for(dataset.schema) | folder.defaults())
    trials = expanded.trials
    slots = resolve_slots(len(trials), parallel, workers, cpus_per_worker, gpus_per_worker)
    has_val = "val" in dataset.manifest.splits
    if not has_val:
        _refuse_choices_without_val(loaded_grid, expanded)
    settings = sweep_settings(_grid_settings(loaded_grid, expanded), trials, dataset)
    refuse_other_sweep(folder, settings)

    with terminal(quiet) as emit:
        if unsuitable:
            emit(Notice(f"These need class labels or privileged columns, and are left out: {', '.join(unsuitable)}."))
        checks = TrialChecks(trials, dataset, to_location(stages) if stages else folder.store(), emit)
        selections = _select_by_recipe(trials, loaded_grid.metric, checks, emit)
        to_choose = {recipe: selection for recipe, selection in selections.items() if has_val and selection.has_rivals}
        halvings: dict[str, Halving] = {}
        if loaded_grid.asha:
            for selection in selections.values():
                halvings |= selection.halvings(loaded_grid.asha, folder)
        plan: SweepPlan = {
            **plan_training(folder, trials, slots, stages),
            "selection": {recipe: selection.metrics for recipe, selection in to_choose.items()},
            "retrains": sorted(expanded.retrains),
            "asha": _rung_epochs(trials, halvings),
        }
        result = cast(SweepResult, plan)  # its other keys are added at the end
        if dry_run:
            return result

        plotted_metric = f"{'val' if has_val else 'test'}/{selections[trials[0].recipe].metrics[0]}"
        with open_sweep(folder, settings, grid_document(loaded_grid), trials, plotted_metric, checks, stages, emit):
            emit(Notice(plan_sentence(result)))
            runner = TrialRunner(folder, checks, slots, emit)
            runner.run(trials, halvings)
            best = {recipe: point for recipe in to_choose if (point := to_choose[recipe].best_point(folder))}
            for recipe, point in best.items():
                save_heat_map(folder, selections[recipe], point[0])

            retrained = {
                recipe: [trial.as_retrained() for trial in point]
                for recipe, point in best.items()
                if recipe in expanded.retrains
            }
            if repeats := [trial for point in retrained.values() for trial in point]:
                emit(Notice("Training the best again, on train and val."))
                runner.slots = resolve_slots(len(repeats), parallel, workers, cpus_per_worker, gpus_per_worker)
                runner.run(repeats)
            best |= {recipe: point for recipe, point in retrained.items() if are_finished(folder, point)}

            finalists = None
            if loaded_grid.verdict:
                finalists = Finalists.choose(folder, _final_points(selections, best), selections[BASELINE].metrics[0])
                if finalists.control:
                    label = finalists.with_pi[0].label
                    emit(Notice(f"Training {label} again, with its privileged information shuffled."))
                    runner.run(finalists.control)
                    repeats += finalists.control
            _conclude(result, folder, [*trials, *repeats], selections, best, finalists, dataset)
            if runner.failures:
                raise TrialsFailed(runner.failures, result)
    return result


def _refuse_choices_without_val(grid: Grid, expanded: ExpandedGrid) -> None:
    """Raise if the grid asks for something that needs a val split."""
    if expanded.retrains or grid.asha:
        raise UserError(f"{'asha' if grid.asha else 'Retraining the best'} has to choose, but {NO_VAL}.")
    if grid.verdict:
        raise UserError(f"A verdict has to choose between methods, but {NO_VAL}.")


def _grid_settings(grid: Grid, expanded: ExpandedGrid) -> dict[str, Any]:
    """Return what identifies the grid in the sweep's run.json. A resume must repeat all of it."""
    trials = expanded.trials
    values_by_axis = {
        f"grid.{axis}": list(dict.fromkeys(trial.point[axis] for trial in trials if axis in trial.point))
        for axis in grid.grid
    }
    settings: dict[str, Any] = {
        "job": "sweep",
        "recipe": list(dict.fromkeys(trial.recipe for trial in trials)),
        "axes": list(grid.grid),
        **values_by_axis,
        "metric": grid.metric,
        "asha": grid.asha and grid.asha.model_dump(),
        "retrains": sorted(expanded.retrains),
    }
    if grid.verdict:
        settings["verdict"] = True
    return settings


def _select_by_recipe(
    trials: Sequence[Trial], metric: str | None, checks: TrialChecks, emit: Emit
) -> dict[str, Selection]:
    """Return how each recipe's points will be ranked, and warn if val is missing or too small for that."""
    selections = {
        recipe: Selection.for_recipe([trial for trial in trials if trial.recipe == recipe], metric, checks)
        for recipe in dict.fromkeys(trial.recipe for trial in trials)
    }
    contested = [selection for selection in selections.values() if selection.has_rivals]
    if contested and "val" not in checks.dataset.manifest.splits:
        emit(Notice(f"No trial will be chosen: {NO_VAL}.", warning=True))
    reasons = {
        why_val_is_too_small(checks.dataset, selection.trials[0].config, selection.metrics[0])
        for selection in contested
    }
    for reason in reasons - {None}:
        emit(Notice(f"The choice between trials will be largely luck: {reason}.", warning=True))
    return selections


def _rung_epochs(trials: Sequence[Trial], halvings: Mapping[str, Halving]) -> dict[str, list[int]]:
    """Return, by recipe, the epochs after which ASHA judges its longest trial. Raise if a recipe has none."""
    judged = sorted((trial for trial in trials if trial.name in halvings), key=lambda trial: trial.config.epochs)
    rungs = {trial.recipe: halvings[trial.name].rungs_until(trial.config.epochs - 1) for trial in judged}
    if never_judged := [recipe for recipe, epochs in rungs.items() if not epochs]:
        raise UserError(f"ASHA could stop no trial of {never_judged[0]}: its epochs must exceed asha.grace_epochs.")
    return rungs


def _final_points(selections: Mapping[str, Selection], best: Mapping[str, PointTrials]) -> dict[str, PointTrials]:
    """Return, by recipe, the point that represents it: the `best` one, or its only one."""
    return {
        recipe: best.get(recipe) or list(selection.trials)
        for recipe, selection in selections.items()
        if recipe in best or not selection.has_rivals
    }


def _find_winner(
    folder: RunFolder,
    selections: Mapping[str, Selection],
    best: Mapping[str, PointTrials],
    finalists: Finalists | None,
    has_val: bool,
) -> Trial | None:
    """Return the trial that the sweep's folder stands for. Without val, only a grid of one point has one."""
    if finalists:
        return choose_winner(
            folder, [finalists.baseline, finalists.without_pi, finalists.with_pi], [selections[BASELINE]]
        )
    if not has_val and len(selections) > 1:
        return None
    points = _final_points(selections, best)
    for recipe, point in best.items():
        if point[0].is_control:
            points[recipe] = selections[recipe].best_point(folder, with_controls=False)
    return choose_winner(folder, list(points.values()), list(selections.values()))


def _conclude(
    result: SweepResult,
    folder: RunFolder,
    trials: Sequence[Trial],
    selections: Mapping[str, Selection],
    best: Mapping[str, PointTrials],
    finalists: Finalists | None,
    dataset: Dataset,
) -> None:
    """Write the sweep's choices, tables and summary to its folder, and add them to `result`.

    Args:
        result: So far it holds the plan.
        folder: The sweep's folder.
        trials: All trials, also the retrained ones and the controls.
        selections: The trials and the metrics of each recipe.
        best: The chosen point of each recipe that had several.
        finalists: The points that the verdict compares, if the grid asks for one.
        dataset: The data that the trials trained on.
    """
    splits = dataset.manifest.splits
    chosen = [trial for point in best.values() for trial in point]
    if finalists:
        chosen += [*finalists.without_pi, *finalists.with_pi]
    winner = _find_winner(folder, selections, best, finalists, has_val="val" in splits)
    record_choices(folder, chosen, winner)
    groups = group_finished_trials(folder, trials, dataset, {trial.label for trial in chosen})

    result["trials"] = [summarise_trial(folder, trial) for trial in trials]
    result["best"] = {
        recipe: {"point": point[0].point, "runs": [str(folder.trial(trial.name).path) for trial in point]}
        for recipe, point in best.items()
    }
    result["winner"] = str(folder.trial(winner.name).path) if winner else None
    result["comparisons"] = save_comparisons(folder, trials, dataset, chosen)
    if finalists:
        result["verdict"] = finalists.verdict("test" if "test" in splits else "val", groups)
    if result["comparisons"]:
        chosen_labels = [group.label for group in groups if group.chosen]
        write_text(folder.summary, _summary_text(result["comparisons"], chosen_labels, result.get("verdict")))
    if len(selections) == len(best) == 1:
        log_best_metrics(folder, groups)


def _summary_text(
    comparisons: Mapping[str, Comparison], chosen_labels: Sequence[str], verdict: SweepVerdict | None
) -> str:
    """Return the sweep's description for MLflow: its verdict or its chosen points, above a table."""
    if verdict:
        return mlflow_description(comparisons[verdict["split"]], verdict["sentence"])
    in_bold = ", ".join(f"**{label}**" for label in chosen_labels)
    return mlflow_description(next(iter(comparisons.values())), f"Chosen on val: {in_bold}." if in_bold else "")
