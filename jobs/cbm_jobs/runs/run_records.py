"""Opens a run's folder for one job at a time, and keeps its run.json up to date."""

import os
import platform
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib import metadata
from typing import Any

import yaml

from cbm_core.config import PLUGIN_PREFIX
from cbm_core.errors import CbmError, UserError
from cbm_core.events import Emit, Notice
from cbm_core.storage.files import Location, write_text
from cbm_core.storage.locks import locked
from cbm_distributed.run_folder import RunFolder, RunRecord, Status
from cbm_distributed.tracking.session import tracked, tracking_uri

PACKAGES = ("cbm-tram", "torch", "torchvision", "timm", "numpy", "ray", "mlflow", "simplejpeg", "pillow")


def earlier_record(run: RunFolder) -> RunRecord | None:
    """Return the record in `run`'s folder, or None if the folder is empty or absent. Raises if it holds other files."""
    record = run.record()
    if record is None and (run.path.is_file() or any(not path.name.startswith(".") for path in run.path.glob("*"))):
        raise UserError(f"{run.path} is neither a run nor an empty folder. Choose another --out.")
    return record


def refuse_changes(run: RunFolder, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Raise if a command would resume a run with other settings. The message lists the differences.

    Args:
        run: The run's folder.
        before: The settings that it began with.
        now: The command's settings. A key that only one of the two has is ignored.
    """
    if changed := [key for key, value in now.items() if key in before and before[key] != value]:
        lines = [f"  {key}: {before[key]!r} there, {now[key]!r} now" for key in changed]
        remedy = "Choose another --out, or repeat the first command to resume."
        if all(key.startswith(PLUGIN_PREFIX) for key in changed):
            remedy = "A plug-in's code has changed. Choose another --out, or restore the code to resume."
        if changed == ["epochs"] and run.metrics() is not None:
            remedy = f"To train it further, add init_from={run.path}, with the extra epochs and another --out."
        raise UserError("\n".join([f"{run.path} holds a run with other settings:", *lines, remedy]))


def lock_run(run: Location) -> AbstractContextManager[None]:
    """Return a lock on the folder `run`. Entering it raises if another process holds it."""
    return locked(run / ".lock", refusal=f"Another process is writing {run}.")


def new_record(run: RunFolder, experiment: str, settings: dict[str, Any], **more: Any) -> RunRecord:
    """Return the record of a run that starts now.

    Args:
        run: The run's folder, which gives it its name.
        experiment: Its MLflow experiment, unless MLFLOW_EXPERIMENT_NAME is set.
        settings: What a resume must match.
        **more: Other fields of the record.
    """
    return RunRecord(
        id=uuid.uuid4().hex,
        name=run.path.name,
        experiment=os.environ.get("MLFLOW_EXPERIMENT_NAME") or experiment,
        started=time.time(),
        settings=settings,
        environment=package_versions(),
        **more,
    )


def package_versions() -> dict[str, str]:
    """Return the installed versions of Python and of the main packages, by keys such as `version.torch`."""
    versions = {"version.python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[f"version.{package}"] = metadata.version(package)
    return versions


@contextmanager
def opened_run(
    run: RunFolder, begin: Callable[[], None], emit: Emit, *, resuming: str = "", is_kept: bool = True
) -> Iterator[None]:
    """Lock a run's folder for the block, copy it to MLflow meanwhile, and record how the block ends.

    Args:
        run: The run's folder.
        begin: Is called first, with the lock held. It checks the folder, and writes the record if there is work to do.
        emit: Gets notices.
        resuming: A sentence that tells a user who interrupts the job how to go on.
        is_kept: False if the folder is temporary, so that `cbm deliver` cannot upload it later.
    """
    with lock_run(run.path):
        begin()
        try:
            with tracked(run.path, tracking_uri(), emit, is_kept), _recording_status(run):
                yield
        except KeyboardInterrupt:
            if resuming:
                emit(Notice(f"Interrupted. {resuming}"))
            raise


def mark_started(run: RunFolder, record: RunRecord, config: Mapping[str, Any]) -> None:
    """Write the `record` and the `config` to the folder of `run`, and mark it as running."""
    run.write_record(record)
    set_status(run, "RUNNING")
    write_text(run.path / "config.yaml", yaml.safe_dump(dict(config), sort_keys=False))


@contextmanager
def _recording_status(run: RunFolder) -> Iterator[None]:
    """Set the run's status to FINISHED, FAILED or KILLED, by how the block ends."""
    try:
        yield
    except Exception as error:
        with suppress(OSError, CbmError):  # a full disk, or a lost lock, may be the very cause
            set_status(run, "FAILED", str(error) or type(error).__name__)
        raise
    except BaseException:
        set_status(run, "KILLED")
        raise
    set_status(run, "FINISHED")


def set_status(run: RunFolder, status: Status, error: str | None = None) -> None:
    """Store `status` in the record of `run`, with the time and any `error`, unless it has that status already."""
    record = run.record()
    if record is not None and record.status != status:
        ended = None if status == "RUNNING" else time.time()
        run.write_record(record.model_copy(update={"status": status, "ended": ended, "error": error}))
