"""Measures `cbm train` on two Ray Train workers against a bare DDP loop under torchrun, with one core a worker.

Both take real images from our loader, and their first steps do not count. Ours also reports to MLflow.

Run: python benchmarks/ray_train.py DATA
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from timing import format_ratio, seconds_taken, take_turns
from training import DEFAULTS, bare_epoch, batch_feeder

from cbm_core.allocator import keep_freed_memory
from cbm_core.config_parsing import build_config
from cbm_distributed.launch.cluster import LOOPBACK
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset

SETTINGS = {**DEFAULTS, "backbone.name": "resnet18", "image_size": 64, "batch_size": 128, "log_every": 5}
SETTINGS |= {"epochs": 1, "checkpoint_seconds": 60}
WARM_UP_STEPS = 5


def our_rate(data: Path, steps: int) -> float:
    """Return the images per second of `cbm train` on two workers."""
    fraction = (WARM_UP_STEPS + steps) * SETTINGS["batch_size"] / Dataset(data).split("train").images
    settings = [f"{key}={value}" for key, value in {**SETTINGS, "subset.fraction": fraction, "drop_last": True}.items()]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "cbm_jobs", "train", "baseline", "--data", data, "--out", "run", *settings]
        subprocess.run([*command, "--workers=2", "--cpus-per-worker=1"], cwd=folder, check=True, capture_output=True)
        (result,) = Path(folder).glob("run/stages/baseline-*/stage.json")
        history = json.loads(result.read_text())["result"]["cursor"]["history"]
    first, *_, last = (point for point in history if "train/loss" in point["values"])
    return (last["step"] - first["step"]) * SETTINGS["batch_size"] / (last["time"] - first["time"])


def torchrun_rate(data: Path, steps: int) -> float:
    """Run this script under torchrun, and return the images per second of its bare loop."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [__file__, str(data), f"--steps={steps}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK}
    return float(subprocess.run(command, env=environment, check=True, capture_output=True).stdout)


def run_bare_rank(data: Path, steps: int) -> None:
    """Run one rank of the bare loop. Rank 0 prints the images per second."""
    keep_freed_memory()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    config = build_config({"method.name": "baseline"}, SETTINGS, {"batch_size": SETTINGS["batch_size"] // 2})
    options = {key: SETTINGS[key] for key in ("batch_size", "image_size")}
    loader = Loader(data, **options, augment=config.augment, threads=1, rank=dist.get_rank(), world_size=2)
    cpu = torch.device("cpu")
    batches = ((batch.per_row(batch.image), batch.label) for batch in loader)
    few_steps = bare_epoch(
        config, len(Dataset(data).schema.label.classes), WARM_UP_STEPS, cpu, batch_feeder(batches, cpu)
    )
    _, *times = [seconds_taken(few_steps) for _ in range(1 + steps // WARM_UP_STEPS)]
    if dist.get_rank() == 0:
        print(WARM_UP_STEPS * SETTINGS["batch_size"] / statistics.mean(times))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a packed data set with at least 4,000 training images")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    data = arguments.data.resolve()
    if "LOCAL_RANK" in os.environ:
        run_bare_rank(data, arguments.steps)
        return
    measures = {
        "ours": partial(our_rate, data, arguments.steps),
        "torchrun": partial(torchrun_rate, data, arguments.steps),
    }
    rates = take_turns(measures, arguments.repeats, warm_up=0)
    for name, measured in rates.items():
        print(f"{name}: {statistics.median(measured):,.0f} images per second")
    print(f"ratio: {format_ratio(rates['ours'], rates['torchrun'])}")


if __name__ == "__main__":
    main()
