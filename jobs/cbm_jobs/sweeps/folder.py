"""Opens a sweep's folder for one command at a time, as the MLflow parent of its trials."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from cbm_core.errors import UserError
from cbm_core.events import Emit
from cbm_core.storage.files import PathLike, locate
from cbm_distributed.run_folder import RunFolder, SweepIndex, TrialEntry
from cbm_jobs.runs import run_records
from cbm_jobs.runs.attempts import is_finished, record_to_resume, reopen_if_damaged, run_settings
from cbm_jobs.sweeps.checks import Checks
from cbm_jobs.sweeps.trials import Trial
from cbm_shards.format.dataset import Dataset


def sweep_settings(own: Mapping[str, Any], trials: Sequence[Trial], dataset: Dataset) -> dict[str, Any]:
    """What a resume must match: the job's own settings, and those that all its trials have in common."""
    each = [run_settings(trial.config, dataset) for trial in trials]
    common = {key: value for key, value in each[0].items() if all(other.get(key) == value for other in each)}
    common.pop("seed", None)
    return {**common, "seeds": list(dict.fromkeys(trial.config.seed for trial in trials)), **own}


def refuse_other_sweep(folder: RunFolder, settings: Mapping[str, Any]) -> None:
    if (record := run_records.earlier_record(folder)) is None:
        return
    if record.settings.get("job") != settings["job"]:
        raise UserError(f"{folder.path} holds the results of another job. Choose another --out.")
    try:
        run_records.refuse_changes(folder, record.settings, settings)
    except UserError as error:
        raise UserError(f"{error} With another --out, --stages {folder.store()} reuses what was trained.") from None


@contextmanager
def opened_sweep(
    folder: RunFolder,
    settings: dict[str, Any],
    document: Mapping[str, Any],
    trials: Sequence[Trial],
    metric: str,
    checks: Checks,
    stages: PathLike | None,
    emit: Emit,
) -> Iterator[None]:
    def begin() -> None:
        refuse_other_sweep(folder, settings)
        for trial in trials:
            weights = checks.of(trial.config).weights
            record_to_resume(folder.trial(trial.name), run_settings(trial.config, checks.dataset, weights))
        name = checks.dataset.folder.name
        record = folder.record() or run_records.new_record(folder, name, settings)
        run_records.start(folder, record.model_copy(update={"stages": str(locate(stages))} if stages else {}), document)
        if folder.sweep() is None:
            folder.write_sweep(SweepIndex(keys=_varied_keys(trials), metric=metric, trials=()))
        list_trials(folder, trials)
        for run in folder.trials():
            reopen_if_damaged(run, emit)
        _settle(folder)  # after a kill that left no time for it

    with run_records.opened_run(folder, begin, emit, resuming="The same command runs what is unfinished."):
        try:
            yield
        finally:
            _settle(folder)


def list_trials(folder: RunFolder, trials: Sequence[Trial], chosen: Sequence[Trial] | None = None) -> None:
    """Add any that are new to the sweep's index and, if `chosen` is given, mark just those."""
    index = folder.sweep()
    assert index is not None
    entries = {entry.name: entry for entry in index.trials}
    for trial in trials:
        entries.setdefault(trial.name, TrialEntry(name=trial.name, recipe=trial.recipe, label=trial.label))
    if chosen is not None:
        names = {trial.name for trial in chosen}
        entries = {name: entry.model_copy(update={"chosen": name in names}) for name, entry in entries.items()}
    folder.write_sweep(index.model_copy(update={"trials": tuple(entries.values())}))


def _varied_keys(trials: Sequence[Trial]) -> tuple[str, ...]:
    """Among the trials of one recipe, in the order of the grid's axes."""
    first: dict[str, dict[str, Any]] = {}
    keys = {axis: False for trial in trials for axis in trial.point}
    for trial in trials:
        identity = trial.config.identity()
        base = first.setdefault(trial.recipe, identity)
        keys |= {key: True for key, value in identity.items() if key != "seed" and base.get(key) != value}
    return tuple(key for key, varies in keys.items() if varies)


def _settle(folder: RunFolder) -> None:
    """No trial is running now, whatever its record says."""
    for run in folder.trials():
        if is_finished(run):
            run_records.set_status(run, "FINISHED")
        elif (record := run.record()) and record.status == "RUNNING":
            run_records.set_status(run, "KILLED")
