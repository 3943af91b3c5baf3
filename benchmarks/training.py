"""Images per second of an epoch of ours, and of a bare PyTorch loop on a batch that is already on the device.

Ours reads, decodes and augments real images, logs, and writes a checkpoint. The contenders take turns.
"""

import argparse
import csv
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F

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


def bare(config: RunConfig, classes: int, steps: int, device: torch.device) -> Epoch:
    model = timm.create_model(config.backbone.name, num_classes=classes).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), config.optimizer.lr, momentum=0.9, fused=True)
    images = torch.randn(config.batch_size, config.image_size, config.image_size, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.randint(classes, (config.batch_size,), device=device)
    if config.compile:
        model.compile()

    def epoch() -> float:
        for _ in range(steps):
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()  # waits for the device

    return epoch


def seconds(epoch: Epoch) -> float:
    started = time.perf_counter()
    epoch()
    return time.perf_counter() - started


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
        }
        _, *rounds = [[seconds(epoch) for epoch in epochs.values()] for _ in range(1 + arguments.repeats)]

    print("| loop | images per second | ratio to the row above, median (range) |\n| --- | --- | --- |")
    for position, name in enumerate(epochs):
        rate = steps * baseline.batch_size / statistics.median(times[position] for times in rounds)
        ratios = [times[position - 1] / times[position] for times in rounds]
        spread = f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})" if position else ""
        print(f"| {name} | {rate:,.0f} | {spread} |")


if __name__ == "__main__":
    main()
