"""Where runs are tracked, and the process that copies a run's folder there.

MLflow lives in its own process, so training never waits for it, and a run whose driver is killed
outright is still closed with the right status.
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
from typing import IO

from cbm_core.events import Emit, Notice
from cbm_core.storage.files import Location
from cbm_distributed.tracking.sharing import share_setting

SQLITE = "sqlite:///"
LINK_VARIABLE = "CBM_MLFLOW_LINK"  # the server's address for people, where it differs from that for jobs
RAY_JOB_MARK = "RAY_JOB_CONFIG_JSON_ENV_VAR"
CHOSEN_TAG = "chosen"  # on the trials that their sweep chose
REMOVE_PRIVATE = "--remove-private"  # an argument of mlflow_sync.py
START_PAGE = "/cbm"
SAVED_VIEW = "cbm"  # the table of runs, with the columns that matter
NO_OUTSIDE_CONTACT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
}
# With MLflow's defaults, one call to a server that is down blocks for four minutes.
FAIL_FAST = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}


def tracking_uri(folder: Path | None = None) -> str:
    uri = os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}{(folder or Path()) / 'mlflow.db'}"
    database = sqlite_path(uri)
    return f"{SQLITE}{database}" if database else uri


def sqlite_path(uri: str) -> Path | None:
    return Path(uri.removeprefix(SQLITE)).resolve() if uri.startswith(SQLITE) else None


def without_password(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def server_fault(uri: str) -> str | None:
    """A database that does not exist yet is not created."""
    if (database := sqlite_path(uri)) and not database.exists():
        nearest = next(folder for folder in database.parents if folder.exists())
        return None if nearest.is_dir() and os.access(nearest, os.W_OK) else f"{nearest} is no folder to write in."
    program = [sys.executable, "-P", "-m", "cbm_distributed.tracking.mlflow_probe"]
    done = subprocess.run(program, env=_environment(uri), capture_output=True, text=True, timeout=120)
    return done.stdout.strip() or (done.stderr[-400:] if done.returncode else None)


def _environment(uri: str) -> dict[str, str]:
    return {**FAIL_FAST, **os.environ, **NO_OUTSIDE_CONTACT, "MLFLOW_TRACKING_URI": uri}


@contextmanager
def tracked(
    run: Location, uri: str, emit: Emit, is_kept: bool = True, removes_private: bool = False
) -> Iterator[list[str]]:
    """Mirror the run's folder in MLflow until the block ends, and wait for the last delivery.

    The list that it yields then holds the reason, if that delivery failed. `is_kept` is false for a temporary folder.
    With `removes_private`, MLflow's copies of files that may not be shared are removed.
    """
    if share_setting() == "nothing":
        yield []
        return
    if RAY_JOB_MARK in os.environ and not os.environ.get("MLFLOW_TRACKING_URI"):
        emit(Notice("The cluster sets no MLFLOW_TRACKING_URI. `cbm deliver` can take this run to MLflow later.", True))
    faults: list[str] = []
    arguments = [str(run), REMOVE_PRIVATE] if removes_private else [str(run)]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "cbm_distributed.tracking.mlflow_sync", *arguments],
            stdin=subprocess.PIPE,  # its end of file is the signal to finish, however we end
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


def _listen(reports: IO[bytes], uri: str, faults: list[str], emit: Emit) -> None:
    server = os.environ.get(LINK_VARIABLE) or without_password(uri)
    with reports:
        for report in (json.loads(line) for line in reports if line.startswith((b'{"page"', b'{"error"'))):
            if report.get("page") and uri.startswith("http"):
                emit(Notice(f"In MLflow: {server.rstrip('/')}/{report['page']}"))
            if report.get("error"):
                faults.append(report["error"])
