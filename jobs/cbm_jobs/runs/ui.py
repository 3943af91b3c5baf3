"""`cbm ui`: starts MLflow's UI on this machine."""

import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
import webbrowser
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from cbm_core.errors import CbmError, UserError
from cbm_core.events import Emit, Notice
from cbm_core.storage.files import local_path
from cbm_distributed.tracking.moved_store import repair_artifact_paths
from cbm_distributed.tracking.session import (
    NO_OUTSIDE_CONTACT,
    SAVED_VIEW,
    SQLITE,
    START_PAGE,
    sqlite_path,
    tracking_uri,
    without_password,
)
from cbm_jobs.common.parameter_types import InputFolder, Port
from cbm_jobs.common.terminal import terminal

HOST = "127.0.0.1"
MODE = "workflowType=machine_learning"  # the default mode is for language models, and hides the runs
MOST_EXPERIMENTS = 200


def serve_ui(folder: InputFolder | None = None, *, port: Port = 5000, browser: bool = True) -> None:
    """Serve MLflow's UI on this machine until interrupted.

    If runs are tracked on a server, this only shows that server's address.

    Args:
        folder: The folder that holds mlflow.db. By default, the store of MLFLOW_TRACKING_URI, or else this folder's.
        port: The port to listen on, at 127.0.0.1.
        browser: Open the UI in a browser.
    """
    uri = tracking_uri() if folder is None else f"{SQLITE}{local_path(folder) / 'mlflow.db'}"
    database = sqlite_path(uri)
    if database and not database.is_file():
        raise UserError(f"There is no {database}. Train a run here first, or name the folder that has one.")
    with terminal() as emit:
        if uri.startswith(("http://", "https://")):
            emit(Notice(f"Runs are tracked at {without_password(uri)}"))
            if browser:
                _open_in_browser(without_password(uri))
            return
        _refuse_busy_port(port)
        if database:
            _follow_move(database, emit)
        emit(Notice("Starting MLflow."))
        with suppress(KeyboardInterrupt), _running_server(uri, port) as server:
            while server.poll() is None and (pages := _experiment_pages(port)) is None:
                time.sleep(0.3)
            if server.poll() is None:
                first_url = _announce(pages or {"": f"/experiments?{MODE}"}, port, emit)
                if browser:
                    _open_in_browser(first_url)
            server.wait()


@contextmanager
def _running_server(uri: str, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Run MLflow's server for the store `uri` during the block.

    The server should run until the user interrupts it, so a block that ends normally raises, with the server's log.
    """
    # The default server takes 16 processes and 2.6 GB.
    settings = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    options = [f"--host={HOST}", f"--port={port}", "--workers=1", "--no-serve-artifacts", "--app-name=cbm"]
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "mlflow", "server", *options],
            env={**os.environ, **NO_OUTSIDE_CONTACT, **settings},
            stdout=log,
            stderr=log,
            start_new_session=True,  # a separate process group, so that its workers can be ended with it
        )
        try:
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
            server.wait()
        log.seek(0)
        raise CbmError(without_password(f"MLflow stopped:\n{log.read()[-2000:].decode(errors='replace')}"))


def _announce(pages: Mapping[str, str], port: int, emit: Emit) -> str:
    """Show the URL of each experiment's page, and return the first."""
    urls = {name: f"http://{HOST}:{port}{START_PAGE}#{page}" for name, page in pages.items()}
    first_url = next(iter(urls.values()))
    lines = [f"MLflow is at {first_url}"]
    if len(urls) > 1:
        lines += ["The experiments, by their newest run:", *(f"  {name}: {url}" for name, url in urls.items())]
    emit(Notice("\n".join([*lines, "Ctrl-C stops it."])))
    return first_url


def _follow_move(database: Path, emit: Emit) -> None:
    """Update the artifacts' paths in `database` if its folder was moved, or warn if that fails."""
    try:
        repair_artifact_paths(database)
    except sqlite3.Error as error:  # the curves and settings can still be shown
        emit(Notice(f"Cannot update {database}, so artifacts that have moved will be missing: {error}.", warning=True))


def _refuse_busy_port(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on port {port}: {error}. Choose another with --port.") from None


def _experiment_pages(port: int) -> dict[str, str] | None:
    """Return each experiment's page by its name, the one with the newest run first. None until the server answers."""
    found = []
    with closing(HTTPConnection(HOST, port, timeout=30)) as connection:

        def search(kind: str, **query: object) -> list[dict[str, Any]]:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", f"/api/2.0/mlflow/{kind}/search", json.dumps(query), headers)
            return list(json.load(connection.getresponse()).get(kind, []))

        try:
            for experiment in search("experiments", max_results=MOST_EXPERIMENTS):
                number = experiment["experiment_id"]
                page = f"/experiments/{number}/runs?{MODE}"
                if any(tag["key"] == f"mlflow.sharedViewState.{SAVED_VIEW}" for tag in experiment.get("tags", [])):
                    page += f"&viewStateShareKey={SAVED_VIEW}"
                for newest in search("runs", experiment_ids=[number], max_results=1, order_by=["start_time DESC"]):
                    found.append((int(newest["info"]["start_time"]), experiment["name"], page))
        except (OSError, ValueError):
            return None
    return {name: page for _, name, page in sorted(found, reverse=True)}


def _open_in_browser(url: str) -> None:
    has_screen = sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if has_screen:  # without one, Python would start a text browser in this terminal
        webbrowser.open(url)
