"""`cbm train`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import yaml

from cbm_core.config_parsing import build_config
from cbm_core.errors import UserError
from cbm_core.events import Emit, Event, Notice, Point
from cbm_core.files import PathLike, local_path, write_text
from cbm_core.metrics import Metrics
from cbm_distributed.resources import resolve_resources, run_on_workers
from cbm_distributed.run_folder import Journal, RunFolder, RunRecord
from cbm_distributed.tracking import tracked, tracking_uri
from cbm_distributed.worker import preflight, train_run
from cbm_jobs import run_records
from cbm_jobs.recipe_files import load_config
from cbm_jobs.terminal import terminal
from cbm_shards.dataset import Dataset
from cbm_shards.feed import chosen_samples

CHECKSUMS = ("data.fingerprint", "backbone.checksum")


def train(
    recipe: PathLike,
    data: PathLike,
    out: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    stages: PathLike | None = None,
    quiet: bool = False,
) -> dict[str, Metrics]:
    """Train a recipe, or resume it, and return the metrics of the val and test splits."""
    config = load_config(recipe, overrides)
    dataset, run = Dataset(data), RunFolder(local_path(out))
    resources = resolve_resources(workers, cpus_per_worker, gpus_per_worker)
    settings = {**config.identity(), "data.fingerprint": dataset.manifest.fingerprint}
    _record_to_resume(run, settings)  # before the slower checks, and again with the lock held
    with terminal(quiet) as emit:
        if weights := preflight(config, dataset, emit):
            settings["backbone.checksum"] = weights

    with terminal(quiet) as emit, run_records.exclusive(run.path):
        record = _record_to_resume(run, settings)
        if (metrics := run.metrics()) is not None and (run.path / "model.safetensors").is_file():
            emit(Notice(f"{out} is already finished."))
            run_records.set_status(run, "FINISHED")
            with tracked(run.path, tracking_uri(), emit):
                return metrics
        if record is None:
            (run.path / "history.jsonl").unlink(missing_ok=True)
            record = run_records.new_record(run, dataset.folder.name, settings)
        attempt = {
            "data": str(dataset.folder),
            "stages": record.stages if stages is None else str(local_path(stages)),
            "environment": {**run_records.package_versions(), "resources": str(resources)},
        }
        run.write_record(record.model_copy(update=attempt))
        run_records.set_status(run, "RUNNING")
        write_text(run.path / "config.yaml", yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False))

        images = len(chosen_samples(dataset.samples("train"), "train", config))
        emit(Notice(f"Training {config.method.name} with {config.backbone.name} on {images:,} images: {resources}."))
        if config.patience and "val" not in dataset.manifest.splits:
            emit(Notice("patience has no effect: the data has no val split.", warning=True))
        try:
            with tracked(run.path, tracking_uri(), emit), run_records.recording_status(run):
                job = partial(train_run, config, dataset.folder, run.path, run.store())
                return run_on_workers(job, resources, _with_journal(run, emit))
        except KeyboardInterrupt:
            emit(Notice("Interrupted. The same command resumes from the last checkpoint."))
            raise


def _record_to_resume(run: RunFolder, settings: Mapping[str, Any]) -> RunRecord | None:
    record = run_records.earlier_record(run)
    if record is None:
        return None
    if record.data is None:
        raise UserError(f"{run.path} holds the results of another job. Choose another --out.")
    # Read through today's config, so that a key added since the run began counts at its default.
    config = build_config({key: value for key, value in record.settings.items() if key not in CHECKSUMS})
    try:
        run_records.refuse_changes(run, {**record.settings, **config.identity()}, settings)
    except UserError:
        if record.status == "FAILED" and not any(run.store().glob("**/*.safetensors")):
            return None  # it failed before it had anything to lose, as for want of memory
        raise
    return record


def _with_journal(run: RunFolder, emit: Emit) -> Emit:
    journal = Journal(run)

    def record_or_show(event: Event) -> None:
        if isinstance(event, Point):
            journal.add(event)
        else:
            emit(event)

    return record_or_show
