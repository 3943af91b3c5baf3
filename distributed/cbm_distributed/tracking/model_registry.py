"""Finds the folder of a model that is named by its address in MLflow, such as `models:/birds/1`.

A subprocess runs this file to ask MLflow. So MLflow's telemetry is off, and the caller never imports MLflow.
"""

import os
import re
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

from cbm_core.errors import CbmError, UserError
from cbm_core.storage.files import Location, file_checksum, json_digest, to_location
from cbm_distributed.tracking.moved_store import repair_artifact_paths
from cbm_distributed.tracking.session import FAIL_FAST, NO_OUTSIDE_CONTACT, sqlite_path, tracking_uri, without_password
from cbm_shards.format.cache_space import cache_home

WEIGHTS, CARD = "model.safetensors", "model.json"
RUN_FOLDER_NOTE = "run_folder.txt"  # in a download: where the run's folder was when MLflow last heard of it


def folder_of_model(address: str) -> Location:
    """Return a folder that holds the model at the MLflow address `address`.

    That is the run's folder if it is in reach and still has these weights, because it also knows the run's data.
    Otherwise it is a download in this machine's cache.

    Raises:
        UserError: If MLflow cannot be reached, or has no model of cbm-tram at this address.
    """
    if not re.fullmatch(r"models:/([^/@]+[/@][^/]+|m-\w+)|runs:/\w+/.+", address):
        raise UserError(f"{address} is not complete. Write models:/NAME/VERSION, models:/NAME@ALIAS or runs:/ID/model.")
    downloads = cache_home() / "models"
    downloads.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=downloads) as scratch:
        model = Path(scratch, "model")
        _download_in_subprocess(address, model)
        if not ((model / WEIGHTS).is_file() and (model / CARD).is_file()):
            raise UserError(f"{address} is not a model of cbm-tram: it has no {CARD} or no {WEIGHTS}.")
        checksums = {path.name: file_checksum(path) for path in sorted(model.iterdir()) if path.is_file()}
        if run := _run_with_weights((model / RUN_FOLDER_NOTE).read_text("utf-8"), checksums[WEIGHTS]):
            return run
        kept = downloads / json_digest(checksums) / re.sub(r"[^\w.-]+", "-", address.partition(":/")[2])
        if not kept.is_dir():
            warnings.warn(f"The run's folder is out of reach, so {address} is downloaded to {kept}.", stacklevel=1)
            kept.parent.mkdir(exist_ok=True)
            with suppress(OSError):  # another process has just stored the same files
                model.rename(kept)
        return kept


def _run_with_weights(folder: str, checksum: str) -> Location | None:
    """Return the run's `folder` if it can be read from here and its weights have this `checksum`."""
    if not folder:
        return None
    with suppress(OSError, CbmError):
        if file_checksum(to_location(folder) / WEIGHTS) == checksum:
            return to_location(folder)
    return None


def _download_in_subprocess(address: str, folder: Path) -> None:
    uri = tracking_uri()
    if (database := sqlite_path(uri)) and not database.is_file():
        raise UserError(f"{address} needs MLflow's store, and there is no {database}. Set MLFLOW_TRACKING_URI.")
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__, address, str(folder)],
        env={**FAIL_FAST, **os.environ, **NO_OUTSIDE_CONTACT, "MLFLOW_TRACKING_URI": uri},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise UserError(without_password(f"Cannot get {address} from MLflow at {uri}: {reason}"))


def _download(address: str, folder: Path) -> None:
    """Download the model's files to `folder`, with a note of its run's folder."""
    import mlflow

    if database := sqlite_path(tracking_uri()):
        repair_artifact_paths(database)
    Path(mlflow.artifacts.download_artifacts(address, dst_path=str(folder.with_name("download")))).rename(folder)
    run_folder = ""
    with suppress(mlflow.MlflowException):  # the registry can outlive the run
        if run_id := mlflow.models.Model.load(folder).run_id:
            run_folder = mlflow.get_run(run_id).data.tags.get("run_folder", "")
    (folder / RUN_FOLDER_NOTE).write_text(run_folder, "utf-8")


if __name__ == "__main__":
    try:
        _download(sys.argv[1], Path(sys.argv[2]))
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
