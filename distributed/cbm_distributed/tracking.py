"""Where runs are tracked, and the courier process that takes a run's folder there.

MLflow lives in its own process, so training never waits for it, and a run whose driver is killed
outright is still closed with the right status.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cbm_core.events import Emit, Notice

SQLITE = "sqlite:///"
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


@contextmanager
def tracked(run: Path, uri: str, emit: Emit, is_kept: bool = True) -> Iterator[None]:
    """Mirror the run's folder in MLflow until the block ends, and wait for the last delivery."""
    environment = {**FAIL_FAST, **os.environ, **NO_OUTSIDE_CONTACT, "MLFLOW_TRACKING_URI": uri}
    with tempfile.TemporaryFile() as log:
        courier = subprocess.Popen(
            [sys.executable, "-P", "-m", "cbm_distributed.courier", str(run)],
            stdin=subprocess.PIPE,  # its end of file is the signal to finish, however we end
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            start_new_session=True,  # so that Ctrl-C leaves it to record the interruption
        )
        try:
            yield
        finally:
            report = courier.communicate()[0].splitlines()
            log.seek(0)
            error = log.read()[-500:].decode(errors="replace") if courier.returncode else json.loads(report[-1])
            if courier.returncode or error:
                safe = f"The record is safe in {run}, and the" if is_kept else "The"
                text = f"MLflow at {uri} does not have all of this run: {error}\n{safe} same command delivers it."
                emit(Notice(without_password(text), warning=True))
