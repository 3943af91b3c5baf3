"""Measures images per second of our training loop, against a bare PyTorch loop whose batch is on the device.

Ours reads, decodes and augments real images, logs, and writes checkpoints. It needs neither Ray nor MLflow.

Run: python benchmarks/training.py TABLE [KEY=VALUE]...
"""

import argparse
import csv
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from stock_loaders import stock_webdataset
from timing import cpu_time, format_ratio, seconds_taken, take_turns
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import cbm_jobs
from cbm_core.allocator import keep_freed_memory
from cbm_core.config import RunConfig
from cbm_core.config_parsing import build_config, parse_overrides
from cbm_core.events import Progress, ignore_event
from cbm_core.machine import usable_cores
from cbm_core.models.precision import autocast, resolved_precision
from cbm_core.ranks import Ranks, Worker
from cbm_core.saved.model import create_method, move_to_device
from cbm_core.training.checkpoints import Checkpoints
from cbm_core.training.loop import Loop, TrainingData
from cbm_distributed.worker.stage_data import open_loader
from cbm_distributed.worker.torch_settings import torch_settings
from cbm_shards.format.dataset import Dataset

DEFAULTS = {"augment": "crop-flip", "backbone.name": "resnet50", "backbone.pretrained": False, "optimizer.name": "sgd"}
DEFAULTS |= {"epochs": 1000, "checkpoint_seconds": 5}  # so that each turn writes one
Epoch = Callable[..., object]
NextBatch = Callable[[], tuple[Tensor, Tensor]]


def pack_with_annotators(table: Path, label: str, folder: Path) -> Dataset:
    """Pack the table's images for training, with 16 made-up annotators for TRAM's tower."""
    with table.open() as source, (folder / "table.csv").open("w") as copy:
        rows = [(row["image"], row[label], "train", n % 16) for n, row in enumerate(csv.DictReader(source))]
        csv.writer(copy).writerows([("image", "label", "split", "annotator"), *rows])
    roles = {"image": "image", "label": "label", "split": "split", "privileged": "annotator"}
    cbm_jobs.pack_table(folder / "table.csv", folder / "data", root=table.parent, **roles, quiet=True)
    return Dataset(folder / "data")


@contextmanager
def our_loop(config: RunConfig, dataset: Dataset, steps: int, worker: Worker) -> Iterator[Loop]:
    """Yield our training loop, with epochs of so many `steps`. The images are repeated to fill them."""
    method = create_method(config, dataset.schema)
    train = dataset.samples("train")
    move_to_device(method, config, worker.ranks)
    repeated = train.take(np.sort(np.arange(steps * config.batch_size) % len(train)))
    loader = open_loader(repeated, config, worker, training=True)
    with tempfile.TemporaryDirectory() as folder, loader.keep_decoders_running():
        splits = TrainingData(dataset.schema, loader, None, loader.has_fixed_rows)
        loop = Loop(method, config, splits, Checkpoints(Path(folder)), worker.ranks, ignore_event)
        with closing(loop.writer):
            yield loop


def time_our_epoch(loop: Loop) -> float:
    """Return an epoch's seconds, after waiting for its background work, which would slow the next measurement."""
    taken = seconds_taken(loop.run_epoch)
    loop.writer.wait()
    cpu_time()
    return taken


def time_other_epoch(epoch: Epoch) -> float:
    """Return an epoch's seconds, after waiting until its loader's processes are idle."""
    taken = seconds_taken(epoch)
    cpu_time()
    return taken


def print_profile(loop: Loop, steps: int) -> None:
    """Print how long the loop waited for its loader, and PyTorch's profile of an epoch's last steps."""
    waits = [point.values.get("speed/data_wait_fraction") for point in loop.cursor.history]
    print(f"Share of the last steps spent waiting for the loader: {waits[-1]:.3f}")
    active = min(5, steps - 1)
    is_gpu = loop.ranks.device.type == "cuda"
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=steps - active - 1, warmup=1, active=active)
    ) as run:
        loop.emit = lambda event: run.step() if isinstance(event, Progress) and event.done % steps else None
        loop.run_epoch()
    order = "self_device_time_total" if is_gpu else "self_cpu_time_total"
    print(f"Profile of {active} steps:\n{run.key_averages().table(order, row_limit=15, max_name_column_width=50)}")


