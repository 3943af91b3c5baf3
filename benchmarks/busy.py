"""Measures how much longer `cbm train` takes while other processes keep every core busy. Twice as long is fair.

The time is that of the steps and the validations, without start-up.

Run: python benchmarks/busy.py DATA
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from timing import format_ratio, take_turns

from cbm_core.machine import usable_cores

SETTINGS = ["backbone.name=small-cnn", "image_size=32", "epochs=2", "log_every=5", "subset.fraction=0.3"]
SETTINGS += ["augment=crop-flip"]


def training_seconds(data: Path, neighbours: int, environment: dict[str, str]) -> float:
    """Train in a new process beside so many busy `neighbours`, and return the time that its history spans."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as busy:
        command = [sys.executable, "-m", "cbm_jobs", "train", "baseline", "--data", data, "--out", "run", *SETTINGS]
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=folder, env={**os.environ, **environment}, **options) as run:
            for line in run.stderr:
                if line.startswith("Training baseline"):
                    for _ in range(neighbours):
                        neighbour = busy.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
                        busy.callback(neighbour.kill)
                if line.startswith("Kept epoch"):
                    busy.close()
        (result,) = Path(folder).glob("run/stages/baseline-*/stage.json")
        history = json.loads(result.read_text())["result"]["cursor"]["history"]
    return history[-1]["time"] - history[0]["time"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a packed data set")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    environments = {"ours": {}, "OpenMP's default spinning": {"GOMP_SPINCOUNT": "300000"}}
    measures = {
        (name, neighbours): partial(training_seconds, arguments.data.resolve(), neighbours, environment)
        for name, environment in environments.items()
        for neighbours in (0, usable_cores())
    }
    times = take_turns(measures, arguments.repeats, warm_up=0)
    for name in environments:
        alone, beside = times[name, 0], times[name, usable_cores()]
        print(f"{name}: {statistics.median(alone):.1f} s alone, and {format_ratio(beside, alone)} times that when busy")


if __name__ == "__main__":
    main()
