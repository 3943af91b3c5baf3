"""The `cub` grid on a frozen backbone beside its trials run independently, and what Ray Tune adds to a trial."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import cbm_jobs
from cbm_core.config_parsing import parse_overrides
from cbm_core.machine import usable_cores
from cbm_distributed.launch.cluster import ray_session
from cbm_distributed.launch.resources import Resources

FROZEN = ["backbone.name=resnet18.a1_in1k", "backbone.frozen=true", "augment=none", "image_size=224", "epochs=30"]
TRIALS = 16


def seconds_for(*commands: list[object]) -> float:
    """Run them side by side."""
    started = time.perf_counter()
    whole = [[sys.executable, "-m", "cbm_jobs", *map(str, command)] for command in commands]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in whole]
    if any([process.wait() for process in processes]):  # noqa: C419 (all are waited for)
        sys.exit("A command failed.")
    return time.perf_counter() - started


def seconds_in_turn(data: Path, folder: Path, settings: dict[str, object], on_tune: bool) -> float:
    """The grid's trials one at a time, on the features that the whole sweep stored."""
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
    parser.add_argument("--repeats", type=int, default=3, help="of the measure of Tune")
    arguments = parser.parse_args()
    common = ["--data", arguments.data, "--gpus-per-worker", 0, *FROZEN, *arguments.settings]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        whole = seconds_for(["sweep", "cub", "--out", folder / "sweep", *common])

        # Side by side, which gets more out of the cores than one after the other.
        alone = ["--cpus-per-worker", max(1, usable_cores() // 2), "retrain=false", *common]
        rates = (0.001, 0.01)
        two = seconds_for(
            *(["train", "cub/joint", "--out", folder / f"{lr}", f"optimizer.lr={lr}", *alone] for lr in rates)
        )

        # One epoch, so that the trials' own noise does not drown the difference.
        short = parse_overrides([*FROZEN, *arguments.settings, "epochs=1", "retrain=false"])
        added = []
        for repeat in range(arguments.repeats):
            plain, tuned = (
                seconds_in_turn(arguments.data, folder / f"{repeat}-{on}", short, on) for on in (False, True)
            )
            added.append((tuned - plain) / TRIALS)

    print(f"The sweep, with the best retrained: {whole:.0f} s")
    print(f"Two trials alone: {two:.0f} s, so {two * TRIALS / 2:.0f} s for {TRIALS} (scaled, not run)")
    print(f"Ratio: {two * TRIALS / 2 / whole:.1f}")
    print(f"Tune adds to each trial, starting Ray included: {', '.join(f'{each:.2f}' for each in sorted(added))} s")


if __name__ == "__main__":
    main()
