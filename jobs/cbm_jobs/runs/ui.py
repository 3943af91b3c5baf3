"""`cbm ui`."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import webbrowser
from contextlib import closing, suppress
from http.client import HTTPConnection

from cbm_core.errors import CbmError, UserError
from cbm_core.events import Notice
from cbm_core.storage.files import PathLike, local_path
from cbm_distributed.tracking.session import (
    NO_OUTSIDE_CONTACT,
    SAVED_VIEW,
    SQLITE,
    sqlite_path,
    tracking_uri,
    without_password,
)
from cbm_jobs.output.terminal import terminal

HOST = "127.0.0.1"


def serve_ui(folder: PathLike | None = None, *, port: int = 5000, browser: bool = True) -> None:
    """Serve MLflow's UI on loopback until interrupted, for `folder`'s mlflow.db or else where runs are tracked."""
    uri = tracking_uri() if folder is None else f"{SQLITE}{local_path(folder) / 'mlflow.db'}"
    database = sqlite_path(uri)
    if database and not database.is_file():
        raise UserError(f"There is no {database}. Train a run here first, or name the folder that has one.")
    with terminal() as emit:
        if uri.startswith(("http://", "https://")):
            emit(Notice(f"Runs are tracked at {without_password(uri)}"))
            _open(without_password(uri), browser)
            return
        _check_port(port)
        emit(Notice("Starting MLflow."))
        with tempfile.TemporaryFile() as log:
            # The default server takes 16 processes and 2.6 GB.
            settings = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
            options = ["--host", HOST, "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
            server = subprocess.Popen(
                [sys.executable, "-P", "-m", "mlflow", "server", *options],
                env={**os.environ, **NO_OUTSIDE_CONTACT, **settings},
                stdout=log,
                stderr=log,
                start_new_session=True,  # a group of its own, so that its workers end with it
            )
            try:
                while server.poll() is None and (page := _first_page(port)) is None:
                    time.sleep(0.3)
                if server.poll() is None:
                    url = f"http://{HOST}:{port}/#{page}"
                    emit(Notice(f"MLflow is at {url}\nCtrl-C stops it."))
                    _open(url, browser)
                server.wait()
            except KeyboardInterrupt:
                return
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGTERM)
                server.wait()
            log.seek(0)
            raise CbmError(without_password(f"MLflow stopped:\n{log.read()[-2000:].decode(errors='replace')}"))


def _check_port(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on port {port}: {error}. Choose another with --port.") from None


def _first_page(port: int) -> str | None:
    """The newest experiment's runs, or None until the server answers."""
    with closing(HTTPConnection(HOST, port, timeout=30)) as connection:
        try:
            connection.request("GET", "/api/2.0/mlflow/experiments/search?max_results=100")
            experiments = json.load(connection.getresponse()).get("experiments", [])
        except (OSError, ValueError):
            return None
    mode = "workflowType=machine_learning"  # the default mode is for language models, and hides the runs
    for experiment in experiments:
        if any(tag["key"] == f"mlflow.sharedViewState.{SAVED_VIEW}" for tag in experiment.get("tags", [])):
            return f"/experiments/{experiment['experiment_id']}/runs?{mode}&viewStateShareKey={SAVED_VIEW}"
    return f"/experiments?{mode}"


def _open(url: str, browser: bool) -> None:
    has_screen = sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if browser and has_screen:  # without one, Python would start a text browser in this terminal
        webbrowser.open(url)
