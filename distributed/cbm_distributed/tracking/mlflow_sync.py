"""A program that copies a run and its trials to MLflow until its standard input closes.

Its arguments are the run's folder and, optionally, --remove-private. `session.py` starts it and reads its output.
"""

import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import requests

from cbm_core.errors import CbmError
from cbm_core.storage.files import to_location
from cbm_core.storage.locks import locked
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.tracking.session import CHOSEN_TAG, REMOVE_PRIVATE

SECONDS_BETWEEN_DELIVERIES = 3
SECONDS_TO_ANSWER = 4
SECONDS_WITHOUT_DRIVER = 30
STANDARD_OUTPUT = 1
LOCK = ".mlflow.lock"


class _TrialState(NamedTuple):
    """What is compared to tell whether a closed trial has changed, and must be delivered again."""

    status: str
    ended: float | None
    tags: dict[str, str]
    analyses: list[str]


class MlflowSync:
    """Copies the run or sweep in `folder` to the MLflow at `uri`. A sweep's trials become child runs.

    With `removes_private`, the last delivery also removes MLflow's copies of files that may not be shared.
    """

    def __init__(self, folder: RunFolder, uri: str, removes_private: bool = False) -> None:
        from cbm_distributed.tracking.mlflow_mirror import Mirror

        self._new_mirror = partial(Mirror, uri=uri, removes_private=removes_private)
        self.folder = folder
        self.mirror = self._new_mirror(folder)
        self._open_trials: dict[str, Mirror] = {}
        self._closed_as: dict[str, _TrialState] = {}

    def deliver(self, is_last: bool) -> None:
        """Send what MLflow does not have yet. If `is_last`, also close every MLflow run."""
        parent = self.mirror.deliver(is_last=False)
        failures = []
        # MLflow's table nests children only while it is sorted by date. It can group or filter by the other tag.
        tags = {"mlflow.parentRunId": str(parent), "sweep": self.folder.path.name}
        sweep = self.folder.sweep()
        for trial in sweep.trials if sweep else ():
            try:
                self._deliver_trial(trial.name, tags | ({CHOSEN_TAG: "yes"} if trial.chosen else {}), is_last)
            except Exception as failure:  # one that MLflow refuses must not hold up the others
                failures.append(failure)
        if is_last:
            self.mirror.deliver(is_last=True)
        if failures:
            raise failures[0]

    def _deliver_trial(self, name: str, tags: dict[str, str], is_last: bool) -> None:
        """Deliver the trial called `name` if it has changed, and close its MLflow run if it has ended."""
        folder = self.folder.trial(name)
        closed_as = self._closed_as.get(name)
        if not is_last and closed_as and closed_as.status == "FINISHED":  # in a bucket, each check costs a request
            return
        if (record := folder.record()) is None:
            return
        analyses = sorted(path.name for path in folder.analyses.glob("*.json"))
        state = _TrialState(record.status, record.ended, tags, analyses)
        if state == closed_as or not (folder.path / "config.yaml").is_file():  # it is written just after run.json
            return
        closes = is_last or record.status != "RUNNING"
        with locked(folder.path / LOCK):
            self._open_trials.setdefault(name, self._new_mirror(folder, tags=tags)).deliver(closes)
        if closes:
            self._closed_as[name] = state
            del self._open_trials[name]


def check_server(uri: str) -> None:
    """Raise ConnectionError if `uri` is an HTTP server that does not answer within a few seconds.

    Any response counts as an answer, even an error. Without this check, a server that drops packets or waits for its
    database would cost MLflow's whole timeout.
    """
    if uri.startswith(("http://", "https://")):
        try:
            requests.get(f"{uri.rstrip('/')}/api/2.0/mlflow/experiments/get?experiment_id=0", timeout=SECONDS_TO_ANSWER)
        except requests.exceptions.SSLError:
            pass  # it is there, and MLflow has settings of its own for certificates
        except (requests.Timeout, requests.ConnectionError):
            raise ConnectionError("the server does not answer.") from None


def short_message(error: Exception) -> str:
    """Return the first line of an error's message, or the name of its type if it has none."""
    return str(error).strip().partition("\n")[0][:400] or type(error).__name__


def main(run: str, removes_private: bool) -> None:
    """Deliver the folder `run` every few seconds, and a last time when standard input closes.

    It prints one JSON line with MLflow's ids once the MLflow run exists, and one with the last delivery's error, if
    any.
    """
    folder = RunFolder(to_location(run))
    uri = os.environ["MLFLOW_TRACKING_URI"]
    driver = os.getppid()
    sync = None
    reported_ids = None

    def attempt(is_last: bool) -> Exception | None:
        """Deliver once, and return the error if that fails."""
        nonlocal sync, reported_ids
        try:
            check_server(uri)
            sync = sync or MlflowSync(folder, uri, removes_private)
            sync.deliver(is_last)
        except Exception as failure:  # whatever it was, the next round tries again
            return failure
        finally:
            if sync and sync.mirror.ids != reported_ids:
                reported_ids = sync.mirror.ids
                _report(ids=reported_ids)
        return None

    with locked(folder.path / LOCK):  # a killed driver's sync process may still be at work
        failure = None
        wait = 0
        while not _is_told_to_finish(wait):
            started = time.monotonic()
            failure = attempt(is_last=False)
            wait = SECONDS_BETWEEN_DELIVERIES
            if failure and time.monotonic() - started >= SECONDS_TO_ANSWER and _is_told_to_finish(0):
                break  # the driver has waited for one timeout already
        else:
            failure = attempt(is_last=True)
        deadline = time.monotonic() + SECONDS_WITHOUT_DRIVER
        # If the driver has died, nobody waits for this process and nobody would see a warning. So keep trying.
        while failure and os.getppid() != driver and time.monotonic() < deadline:
            time.sleep(SECONDS_BETWEEN_DELIVERIES)
            failure = attempt(is_last=True)
    _report(error=short_message(failure) if failure else None)


def _is_told_to_finish(seconds: float) -> bool:
    """Wait up to `seconds` for standard input to close, and return whether it has."""
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _report(**report: object) -> None:
    """Print `report` as one JSON line for the driver."""
    with suppress(BrokenPipeError):  # the driver was killed
        os.write(STANDARD_OUTPUT, f"{json.dumps(report)}\n".encode())


if __name__ == "__main__":
    # Ray sends SIGTERM to all processes of a job that it stops. This one must live on, to record that.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.stdout = sys.stderr  # MLflow prints as it closes a run, which fails once the driver is gone
    try:
        main(sys.argv[1], REMOVE_PRIVATE in sys.argv[2:])
    except CbmError as error:  # the run's folder cannot be locked
        _report(error=str(error))
