"""Compares a frozen ResNet-18 in bf16 and in fp32 on the CPU: its speed, and the accuracy of heads on its features.

Run: python benchmarks/bf16.py DATA
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
from timing import format_ratio, seconds_taken, take_turns
from torch import Tensor, nn

from cbm_core.allocator import keep_freed_memory
from cbm_core.machine import compute_threads, usable_cores
from cbm_core.models.precision import cpu_has_bf16
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.worker.stage_plan import plan_stages
from cbm_distributed.worker.stage_runner import StageRunner
from cbm_distributed.worker.torch_settings import torch_settings
from cbm_distributed.worker.training import train_run
from cbm_jobs.runs.recipe_files import load_config
from cbm_shards.format.dataset import Dataset

FROZEN = {"backbone.name": "resnet18.a1_in1k", "backbone.frozen": True, "head_fit": "steps", "augment": "none"}
PRECISIONS = ("fp32", "bf16")


def emulate_bf16_convolutions() -> None:
    """Make convolutions round to bf16 and sum in fp32, as bf16 hardware does. PyTorch's fallback would take hours."""
    convolve = nn.Conv2d._conv_forward

    def rounded(layer: nn.Conv2d, *tensors: Tensor | None) -> Tensor:
        if not torch.is_autocast_enabled("cpu"):
            return convolve(layer, *tensors)
        with torch.autocast("cpu", enabled=False):
            return convolve(
                layer, *(None if tensor is None else tensor.bfloat16().float() for tensor in tensors)
            ).bfloat16()

    nn.Conv2d._conv_forward = rounded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a packed data set with concepts")
    parser.add_argument("--repeats", type=int, default=5, help="how often to time the val split's features")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--recipes", nargs="+", default=["baseline", "joint"])
    arguments = parser.parse_args()
    keep_freed_memory()
    worker = Worker(Ranks(), compute_threads(usable_cores()))
    dataset = Dataset(arguments.data)
    print(f"This CPU {'has' if cpu_has_bf16() else 'emulates'} bf16.", flush=True)
    if not cpu_has_bf16():
        emulate_bf16_convolutions()

    def compute_features(precision: str) -> None:
        config = load_config("baseline", {**FROZEN, "precision": precision})
        with tempfile.TemporaryDirectory() as store, torch_settings(config, worker):
            StageRunner(dataset, Path(store), worker).store_features(plan_stages(config).features, ["val"], None)

    if arguments.repeats and cpu_has_bf16():
        times = take_turns(
            {name: partial(seconds_taken, partial(compute_features, name)) for name in PRECISIONS}, arguments.repeats
        )
        print(f"Features in bf16 against fp32: {format_ratio(times['fp32'], times['bf16'])}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        for recipe in arguments.recipes if arguments.seeds else ():
            for precision in PRECISIONS:
                settings = [{**FROZEN, "precision": precision, "seed": seed} for seed in range(arguments.seeds)]
                configs = [load_config(recipe, overrides) for overrides in settings]
                runs = [
                    train_run(config, arguments.data, Path(folder), Path(folder, "stages"), worker)
                    for config in configs
                ]
                means = {split: statistics.mean(run[split]["accuracy"] for run in runs) for split in ("val", "test")}
                print(f"{recipe} in {precision}: val {means['val']:.2%}, test {means['test']:.2%}", flush=True)


if __name__ == "__main__":
    main()
