"""`cbm ui`."""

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
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from cbm_core.errors import CbmError, UserError
from cbm_core.events import Emit, Notice
from cbm_core.storage.files import local_path
from cbm_distributed.tracking.moved_store import follow_move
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
        if database:
            _follow_move(database, emit)
        emit(Notice("Starting MLflow."))
        with tempfile.TemporaryFile() as log:
            # The default server takes 16 processes and 2.6 GB.
            settings = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
            options = [
                "--host",
                HOST,
                "--port",
                str(port),
                "--workers",
                "1",
                "--no-serve-artifacts",
                "--app-name",
                "cbm",
            ]
            server = subprocess.Popen(
                [sys.executable, "-P", "-m", "mlflow", "server", *options],
                env={**os.environ, **NO_OUTSIDE_CONTACT, **settings},
                stdout=log,
                stderr=log,
                start_new_session=True,  # a group of its own, so that its workers end with it
            )
            try:
                while server.poll() is None and (pages := _pages(port)) is None:
                    time.sleep(0.3)
                if server.poll() is None:
                    urls = {
                        name: f"http://{HOST}:{port}{START_PAGE}#{page}"
                        for name, page in (pages or {"": f"/experiments?{MODE}"}).items()
                    }
                    links = [f"  {name}: {url}" for name, url in urls.items()]
                    listing = ["The experiments, by their newest run:", *links] if len(links) > 1 else []
                    emit(
                        Notice(
                            "\n".join(
                                [f"MLflow is at {(first := next(iter(urls.values())))}", *listing, "Ctrl-C stops it."]
                            )
                        )
                    )
                    _open(first, browser)
                server.wait()
            except KeyboardInterrupt:
                return
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGTERM)
                server.wait()
            log.seek(0)
            raise CbmError(without_password(f"MLflow stopped:\n{log.read()[-2000:].decode(errors='replace')}"))


def _follow_move(database: Path, emit: Emit) -> None:
    try:
        follow_move(database)
    except sqlite3.Error as error:  # the curves and settings can still be shown
        emit(Notice(f"Cannot update {database}, so artifacts that have moved will be missing: {error}.", warning=True))


def _check_port(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on port {port}: {error}. Choose another with --port.") from None


def _pages(port: int) -> dict[str, str] | None:
    """Each experiment's runs, the one with the newest run first. None until the server answers."""
    found = []
    with closing(HTTPConnection(HOST, port, timeout=30)) as connection:

        def search(kind: str, **query: object) -> list[dict[str, Any]]:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", f"/api/2.0/mlflow/{kind}/search", json.dumps(query), headers)
            return list(json.load(connection.getresponse()).get(kind, []))

        try:
            for experiment in search("experiments", max_results=MOST_EXPERIMENTS):
                number, tags = experiment["experiment_id"], {tag["key"] for tag in experiment.get("tags", [])}
                view = f"&viewStateShareKey={SAVED_VIEW}" * (f"mlflow.sharedViewState.{SAVED_VIEW}" in tags)
                for run in search("runs", experiment_ids=[number], max_results=1, order_by=["start_time DESC"]):
                    found.append(
                        (int(run["info"]["start_time"]), experiment["name"], f"/experiments/{number}/runs?{MODE}{view}")
                    )
        except (OSError, ValueError):
            return None
    return {name: page for _, name, page in sorted(found, reverse=True)}


def _open(url: str, browser: bool) -> None:
    has_screen = sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if browser and has_screen:  # without one, Python would start a text browser in this terminal
        webbrowser.open(url)
