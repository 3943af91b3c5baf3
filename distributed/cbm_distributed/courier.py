"""`python -m cbm_distributed.courier RUN`: delivers a run, and any trials of its own, until standard input closes."""

import json
import os
import select
import sys
from pathlib import Path

from filelock import FileLock

from cbm_distributed.mlflow_mirror import Mirror
from cbm_distributed.run_folder import RunFolder

SECONDS_BETWEEN_DELIVERIES = 3
LOCK = ".courier.lock"


class Courier:
    def __init__(self, folder: RunFolder, uri: str) -> None:
        self.folder, self.uri, self.mirror = folder, uri, Mirror(folder, uri)
        self._open_trials: dict[str, Mirror] = {}
        self._closed_at: dict[str, list[int]] = {}

    def deliver(self, is_last: bool) -> None:
        parent, failures = self.mirror.deliver(is_last=False), []
        # MLflow's table nests children only while it is sorted by date. It can group or filter by the other tag.
        sweep, tags = self.folder.sweep(), {"mlflow.parentRunId": str(parent), "sweep": self.folder.path.name}
        for trial in sweep.trials if sweep else ():
            try:
                self._deliver_trial(trial.name, tags, is_last)
            except Exception as failure:  # one that MLflow refuses must not hold up the others
                failures.append(failure)
        if is_last:
            self.mirror.deliver(is_last=True)
        if failures:
            raise failures[0]

    def _deliver_trial(self, name: str, tags: dict[str, str], is_last: bool) -> None:
        folder = self.folder.trial(name)
        changed_at = [path.stat().st_mtime_ns for path in (folder.path / "run.json", folder.analyses) if path.exists()]
        if changed_at == self._closed_at.get(name) or (record := folder.record()) is None:
            return
        if not (folder.path / "config.yaml").exists():  # it follows the record in a moment
            return
        closes = is_last or record.status != "RUNNING"
        with FileLock(folder.path / LOCK):
            self._open_trials.setdefault(name, Mirror(folder, self.uri, tags)).deliver(closes)
        if closes:
            self._closed_at[name] = changed_at
            del self._open_trials[name]


def main(run: Path) -> None:
    courier = Courier(RunFolder(run), os.environ["MLFLOW_TRACKING_URI"])
    with FileLock(run / LOCK):  # a killed driver's courier may still be at work
        wait, is_last = 0, False
        while not is_last:
            is_last = bool(select.select([sys.stdin], [], [], wait)[0])
            wait, error = SECONDS_BETWEEN_DELIVERIES, None
            try:
                courier.deliver(is_last)
            except Exception as failure:  # whatever it was, the next round tries again
                error = str(failure).strip().partition("\n")[0][:400] or type(failure).__name__
    print(json.dumps(error))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
