"""Images per second of an epoch of ours, and of a bare PyTorch loop on a batch that is already on the device.

Ours reads, decodes and augments real images, logs, and writes checkpoints. The contenders take turns.
It needs neither Ray nor MLflow.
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
from peers import stock_webdataset
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from turns import cpu_time, ratio, seconds, take_turns

import cbm_jobs
from cbm_core.allocator import keep_freed_memory
from cbm_core.config import RunConfig
from cbm_core.config_parsing import build_config, parse_overrides
from cbm_core.events import Progress, ignore
from cbm_core.machine import usable_cores
from cbm_core.models.precision import autocast, resolved_precision
from cbm_core.ranks import Ranks, Worker
from cbm_core.saved.model import create_method, place
from cbm_core.training.checkpoints import Checkpoints
from cbm_core.training.loop import Loop, Splits
from cbm_distributed.worker.stage_data import open_loader
from cbm_distributed.worker.training import torch_settings
from cbm_shards.format.dataset import Dataset

DEFAULTS = {"augment": "crop-flip", "backbone.name": "resnet50", "backbone.pretrained": False, "optimizer.name": "sgd"}
DEFAULTS |= {"epochs": 1000, "checkpoint_seconds": 5}  # so that each turn writes one
Epoch = Callable[..., object]
NextBatch = Callable[[], tuple[Tensor, Tensor]]


def packed(table: Path, label: str, folder: Path) -> Dataset:
    """With 16 made-up annotators, for TRAM's tower."""
    with table.open() as source, (folder / "table.csv").open("w") as copy:
        rows = [(row["image"], row[label], "train", n % 16) for n, row in enumerate(csv.DictReader(source))]
        csv.writer(copy).writerows([("image", "label", "split", "annotator"), *rows])
    roles = {"image": "image", "label": "label", "split": "split", "privileged": "annotator"}
    cbm_jobs.pack_table(folder / "table.csv", folder / "data", root=table.parent, **roles, quiet=True)
    return Dataset(folder / "data")


@contextmanager
def our_loop(config: RunConfig, dataset: Dataset, steps: int, worker: Worker) -> Iterator[Loop]:
    """With epochs of so many steps."""
    method, train = create_method(config, dataset.schema), dataset.samples("train")
    place(method, config, worker.ranks)
    repeated = train.take(np.sort(np.arange(steps * config.batch_size) % len(train)))
    loader = open_loader(repeated, config, worker, training=True)
    with tempfile.TemporaryDirectory() as folder, loader.kept_ready():
        splits = Splits(dataset.schema, loader, None, loader.has_fixed_rows)
        loop = Loop(method, config, splits, Checkpoints(Path(folder)), worker.ranks, ignore)
        with closing(loop.writer):
            yield loop


def our_turn(loop: Loop) -> float:
    """What is left running in the background afterwards must not slow the next contender."""
    taken = seconds(loop.run_epoch)
    loop.writer.wait()
    cpu_time()
    return taken


def peers_turn(epoch: Epoch) -> float:
    taken = seconds(epoch)
    cpu_time()
    return taken


def print_profile(loop: Loop, steps: int) -> None:
    waits = [point.values.get("speed/data_wait_fraction") for point in loop.cursor.history]
    print(f"Share of the last steps spent waiting for the loader: {waits[-1]:.3f}")
    active, is_gpu = min(5, steps - 1), loop.ranks.device.type == "cuda"
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=steps - active - 1, warmup=1, active=active)
    ) as run:
        loop.emit = lambda event: run.step() if isinstance(event, Progress) and event.done % steps else None
        loop.run_epoch()
    order = "self_device_time_total" if is_gpu else "self_cpu_time_total"
    print(f"Profile of {active} steps:\n{run.key_averages().table(order, row_limit=15, max_name_column_width=50)}")


def bare(
    config: RunConfig, classes: int, steps: int, device: torch.device, next_batch: NextBatch | None = None
) -> Epoch:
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


def stock(config: RunConfig, dataset: Dataset, steps: int, worker: Worker) -> Callable[[], float]:
    """A turn of the bare loop, fed by WebDataset and Pillow in a process for each of our decoders."""
    shards = [str(dataset.location(shard)) for shard in dataset.split("train").shards]
    pipeline = stock_webdataset(shards, config.image_size, config.batch_size, resampled=True)
    device = worker.ranks.device
    batches = iter(DataLoader(pipeline, None, num_workers=worker.decoders, pin_memory=device.type == "cuda"))
    epoch = bare(config, len(dataset.schema.label.classes), steps, device, feeding(batches, device))

    def turn() -> float:
        """The clock starts at its steady rate, without the two batches that each worker made during other turns."""
        for _ in range(2 * worker.decoders):
            next(batches)
        epoch(worker.decoders)
        return peers_turn(epoch)

    return turn


def feeding(batches: Iterator[tuple[Tensor, Tensor]], device: torch.device) -> NextBatch:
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
    worker, steps = Worker(Ranks(device=device), usable_cores()), arguments.steps
    config = build_config({"method.name": "tram"}, DEFAULTS, parse_overrides(arguments.settings))
    name = f"`{config.method.name}{' compile=true' * config.compile}`"

    with tempfile.TemporaryDirectory() as folder, torch_settings(config, worker):
        dataset = packed(arguments.table, arguments.label, Path(folder))
        peers = {}
        if arguments.repeats:  # first, since WebDataset's workers are forks
            peers["bare PyTorch"] = partial(peers_turn, bare(config, len(dataset.schema.label.classes), steps, device))
            if not arguments.no_stock:
                peers["stock WebDataset"] = stock(config, dataset, steps, worker)
        with our_loop(config, dataset, steps, worker) as loop:
            measures = {name: partial(our_turn, loop), **peers}
            print("Warming up, in seconds:", {own: round(turn(), 1) for own, turn in measures.items()}, flush=True)
            if not arguments.repeats:
                return
            times = take_turns(measures, arguments.repeats, warm_up=0, prints=True)
            print("| loop | images per second |", *(f"to {peer} |" for peer in peers))
            print("|" + " --- |" * (2 + len(peers)))
            for own in times:
                ratios = " | ".join("" if peer == own else ratio(times[peer], times[own]) for peer in peers)
                print(f"| {own} | {steps * config.batch_size / statistics.median(times[own]):,.1f} | {ratios} |")
            sys.stdout.flush()
            if arguments.profile:
                print_profile(loop, steps)


if __name__ == "__main__":
    main()
