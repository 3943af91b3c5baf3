"""Where runs are tracked, and the process that copies a run's folder there.

MLflow lives in its own process, so training never waits for it, and a run whose driver is killed
outright is still closed with the right status.

If MLflow is down, training goes on. At its end a command waits 4 seconds for MLflow, or 10 for a request in progress.
A point of a curve appears once a checkpoint holds it, so up to `checkpoint_seconds` late.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from cbm_core.events import Emit, Notice
from cbm_core.storage.files import Location
from cbm_distributed.tracking.sharing import share_setting

SQLITE = "sqlite:///"
LINK_VARIABLE = "CBM_MLFLOW_LINK"  # the server's address for people, where it differs from that for jobs
RAY_JOB_MARK = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # Ray sets this variable in a submitted job
CHOSEN_TAG = "chosen"  # on the trials that their sweep chose
REMOVE_PRIVATE = "--remove-private"  # an argument of mlflow_sync.py
UI_ADDRESS = "http://127.0.0.1:5000"  # where `cbm ui` listens by default
START_PAGE = "/cbm"  # see mlflow_app.py
SAVED_VIEW = "cbm"  # the table of runs, with the columns that matter
NO_OUTSIDE_CONTACT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
}
# With MLflow's defaults, one call to a server that is down blocks for four minutes.
FAIL_FAST = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}


class MlflowIds(NamedTuple):
    """MLflow's ids for a run and for its experiment."""

    experiment: str
    run: str


def tracking_uri(folder: Path | None = None) -> str:
    """Return MLFLOW_TRACKING_URI, or else the URI of `mlflow.db` in `folder` (by default the current one)."""
    uri = os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}{(folder or Path()) / 'mlflow.db'}"
    database = sqlite_path(uri)
    return f"{SQLITE}{database}" if database else uri


def sqlite_path(uri: str) -> Path | None:
    """Return the absolute path of the database that `uri` names, or None if it is not an SQLite URI."""
    return Path(uri.removeprefix(SQLITE)).resolve() if uri.startswith(SQLITE) else None


def without_password(text: str) -> str:
    """Return `text` with the user name and password removed from every URL in it."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def why_mlflow_is_unusable(uri: str) -> str | None:
    """Return why the MLflow at `uri` cannot be used, or None if it can. This creates no database."""
    if (database := sqlite_path(uri)) and not database.exists():
        nearest = next(folder for folder in database.parents if folder.exists())
        return None if nearest.is_dir() and os.access(nearest, os.W_OK) else f"{nearest} is not a writable folder."
    program = [sys.executable, "-P", "-m", "cbm_distributed.tracking.mlflow_probe"]
    done = subprocess.run(program, env=_environment(uri), capture_output=True, text=True, timeout=120)
    return done.stdout.strip() or (done.stderr[-400:] if done.returncode else None)


def _environment(uri: str) -> dict[str, str]:
    """Return the environment variables for a child process that talks to the MLflow at `uri`."""
    return {**FAIL_FAST, **os.environ, **NO_OUTSIDE_CONTACT, "MLFLOW_TRACKING_URI": uri}


@contextmanager
def tracked(
    run: Location, uri: str, emit: Emit, is_kept: bool = True, removes_private: bool = False
) -> Iterator[list[str]]:
    """Copy a run's folder to MLflow while the block runs, and wait for the last delivery when it ends.

    This does nothing if CBM_MLFLOW_SHARE is "nothing".

    Args:
        run: The folder of a run or a sweep.
        uri: MLflow's tracking URI.
        emit: Receives one notice with the MLflow run's id and link, and a warning if the last delivery fails.
        is_kept: Whether the folder outlives the job, so that `cbm deliver` could upload it later.
        removes_private: Whether to remove MLflow's copies of files that may not be shared.

    Yields:
        A list. After the block, it holds the reason if the last delivery failed, and is otherwise empty.
    """
    if share_setting() == "nothing":
        yield []
        return
    if RAY_JOB_MARK in os.environ and not os.environ.get("MLFLOW_TRACKING_URI"):
        text = "The cluster sets no MLFLOW_TRACKING_URI. `cbm deliver` can upload this run to MLflow later."
        emit(Notice(text, warning=True))
    faults: list[str] = []
    arguments = [str(run), REMOVE_PRIVATE] if removes_private else [str(run)]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "cbm_distributed.tracking.mlflow_sync", *arguments],
            stdin=subprocess.PIPE,  # closing it tells the process to finish, and it also closes if we are killed
            stdout=subprocess.PIPE,
            stderr=log,
            env=_environment(uri),
            start_new_session=True,  # so that Ctrl-C leaves it to record the interruption
        )
        assert process.stdin and process.stdout  # noqa: PT018
        listener = threading.Thread(target=_listen, args=(process.stdout, uri, faults, emit), daemon=True)
        listener.start()
        try:
            yield faults
        finally:
            process.stdin.close()
            listener.join()
            if process.wait():
                log.seek(0)
                faults.append(log.read()[-500:].decode(errors="replace"))
            if faults:
                later = f"The record is safe, and `cbm deliver {run}`" if is_kept else "The same command"
                text = f"MLflow at {uri} does not have all of this run: {faults[0]}\n{later} delivers it."
                emit(Notice(without_password(text), warning=True))


def _listen(output: IO[bytes], uri: str, faults: list[str], emit: Emit) -> None:
    """Read the sync process's `output` until it ends. Announce the MLflow run, and add any error to `faults`.

    A server's link is announced at once, so that the user can watch the run. A local run is announced at the end.
    """
    announce_at_end = []
    with output:
        for line in output:
            if not line.startswith((b'{"ids"', b'{"error"')):  # a library has printed it
                continue
            report = json.loads(line)
            if report.get("ids"):
                announcement = Notice(_describe_run(MlflowIds(*report["ids"]), uri))
                if sqlite_path(uri):
                    announce_at_end.append(announcement)
                else:
                    emit(announcement)
            if report.get("error"):
                faults.append(report["error"])
    for announcement in announce_at_end:
        emit(announcement)


def _describe_run(ids: MlflowIds, uri: str) -> str:
    """Return a line with the run's id in the MLflow at `uri`, and the link to its page."""
    page = f"#/experiments/{ids.experiment}/runs/{ids.run}"
    if uri.startswith("http"):
        server = os.environ.get(LINK_VARIABLE) or without_password(uri)
        return f"MLflow run {ids.run}: {server.rstrip('/')}/{page}"
    if uri.startswith("databricks"):  # only MLflow's own settings know the workspace's address
        return f"MLflow run {ids.run}, in experiment {ids.experiment}."
    return f"MLflow run {ids.run}. Start `cbm ui`, then open {UI_ADDRESS}{START_PAGE}{page}"
