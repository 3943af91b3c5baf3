"""Starts or resumes a training run's folder, alone or as a trial of a sweep."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, Field

from cbm_core.config import PLUGIN_PREFIX, RunConfig
from cbm_core.config_parsing import build_stored_config
from cbm_core.errors import Damaged, UserError
from cbm_core.events import Emit, Event, Notice, Point
from cbm_core.migrations import CONFIG_VERSION, MODEL_VERSION
from cbm_core.plugins.registry import built_in_methods
from cbm_core.schema import Schema
from cbm_core.storage.files import Location, read_record
from cbm_core.storage.tensor_files import is_intact_tensor_file, load_tensors
from cbm_distributed.launch.resources import Resources
from cbm_distributed.run_folder import HistoryWriter, RunFolder, RunRecord
from cbm_jobs.runs import run_records
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.row_checksums import row_checksums

CHECKSUMS = ("data.fingerprint", "backbone.checksum")


class _StoredCard(BaseModel):
    """The keys that every model.json has. The config is not validated, because that may need a plug-in."""

    epoch: int
    preprocessing: dict[str, Any]
    config: dict[str, Any]
    columns: Schema = Field(alias="schema")


def run_settings(config: RunConfig, dataset: Dataset, weights: str | None = None) -> dict[str, Any]:
    """Return what identifies a run, and so must not change when it is resumed.

    Args:
        config: The run's config.
        dataset: Its data.
        weights: The checksum of its pretrained weights, if it has any.

    Returns:
        The config's keys that affect the result, and the checksums of the data, the weights and any plug-ins.
    """
    settings = {**config.identity(), "data.fingerprint": dataset.manifest.fingerprint}
    if weights:
        settings["backbone.checksum"] = weights
    return {**settings, **config.plugin_checksums()}


def recorded_settings(record: RunRecord) -> dict[str, Any]:
    """Return the settings in a run's `record`, with defaults for the config keys that were added since it began."""
    keys = {key: value for key, value in record.settings.items() if not key.startswith((*CHECKSUMS, PLUGIN_PREFIX))}
    if keys["method.name"] in built_in_methods():
        return {**record.settings, **build_stored_config(keys).identity()}
    # A plug-in's keys stay as they are, so that its runs can be compared without it.
    general = {key: value for key, value in keys.items() if not key.startswith("method.")}
    return {**build_stored_config(general, {"method.name": "baseline"}).identity(), **record.settings}


def record_to_resume(run: RunFolder, settings: Mapping[str, Any]) -> RunRecord | None:
    """Return the record of the run that a command with these `settings` continues, or None if it starts afresh.

    It starts afresh in an empty folder, and in place of a run that failed before it had saved any weights.

    Raises:
        UserError: If the folder of `run` holds something else, such as a run with other settings.
    """
    record = run_records.earlier_record(run)
    if record is None:
        return None
    if record.data is None:
        raise UserError(f"{run.path} holds the results of another job. Choose another --out.")
    try:
        run_records.refuse_changes(run, recorded_settings(record), settings)
    except UserError:
        if record.status == "FAILED" and not _has_trained_weights(run):
            return None  # nothing is lost, as when the first step ran out of memory
        raise
    return record


def _has_trained_weights(run: RunFolder) -> bool:
    return any(path.parent.name != "pretrained" for path in run.store().glob("**/*.safetensors"))


def is_finished(run: RunFolder) -> bool:
    """Return whether `run` has written its model and its metrics."""
    return run.metrics() is not None and (run.path / "model.safetensors").is_file()


def damage_to_results(run: RunFolder) -> str | None:
    """Return a sentence that says which file of a finished `run` is damaged, or None if none is."""
    try:
        if run.metrics() is not None:
            load_tensors(run.path / "model.safetensors")
            read_record(run.path / "model.json", _StoredCard, MODEL_VERSION)
    except FileNotFoundError:
        return f"{run.path / 'model.json'} is missing."
    except Damaged as damage:
        return f"{str(damage).rstrip('.')}."
    return None


def reopen_if_damaged(run: RunFolder, emit: Emit) -> None:
    """Mark a finished `run` as unfinished if its model or metrics are damaged, so that training writes them again.

    `emit` gets a warning about it.

    Raises:
        Damaged: If that would mean training again although the weights are intact.
    """
    if not (damage := damage_to_results(run)) or not (record := run.record()):
        return
    has_stage = any(run.store().glob(f"{record.settings['method.name']}-*/weights.safetensors"))
    if not has_stage and is_intact_tensor_file(weights := run.path / "model.safetensors"):
        raise Damaged(f"{damage} The weights are intact, so restore that file. To train again, delete {weights}.")
    remedy = "It is written again from the run's stages. Stages that are gone are trained again."
    emit(Notice(f"{damage} {remedy}", warning=True))
    (run.path / "metrics.json").unlink()


def begin_attempt(
    run: RunFolder,
    recipe: str,
    config: RunConfig,
    dataset: Dataset,
    weights: str | None,
    stages: Location | None,
    resources: Resources,
    sweep: RunRecord | None = None,
) -> None:
    """Write the record and the config of a run that starts or resumes now.

    Args:
        run: The run's folder, whose lock the caller holds.
        recipe: The recipe's name.
        config: The run's config.
        dataset: Its data.
        weights: The checksum of its pretrained weights, if it has any.
        stages: The store of stages, if it is outside the run's folder.
        resources: The workers of this attempt.
        sweep: For a trial, its sweep's record, which gives the MLflow experiment and the config's defaults.
    """
    settings = run_settings(config, dataset, weights)
    if (record := record_to_resume(run, settings)) is None:
        (run.path / "history.jsonl").unlink(missing_ok=True)
        record = run_records.new_record(run, dataset.folder.name, settings, defaults=sweep.defaults if sweep else {})
    attempt = {
        "recipe": record.recipe or recipe,
        "experiment": sweep.experiment if sweep else record.experiment,
        "data": str(dataset.folder),
        "scored_on": record.scored_on or row_checksums(dataset),
        "stages": record.stages if stages is None else str(stages),
        "environment": {**run_records.package_versions(), "resources": str(resources)},
    }
    stored_config = {"format_version": CONFIG_VERSION, **config.model_dump(mode="json")}
    run_records.mark_started(run, record.model_copy(update=attempt), stored_config)


@contextmanager
def recording_history(run: RunFolder, emit: Emit) -> Iterator[Emit]:
    """Yield a function that stores the points of curves in `run`'s history, and passes other events to `emit`."""
    history = HistoryWriter(run)

    def record_or_show(event: Event) -> None:
        if isinstance(event, Point):
            history.add(event)
        else:
            emit(event)

    try:
        yield record_or_show
    finally:
        history.flush()
