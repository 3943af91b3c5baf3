"""A program that copies a run and its trials to MLflow until its standard input closes.

Its argument is the run, which --remove-private may follow.
"""

import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from functools import partial
from typing import Any

import requests

from cbm_core.errors import CbmError
from cbm_core.storage.files import locate
from cbm_core.storage.locks import locked
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.tracking.session import CHOSEN_TAG, REMOVE_PRIVATE

SECONDS_BETWEEN_DELIVERIES = 3
SECONDS_TO_ANSWER = 4
SECONDS_WITHOUT_DRIVER = 30
STANDARD_OUTPUT = 1
LOCK = ".mlflow.lock"


class MlflowSync:
    def __init__(self, folder: RunFolder, uri: str, removes_private: bool = False) -> None:
        from cbm_distributed.tracking.mlflow_mirror import Mirror

        self._new_mirror = partial(Mirror, uri=uri, removes_private=removes_private)
        self.folder, self.mirror = folder, self._new_mirror(folder)
        self._open_trials: dict[str, Mirror] = {}
        self._closed_at: dict[str, list[Any]] = {}

    def deliver(self, is_last: bool) -> None:
        parent, failures = self.mirror.deliver(is_last=False), []
        # MLflow's table nests children only while it is sorted by date. It can group or filter by the other tag.
        sweep, tags = self.folder.sweep(), {"mlflow.parentRunId": str(parent), "sweep": self.folder.path.name}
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
        folder = self.folder.trial(name)
        if not is_last and self._closed_at.get(name, [None])[0] == "FINISHED":  # on S3, each look is a request
            return
        if (record := folder.record()) is None:
            return
        state = [record.status, record.ended, tags, *sorted(path.name for path in folder.analyses.glob("*.json"))]
        if state == self._closed_at.get(name) or not (folder.path / "config.yaml").is_file():  # that follows at once
            return
        closes = is_last or record.status != "RUNNING"
        with locked(folder.path / LOCK):
            self._open_trials.setdefault(name, self._new_mirror(folder, tags=tags)).deliver(closes)
        if closes:
            self._closed_at[name] = state
            del self._open_trials[name]


def check_server(uri: str) -> None:
    """One that drops packets, or waits for its database, would cost MLflow's whole timeout. A refusal is an answer."""
    if uri.startswith(("http://", "https://")):
        try:
            requests.get(f"{uri.rstrip('/')}/api/2.0/mlflow/experiments/get?experiment_id=0", timeout=SECONDS_TO_ANSWER)
        except requests.exceptions.SSLError:
            pass  # it is there, and MLflow has settings of its own for certificates
        except (requests.Timeout, requests.ConnectionError):
            raise ConnectionError("the server does not answer.") from None


def main(run: str, removes_private: bool) -> None:
    """Prints a JSON line with the run's page once that exists, and one with the last round's error."""
    folder, uri, driver = RunFolder(locate(run)), os.environ["MLFLOW_TRACKING_URI"], os.getppid()
    sync, page = None, None

    def attempt(is_last: bool) -> Exception | None:
        nonlocal sync, page
        try:
            check_server(uri)
            sync = sync or MlflowSync(folder, uri, removes_private)
            sync.deliver(is_last)
        except Exception as failure:  # whatever it was, the next round tries again
            return failure
        finally:
            if sync and sync.mirror.page != page:
                _say(page=(page := sync.mirror.page))
        return None

    with locked(folder.path / LOCK):  # a killed driver's sync process may still be at work
        failure, wait = None, 0
        while not _is_told_to_finish(wait):
            started, failure, wait = time.monotonic(), attempt(is_last=False), SECONDS_BETWEEN_DELIVERIES
            if failure and time.monotonic() - started >= SECONDS_TO_ANSWER and _is_told_to_finish(0):
                break  # the driver has waited for one timeout already
        else:
            failure = attempt(is_last=True)
        deadline = time.monotonic() + SECONDS_WITHOUT_DRIVER
        while failure and os.getppid() != driver and time.monotonic() < deadline:  # nobody is left to warn, or waiting
            time.sleep(SECONDS_BETWEEN_DELIVERIES)
            failure = attempt(is_last=True)
    _say(error=(str(failure).strip().partition("\n")[0][:400] or type(failure).__name__) if failure else None)


def _is_told_to_finish(seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _say(**report: str | None) -> None:
    with suppress(BrokenPipeError):  # the driver was killed
        os.write(STANDARD_OUTPUT, f"{json.dumps(report)}\n".encode())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Ray sends it to all of a job's processes, and we have the last word
    sys.stdout = sys.stderr  # MLflow prints as it closes a run, which fails once the driver is gone
    try:
        main(sys.argv[1], REMOVE_PRIVATE in sys.argv[2:])
    except CbmError as error:  # the run's folder cannot be locked
        _say(error=str(error))
