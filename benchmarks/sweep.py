"""Measures the `cub` grid on a frozen backbone against its trials run separately, and what Ray Tune adds to a trial.

Run: python benchmarks/sweep.py DATA [KEY=VALUE]...
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

from timing import format_median

import cbm_jobs
from cbm_core.config_parsing import parse_overrides
from cbm_core.machine import usable_cores
from cbm_distributed.launch.cluster import ray_session
from cbm_distributed.launch.resources import Resources

FROZEN = ["backbone.name=resnet18.a1_in1k", "backbone.frozen=true", "augment=none", "image_size=224", "epochs=30"]
TRIALS = 16


def time_commands(*commands: list[object]) -> float:
    """Run these `cbm` commands at the same time, and return the seconds until all have ended."""
    started = time.perf_counter()
    command_lines = [[sys.executable, "-m", "cbm_jobs", *map(str, command)] for command in commands]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in command_lines]
    statuses = [process.wait() for process in processes]
    if any(statuses):
        sys.exit("A command failed.")
    return time.perf_counter() - started


def time_serial_sweep(data: Path, folder: Path, settings: dict[str, object], on_tune: bool) -> float:
    """Return the seconds that the grid's trials take one at a time, on the features that the first sweep stored."""
    (store := folder / "stages").mkdir(parents=True)
    for features in folder.parent.glob("sweep/stages/features-*"):
        (store / features.name).symlink_to(features)
    started = time.perf_counter()
    with ray_session(Resources(1, 1, 0)) if on_tune else nullcontext():  # a sweep uses Tune wherever Ray is up
        options = {"parallel": 1, "cpus_per_worker": 1, "gpus_per_worker": 0, "stages": store, "quiet": True}
        cbm_jobs.sweep("cub", data, folder / "sweep", settings, **options)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="packed birds")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--repeats", type=int, default=3, help="how often to measure what Tune adds")
    arguments = parser.parse_args()
    common = ["--data", arguments.data, "--gpus-per-worker", 0, *FROZEN, *arguments.settings]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        whole = time_commands(["sweep", "cub", "--out", folder / "sweep", *common])

        # Side by side, which gets more out of the cores than one after the other.
        alone = ["--cpus-per-worker", max(1, usable_cores() // 2), "retrain=false", *common]
        rates = (0.001, 0.01)
        two = time_commands(
            *(["train", "cub/joint", "--out", folder / f"{lr}", f"optimizer.lr={lr}", *alone] for lr in rates)
        )

        # One epoch, so that the trials' varying times do not hide the difference.
        short = parse_overrides([*FROZEN, *arguments.settings, "epochs=1", "retrain=false"])
        added = []
        for repeat in range(arguments.repeats):
            plain, tuned = (
                time_serial_sweep(arguments.data, folder / f"{repeat}-{on}", short, on) for on in (False, True)
            )
            added.append((tuned - plain) / TRIALS)

    print(f"The sweep, with the best retrained: {whole:.0f} s")
    print(f"Two trials alone: {two:.0f} s, so {two * TRIALS / 2:.0f} s for {TRIALS} (scaled, not run)")
    print(f"Ratio: {two * TRIALS / 2 / whole:.1f}")
    if added:
        print(f"Tune adds to each trial, starting Ray included: {format_median(added)} s")


if __name__ == "__main__":
    main()