def bare_epoch(
    config: RunConfig, classes: int, steps: int, device: torch.device, next_batch: NextBatch | None = None
) -> Epoch:
    """Return a function that runs so many `steps` of plain PyTorch, on `next_batch` or else on one fixed batch."""
    model = timm.create_model(config.backbone.name, num_classes=classes).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), config.optimizer.lr, momentum=0.9, fused=True)
    images = torch.randn(config.batch_size, config.image_size, config.image_size, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.randint(classes, (config.batch_size,), device=device)
    precision = resolved_precision(config.precision, device)
    if torch.distributed.is_initialized():
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)

    def epoch(steps: int = steps) -> float:
        for _ in range(steps):
            inputs, targets = next_batch() if next_batch else (images, labels)
            with autocast(device, precision):
                loss = F.cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()  # waits for the device

    return epoch


def webdataset_turn(config: RunConfig, dataset: Dataset, steps: int, worker: Worker) -> Callable[[], float]:
    """Return a function that times the bare loop, fed by WebDataset and Pillow in as many processes as we use."""
    shards = [str(dataset.location(shard)) for shard in dataset.split("train").shards]
    pipeline = stock_webdataset(shards, config.image_size, config.batch_size, resampled=True)
    device = worker.ranks.device
    batches = iter(DataLoader(pipeline, None, num_workers=worker.decoders, pin_memory=device.type == "cuda"))
    epoch = bare_epoch(config, len(dataset.schema.label.classes), steps, device, batch_feeder(batches, device))

    def turn() -> float:
        """Time an epoch, after using up the two batches that each worker has loaded ahead."""
        for _ in range(2 * worker.decoders):
            next(batches)
        epoch(worker.decoders)
        return time_other_epoch(epoch)

    return turn


def batch_feeder(batches: Iterator[tuple[Tensor, Tensor]], device: torch.device) -> NextBatch:
    """Return a function that moves the next batch to the device, and normalises its images."""

    def next_batch() -> tuple[Tensor, Tensor]:
        images, labels = (tensor.to(device, non_blocking=True) for tensor in next(batches))
        return (images.float() / 127.5 - 1).contiguous(memory_format=torch.channels_last), labels

    return next_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV with the column image")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="compile=true applies to ours alone")
    parser.add_argument("--label", default="synset")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5, help="with 0 ours only warms up, which fills the code cache")
    parser.add_argument("--no-stock", action="store_true", help="leave out stock WebDataset")
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    keep_freed_memory()
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    worker = Worker(Ranks(device=device), usable_cores())
    steps = arguments.steps
    config = build_config({"method.name": "tram"}, DEFAULTS, parse_overrides(arguments.settings))
    name = f"`{config.method.name} compile=true`" if config.compile else f"`{config.method.name}`"

    with tempfile.TemporaryDirectory() as folder, torch_settings(config, worker):
        dataset = pack_with_annotators(arguments.table, arguments.label, Path(folder))
        peers = {}
        if arguments.repeats:  # first, since WebDataset's workers are forks
            peers["bare PyTorch"] = partial(
                time_other_epoch, bare_epoch(config, len(dataset.schema.label.classes), steps, device)
            )
            if not arguments.no_stock:
                peers["stock WebDataset"] = webdataset_turn(config, dataset, steps, worker)
        with our_loop(config, dataset, steps, worker) as loop:
            measures = {name: partial(time_our_epoch, loop), **peers}
            print(
                "Warming up, in seconds:",
                {loop_name: round(turn(), 1) for loop_name, turn in measures.items()},
                flush=True,
            )
            if not arguments.repeats:
                return
            times = take_turns(measures, arguments.repeats, warm_up=0, verbose=True)
            print("| loop | images per second |", *(f"to {peer} |" for peer in peers))
            print("|" + " --- |" * (2 + len(peers)))
            for loop_name in times:
                ratios = " | ".join(
                    "" if peer == loop_name else format_ratio(times[peer], times[loop_name]) for peer in peers
                )
                rate = steps * config.batch_size / statistics.median(times[loop_name])
                print(f"| {loop_name} | {rate:,.1f} | {ratios} |")
            sys.stdout.flush()
            if arguments.profile:
                print_profile(loop, steps)


if __name__ == "__main__":
    main()
