"""The function behind `cbm reproduce`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic import ValidationError

from cbm_core.errors import UserError, suggest
from cbm_core.events import Emit, Notice
from cbm_core.schema import Record
from cbm_core.storage.files import to_location
from cbm_distributed.launch.resources import resolve_slots
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.analysis import Analysis
from cbm_jobs.common.parameter_types import DataPath, OutputFolder
from cbm_jobs.common.terminal import terminal
from cbm_jobs.runs import run_records
from cbm_jobs.studies.catalogue import STUDIES
from cbm_jobs.studies.results import ExperimentResult
from cbm_jobs.studies.simulations import SIMULATIONS
from cbm_jobs.studies.study_runner import StudyRunner
from cbm_jobs.sweeps.results import TrainingPlan
from cbm_shards.format.dataset import Dataset


def experiment_descriptions() -> dict[str, str]:
    """Return a line about each study and simulation, by its name."""
    return {name: entry.description for entries in (STUDIES, SIMULATIONS) for name, entry in entries.items()}


def reproduce(
    experiment: str,
    out: OutputFolder,
    overrides: Mapping[str, Any] | None = None,
    *,
    data: DataPath | None = None,
    parallel: int | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    stages: OutputFolder | None = None,
    dry_run: bool = False,
    quiet: bool = False,
) -> ExperimentResult | TrainingPlan:
    """Run one of the papers' experiments, and write its table and its plot.

    Args:
        experiment: The experiment's name, such as cub-table or tram-toy. `cbm reproduce` lists all of them.
        out: The folder for the experiment's runs, table and plot.
        overrides: Keys to change, such as epochs and seeds to scale the experiment down. A simulation has
            keys of its own, which `cbm reproduce --help` lists.
        data: The packed data set, if the experiment takes one. A simulation takes none.
        parallel: How many trials run at a time. By default, as many as fit.
        workers: How many data-parallel workers each trial has.
        cpus_per_worker: The CPU cores of each worker. By default, an equal share of the machine's cores.
        gpus_per_worker: The GPUs of each worker. With 0.25, four trials share a GPU. By default 1 if this machine
            has a GPU, else 0.
        stages: A folder in which to share finished stages with other sweeps and runs.
        dry_run: Train nothing, and only list the trials, the stages that they share, and the resources.
        quiet: Print only warnings.

    Returns:
        The table's rows, and a summary that explains them. A dry run returns the `TrainingPlan` instead.

    Raises:
        UserError: If the experiment is unknown, or the data does not suit it.
        TrialsFailed: If a trial failed. It is raised after all other trials have ended, and its `result` has theirs.
    """
    if experiment not in experiment_descriptions():
        raise UserError(f"Unknown experiment {experiment!r}. {suggest(experiment, experiment_descriptions())}")
    if experiment in STUDIES and data is None:
        raise UserError(
            f"{experiment} trains on {STUDIES[experiment].benchmark.name}. Pack it, and name it with --data."
        )
    if experiment in SIMULATIONS and (data is not None or dry_run):
        raise UserError(f"{experiment} is a simulation, which takes neither --data nor --dry-run.")
    folder = RunFolder(to_location(out))
    result: ExperimentResult | TrainingPlan
    with terminal(quiet) as emit:
        if data is None:
            result = _run_simulation(experiment, folder, overrides or {}, emit)
        else:
            study = StudyRunner(experiment, Dataset(data), overrides or {}, folder.defaults())
            slots = resolve_slots(len(study.trials), parallel, workers, cpus_per_worker, gpus_per_worker)
            result = study.run(folder, slots, stages, dry_run, emit)
        if not dry_run:
            emit(Notice(f"The table and the plot are {out}/analyses/{experiment}.csv and .png."))
    return result


def _run_simulation(name: str, folder: RunFolder, overrides: Mapping[str, Any], emit: Emit) -> ExperimentResult:
    """Run the simulation `name`, and record it as a run in `folder`."""
    simulation = SIMULATIONS[name]
    setting = _parse_setting(simulation.setting, overrides)
    settings = {"experiment": name, **setting.model_dump(mode="json")}
    if (record := run_records.earlier_record(folder)) is not None:
        if "experiment" not in record.settings:
            raise UserError(f"{folder.path} holds the results of another job. Choose another --out.")
        run_records.refuse_changes(folder, record.settings, settings)

    begin = partial(
        run_records.mark_started, folder, record or run_records.new_record(folder, name, settings), settings
    )
    with run_records.opened_run(folder, begin, emit):
        outcome = simulation.run(setting, emit)
        rows = outcome.result["rows"]
        Analysis(name, outcome.result, rows, rows, outcome.plot).save(folder)
    return outcome.result


def _parse_setting(setting_type: type[Record], overrides: Mapping[str, Any]) -> Record:
    """Return a simulation's parameters with the overrides applied, or raise a `UserError` that names the mistake."""
    for key in overrides.keys() - setting_type.model_fields.keys():
        raise UserError(f"Unknown key {key!r}. {suggest(key, setting_type.model_fields)}")
    try:
        return setting_type.model_validate(overrides)
    except ValidationError as error:
        text = "\n".join(" ".join([*map(str, problem["loc"]), problem["msg"]]) for problem in error.errors())
        raise UserError(text.replace("a valid tuple", "a list, such as '[1,2]'")) from None
