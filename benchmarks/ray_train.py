"""`cbm train` on two Ray Train workers, beside a bare DDP loop under torchrun, with one core for each worker.

Both take real images from our loader, and leave out their first steps. Ours also reports to MLflow.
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
from training import DEFAULTS, bare, feeding
from turns import ratio, seconds, take_turns

from cbm_core.allocator import keep_freed_memory
from cbm_core.config_parsing import build_config
from cbm_distributed.launch.cluster import LOOPBACK
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset

SETTINGS = {**DEFAULTS, "backbone.name": "resnet18", "image_size": 64, "batch_size": 128, "log_every": 5}
SETTINGS |= {"epochs": 1, "checkpoint_seconds": 60}
WARM_UP_STEPS = 5


def ours(data: Path, steps: int) -> float:
    fraction = (WARM_UP_STEPS + steps) * SETTINGS["batch_size"] / Dataset(data).split("train").images
    settings = [f"{key}={value}" for key, value in {**SETTINGS, "subset.fraction": fraction, "drop_last": True}.items()]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "cbm_jobs", "train", "baseline", "--data", data, "--out", "run", *settings]
        subprocess.run([*command, "--workers=2", "--cpus-per-worker=1"], cwd=folder, check=True, capture_output=True)
        (result,) = Path(folder).glob("run/stages/baseline-*/stage.json")
        history = json.loads(result.read_text())["result"]["cursor"]["history"]
    (first, started, _), *_, (last, ended, _) = (point.values() for point in history if "train/loss" in point["values"])
    return (last - first) * SETTINGS["batch_size"] / (ended - started)


def torchrun(data: Path, steps: int) -> float:
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [__file__, str(data), f"--steps={steps}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK}
    return float(subprocess.run(command, env=environment, check=True, capture_output=True).stdout)


def one_rank(data: Path, steps: int) -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    config = build_config({"method.name": "baseline"}, SETTINGS, {"batch_size": SETTINGS["batch_size"] // 2})
    options = {key: SETTINGS[key] for key in ("batch_size", "image_size")}
    loader = Loader(data, **options, augment=config.augment, threads=1, rank=dist.get_rank(), world_size=2)
    cpu, batches = torch.device("cpu"), ((batch.per_row(batch.image), batch.label) for batch in loader)
    few_steps = bare(config, len(Dataset(data).schema.label.classes), WARM_UP_STEPS, cpu, feeding(batches, cpu))
    _, *times = [seconds(few_steps) for _ in range(1 + steps // WARM_UP_STEPS)]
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
        return one_rank(data, arguments.steps)
    measures = {contender.__name__: partial(contender, data, arguments.steps) for contender in (ours, torchrun)}
    rates = take_turns(measures, arguments.repeats, warm_up=0)
    for name, own in rates.items():
        print(f"{name}: {statistics.median(own):,.0f} images per second")
    return print(f"ratio: {ratio(rates['ours'], rates['torchrun'])}")


if __name__ == "__main__":
    main()
