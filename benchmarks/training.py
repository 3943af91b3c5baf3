"""Images per second of an epoch of ours, and of a bare PyTorch loop on a batch that is already on the device.

Ours reads, decodes and augments real images, logs, and writes a checkpoint. The contenders take turns.
It needs neither Ray nor MLflow.
"""

import argparse
import csv
import statistics
import tempfile
from collections.abc import Callable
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
from turns import ratio, seconds, take_turns

import cbm_jobs
from cbm_core.checkpoints import Checkpoints
from cbm_core.config import RunConfig
from cbm_core.config_parsing import build_config, parse_overrides
from cbm_core.events import ignore
from cbm_core.loop import Loop, Splits
from cbm_core.ranks import Ranks, Worker
from cbm_core.saved_model import create_method, place
from cbm_distributed.allocator import keep_freed_memory
from cbm_distributed.worker import torch_settings
from cbm_shards.dataset import Dataset
from cbm_shards.feed import open_loader
from cbm_shards.parallel import usable_cores

DEFAULTS = {"backbone.name": "resnet50", "backbone.pretrained": False, "optimizer.name": "sgd", "epochs": 1}
Epoch = Callable[[], object]
NextBatch = Callable[[], tuple[Tensor, Tensor]]


def packed(table: Path, label: str, folder: Path) -> Dataset:
    """With 16 made-up annotators, for TRAM's tower."""
    with table.open() as source, (folder / "table.csv").open("w") as copy:
        rows = [(row["image"], row[label], "train", n % 16) for n, row in enumerate(csv.DictReader(source))]
        csv.writer(copy).writerows([("image", "label", "split", "annotator"), *rows])
    roles = {"image": "image", "label": "label", "split": "split", "privileged": "annotator"}
    cbm_jobs.pack_table(folder / "table.csv", folder / "data", root=table.parent, **roles, quiet=True)
    return Dataset(folder / "data")


def ours(config: RunConfig, dataset: Dataset, steps: int, worker: Worker) -> Epoch:
    method, train = create_method(config, dataset.schema), dataset.samples("train")
    place(method, config, worker.ranks)
    repeated = train.take(np.sort(np.arange(steps * config.batch_size) % len(train)))
    splits = Splits(dataset.schema, open_loader(repeated, config, worker, training=True), None)

    def epoch() -> None:
        with tempfile.TemporaryDirectory() as folder:
            Loop(method, config, splits, Checkpoints(Path(folder)), worker.ranks, ignore).run()

    return epoch


def bare(
    config: RunConfig, classes: int, steps: int, device: torch.device, next_batch: NextBatch | None = None
) -> Epoch:
    model = timm.create_model(config.backbone.name, num_classes=classes).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), config.optimizer.lr, momentum=0.9, fused=True)
    images = torch.randn(config.batch_size, config.image_size, config.image_size, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.randint(classes, (config.batch_size,), device=device)
    if torch.distributed.is_initialized():
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if config.compile:
        model.compile()

    def epoch() -> float:
        for _ in range(steps):
            inputs, targets = next_batch() if next_batch else (images, labels)
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = F.cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()  # waits for the device

    return epoch


def stock(config: RunConfig, dataset: Dataset, steps: int, worker: Worker) -> Epoch:
    """The bare loop, fed by WebDataset and Pillow in a process for each of our decoders."""
    shards = [str(dataset.location(shard)) for shard in dataset.split("train").shards]
    pipeline = stock_webdataset(shards, config.image_size, config.batch_size, resampled=True)
    device = worker.ranks.device
    batches = iter(DataLoader(pipeline, None, num_workers=worker.decoders, pin_memory=device.type == "cuda"))

    def next_batch() -> tuple[Tensor, Tensor]:
        images, labels = (tensor.to(device, non_blocking=True) for tensor in next(batches))
        return (images.float() / 127.5 - 1).contiguous(memory_format=torch.channels_last), labels

    return bare(config, len(dataset.schema.label.classes), steps, device, next_batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV with the column image")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--label", default="synset")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    keep_freed_memory()
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    worker, settings, steps = Worker(Ranks(device=device), usable_cores()), arguments.settings, arguments.steps
    baseline, tram = (
        build_config({"method.name": n}, DEFAULTS, parse_overrides(settings)) for n in ("baseline", "tram")
    )

    with tempfile.TemporaryDirectory() as folder, torch_settings(baseline, worker):
        dataset = packed(arguments.table, arguments.label, Path(folder))
        epochs = {
            "bare PyTorch": bare(baseline, len(dataset.schema.label.classes), steps, device),
            "`baseline`": ours(baseline, dataset, steps, worker),
            "`tram`": ours(tram, dataset, steps, worker),
            "stock WebDataset": stock(baseline, dataset, steps, worker),
        }
        times = take_turns({name: partial(seconds, epoch) for name, epoch in epochs.items()}, arguments.repeats)

    print("| loop | images per second | to bare PyTorch | to `baseline` | to stock WebDataset |\n|" + " --- |" * 5)
    for name, own in times.items():
        peers = ("bare PyTorch", "`baseline`", "stock WebDataset")
        ratios = " | ".join("" if peer == name else ratio(times[peer], own) for peer in peers)
        print(f"| {name} | {steps * baseline.batch_size / statistics.median(own):,.1f} | {ratios} |")


if __name__ == "__main__":
    main()
