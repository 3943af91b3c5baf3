"""`cbm train`."""

import os
import platform
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from cbm_core.config import RunConfig
from cbm_core.config_parsing import build_config
from cbm_core.errors import UserError
from cbm_core.events import Emit, Event, Notice, Point
from cbm_core.files import PathLike, local_path, write_text
from cbm_core.metrics import Metrics
from cbm_distributed.resources import Resources, resolve_resources, run_on_workers
from cbm_distributed.run_folder import Journal, RunFolder, RunRecord, Status
from cbm_distributed.tracking import tracked, tracking_uri
from cbm_distributed.worker import preflight, train_run
from cbm_jobs.recipe_files import load_config
from cbm_jobs.terminal import terminal
from cbm_shards.dataset import Dataset

PACKAGES = ("cbm-tram", "torch", "torchvision", "timm", "numpy", "ray", "mlflow", "simplejpeg", "pillow")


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
    store = run.path / "stages" if stages is None else local_path(stages)
    settings = {**config.identity(), "data.fingerprint": dataset.manifest.fingerprint}
    _check_destination(run, settings)  # before the slower checks, and again with the lock held
    if weights := preflight(config, dataset):
        settings["backbone.checksum"] = weights

    with terminal(quiet) as emit, _exclusive(run.path):
        _check_destination(run, settings)
        if (metrics := run.metrics()) is not None:
            emit(Notice(f"{out} is already finished."))
            _set_status(run, "FINISHED")
            with tracked(run.path, tracking_uri(), emit):
                return metrics
        _begin(run, config, settings, dataset, resources)
        images = dataset.split("train").images
        emit(Notice(f"Training {config.method.name} with {config.backbone.name} on {images:,} images: {resources}."))
        if config.patience and "val" not in dataset.manifest.splits:
            emit(Notice("patience has no effect: the data has no val split.", warning=True))
        with tracked(run.path, tracking_uri(), emit), _recording_status(run):
            job = partial(train_run, config, dataset.folder, run.path, store)
            return run_on_workers(job, resources, _with_journal(run, emit))


def _check_destination(run: RunFolder, settings: Mapping[str, Any]) -> None:
    record = run.record()
    if record is None:
        if run.path.is_file() or any(not path.name.startswith(".") for path in run.path.glob("*")):
            raise UserError(f"{run.path} is neither a run nor an empty folder. Choose another --out.")
        return
    # Read through today's config, so that a key added since the run began counts at its default.
    before = {**record.settings, **_as_config_today(record.settings)}
    changed = [key for key, value in settings.items() if key in before and before[key] != value]
    if changed:
        lines = [f"  {key}: {before[key]!r} there, {settings[key]!r} now" for key in changed]
        remedy = "Choose another --out, or repeat the first command to resume."
        raise UserError("\n".join([f"{run.path} holds a run with other settings:", *lines, remedy]))


def _as_config_today(settings: Mapping[str, Any]) -> dict[str, Any]:
    checksums = ("data.fingerprint", "backbone.checksum")
    return build_config({key: value for key, value in settings.items() if key not in checksums}).identity()


@contextmanager
def _exclusive(run: Path) -> Iterator[None]:
    run.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is training {run}.") from None
    with lock:
        yield


def _begin(run: RunFolder, config: RunConfig, settings: dict[str, Any], dataset: Dataset, resources: Resources) -> None:
    environment = {"resources": str(resources), "version.python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            environment[f"version.{package}"] = metadata.version(package)
    record = run.record() or RunRecord(
        id=uuid.uuid4().hex,
        name=run.path.name,
        experiment=os.environ.get("MLFLOW_EXPERIMENT_NAME") or dataset.folder.name,
        started=time.time(),
        settings=settings,
        data="",
        environment={},
    )
    run.write_record(record.model_copy(update={"data": str(dataset.folder), "environment": environment}))
    _set_status(run, "RUNNING")
    write_text(run.path / "config.yaml", yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False))


@contextmanager
def _recording_status(run: RunFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _set_status(run, "FAILED", str(error) or type(error).__name__)
        raise
    except BaseException:
        _set_status(run, "KILLED")
        raise
    _set_status(run, "FINISHED")


def _set_status(run: RunFolder, status: Status, error: str | None = None) -> None:
    record = run.record()
    if record is not None and record.status != status:
        ended = None if status == "RUNNING" else time.time()
        run.write_record(record.model_copy(update={"status": status, "ended": ended, "error": error}))


def _with_journal(run: RunFolder, emit: Emit) -> Emit:
    journal = Journal(run)

    def record_or_show(event: Event) -> None:
        if isinstance(event, Point):
            journal.add(event)
        else:
            emit(event)

    return record_or_show
