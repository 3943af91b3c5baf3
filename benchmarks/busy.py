"""Measures how much longer `cbm train` takes while other processes keep one core busy, or all of them.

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

SETTINGS = ["backbone.name=small-cnn", "image_size=32", "epochs=2", "log_every=5", "subset.fraction=0.3"]
SETTINGS += ["augment=crop-flip"]


def training_seconds(data: Path, busy_cores: list[int], settings: list[str]) -> float:
    """Train in a new process beside a busy loop on each of `busy_cores`, and return the time that its history spans."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as busy:
        command = [sys.executable, "-m", "cbm_jobs", "train", "baseline", "--data", data, "--out", "run", *settings]
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=folder, **options) as run:
            for line in run.stderr:
                if line.startswith("Training baseline"):
                    for core in busy_cores:
                        # In its own session, so that the scheduler treats it as another user's program.
                        loop = ["taskset", "--cpu-list", str(core), sys.executable, "-c", "while True: pass"]
                        neighbour = busy.enter_context(subprocess.Popen(loop, start_new_session=True))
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
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="such as precision=fp32")
    arguments = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    cases = {"alone": [], "one busy core": cores[:1], "all cores busy": cores}
    data, settings = arguments.data.resolve(), SETTINGS + arguments.set
    measures = {name: partial(training_seconds, data, busy_cores, settings) for name, busy_cores in cases.items()}
    times = take_turns(measures, arguments.repeats, warm_up=0)
    for name, seconds in times.items():
        print(f"{name}: {statistics.median(seconds):.1f} s, at {format_ratio(times['alone'], seconds)} of the speed")


if __name__ == "__main__":
    main()
