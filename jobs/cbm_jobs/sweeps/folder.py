"""Opens a sweep's folder for one command at a time, and keeps its index of trials (sweep.json) up to date."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from cbm_core.errors import UserError
from cbm_core.events import Emit
from cbm_core.storage.files import PathLike, to_location
from cbm_distributed.run_folder import RunFolder, SweepIndex, TrialEntry
from cbm_jobs.runs import run_records
from cbm_jobs.runs.attempts import is_finished, record_to_resume, reopen_if_damaged, run_settings
from cbm_jobs.sweeps.checks import TrialChecks
from cbm_jobs.sweeps.trials import Trial
from cbm_shards.format.dataset import Dataset


def sweep_settings(job_settings: Mapping[str, Any], trials: Sequence[Trial], dataset: Dataset) -> dict[str, Any]:
    """Return the settings that a later command must repeat in order to resume the sweep.

    Args:
        job_settings: What identifies the job, such as its name and its axes.
        trials: They add their seeds, and the settings that all of them share.
        dataset: It adds its fingerprint.
    """
    first, *others = [run_settings(trial.config, dataset) for trial in trials]
    shared = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    shared.pop("seed", None)
    return {**shared, "seeds": list(dict.fromkeys(trial.config.seed for trial in trials)), **job_settings}


def refuse_other_sweep(folder: RunFolder, settings: Mapping[str, Any]) -> None:
    """Raise a `UserError` if `folder` holds another kind of job, or a sweep with other `settings`."""
    if (record := run_records.earlier_record(folder)) is None:
        return
    if record.settings.get("job") != settings["job"]:
        raise UserError(f"{folder.path} holds the results of another job. Choose another --out.")
    try:
        run_records.refuse_changes(folder, record.settings, settings)
    except UserError as error:
        raise UserError(f"{error} With another --out, --stages {folder.store()} reuses what was trained.") from None


@contextmanager
def open_sweep(
    folder: RunFolder,
    settings: dict[str, Any],
    document: Mapping[str, Any],
    trials: Sequence[Trial],
    plotted_metric: str,
    checks: TrialChecks,
    stages: PathLike | None,
    emit: Emit,
) -> Iterator[None]:
    """Lock a sweep's folder, start or resume its record, and copy it to MLflow as the parent of its trials.

    Args:
        folder: The sweep's folder.
        settings: The result of `sweep_settings`.
        document: What to write to the sweep's config.yaml.
        trials: The trials to list in the index.
        plotted_metric: The metric for MLflow's chart, such as "val/accuracy".
        checks: The checks of these trials.
        stages: The folder of stages, if it is shared with other sweeps.
        emit: Gets notices for the user.

    Raises:
        UserError: If the folder, or that of a trial, holds a run with other settings.
    """

    def begin() -> None:
        refuse_other_sweep(folder, settings)
        for trial in trials:
            weights = checks.check(trial.config).weights
            record_to_resume(folder.trial(trial.name), run_settings(trial.config, checks.dataset, weights))
        record = folder.record() or run_records.new_record(folder, checks.dataset.folder.name, settings)
        if stages:
            record = record.model_copy(update={"stages": str(to_location(stages))})
        run_records.mark_started(folder, record, document)
        if folder.sweep() is None:
            folder.write_sweep(SweepIndex(keys=_varied_keys(trials), metric=plotted_metric, trials=()))
        add_to_index(folder, trials)
        for run in folder.trials():
            reopen_if_damaged(run, emit)
        _close_trial_records(folder)  # in case the last command was killed before it could

    with run_records.opened_run(folder, begin, emit, resuming="The same command runs what is unfinished."):
        try:
            yield
        finally:
            _close_trial_records(folder)


def add_to_index(folder: RunFolder, trials: Sequence[Trial]) -> None:
    """Add those of `trials` that are new to the index in the sweep's `folder`."""
    index = folder.sweep()
    assert index is not None
    entries = {entry.name: entry for entry in index.trials}
    for trial in trials:
        entries.setdefault(trial.name, TrialEntry(name=trial.name, recipe=trial.recipe, label=trial.label))
    folder.write_sweep(index.model_copy(update={"trials": tuple(entries.values())}))


def record_choices(folder: RunFolder, chosen: Sequence[Trial], winner: Trial | None) -> None:
    """Write the sweep's choices to its index, in place of any earlier ones.

    Args:
        folder: The sweep's folder.
        chosen: The trials of the points that were chosen on val.
        winner: The trial that the folder stands for when it is used as a run.
    """
    index = folder.sweep()
    assert index is not None
    names = {trial.name for trial in chosen}
    entries = tuple(entry.model_copy(update={"chosen": entry.name in names}) for entry in index.trials)
    folder.write_sweep(index.model_copy(update={"trials": entries, "winner": winner.name if winner else None}))


def _varied_keys(trials: Sequence[Trial]) -> tuple[str, ...]:
    """Return the config keys that vary among the trials of one recipe, in the order of the grid's axes."""
    first_of_recipe: dict[str, dict[str, Any]] = {}
    varies = {axis: False for trial in trials for axis in trial.point}
    for trial in trials:
        identity = trial.config.identity()
        first = first_of_recipe.setdefault(trial.recipe, identity)
        varies |= {key: True for key, value in identity.items() if key != "seed" and first.get(key) != value}
    return tuple(key for key in varies if varies[key])


def _close_trial_records(folder: RunFolder) -> None:
    """Set each trial that has its results to FINISHED, and any other that still says RUNNING to KILLED."""
    for run in folder.trials():
        if is_finished(run):
            run_records.set_status(run, "FINISHED")
        elif (record := run.record()) and record.status == "RUNNING":
            run_records.set_status(run, "KILLED")
