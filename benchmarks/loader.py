"""Measures the speed of our loader, stock WebDataset, FFCV, and decoding alone, all on the same JPEG bytes.

Each reads, decodes, takes a random resized crop to 224 px, flips, and gives labelled batches with one decoder.

Run: python benchmarks/loader.py TABLE
"""

import argparse
import csv
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from stock_loaders import stock_ffcv, stock_webdataset
from timing import cpu_time, format_ratio, seconds_taken, take_turns

from cbm_core.allocator import keep_freed_memory
from cbm_core.images.decoding import decode
from cbm_core.ranks import Ranks, Worker
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.samples import Samples
from cbm_shards.images import crop_decoding
from cbm_shards.images.augment import random_crops
from cbm_shards.images.image_reader import Renderer
from cbm_shards.importers.table import import_table
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.loading.ffcv_reader import FfcvReader, ensure_beton
from cbm_shards.loading.loader import JobLoader, Loader
from cbm_shards.packing.pack import pack

IMAGE_SIZE = 224
BATCH_SIZE = 64
OPTIONS = {"batch_size": BATCH_SIZE, "image_size": IMAGE_SIZE, "augment": "crop-flip"}
COPIES = 3  # of each image, so that an epoch's start counts for little
Epoch = Callable[[], object]


def pack_copies(table: Path, label: str, folder: Path, max_side: int | None) -> Dataset:
    """Pack each of the table's images several times, all as training images."""
    with table.open() as source, (folder / "table.csv").open("w") as copy:
        rows = [(f"{n}/{row['image']}", row[label], "train") for row in csv.DictReader(source) for n in range(COPIES)]
        csv.writer(copy).writerows([("image", "label", "split"), *rows])
    for n in range(COPIES):
        (folder / str(n)).symlink_to(table.parent.resolve())
    roles = {"image": "image", "label": "label", "split": "split"}
    pack(import_table(folder / "table.csv", TableOptions(**roles)), folder / "data", max_side)
    return Dataset(folder / "data")


def epochs_over(batches: Iterable[object], epochs: int = 1) -> Epoch:
    """Return a function that reads all the batches, so many times."""
    return lambda: sum(1 for _ in range(epochs) for _ in batches)


def our_epoch(samples: Samples, **options: Any) -> Epoch:
    return epochs_over(Loader(samples, **OPTIONS, threads=1, **options))


def our_epoch_on_a_thread(samples: Samples, renderer: Renderer | None = None) -> Epoch:
    """Return an epoch that decodes in this process, where libjpeg-turbo 3 can be hidden from it."""
    return epochs_over(JobLoader(samples, torch.device("cpu"), renderer, **OPTIONS, threads=1))


def decoding_epoch(samples: Samples) -> Epoch:
    """Return an epoch that only decodes each crop from bytes in memory. No loader can be faster."""
    positions = np.arange(len(samples))
    epochs = count()
    images = [(samples.content(n), int(samples.index["height_offset"][n])) for n in positions]

    def epoch() -> None:
        crops = random_crops(0, next(epochs), positions, *samples.upright_sizes(positions)).tolist()
        for (content, offset), crop in zip(images, crops, strict=True):
            reduction = crop_decoding.reduction_for(crop, IMAGE_SIZE)
            if offset:
                crop_decoding.decode_crop(content, offset, crop, reduction)
            else:
                decode(content, 0, 1)

    return epoch


def print_comparison(dataset: Dataset, repeats: int) -> None:
    samples = dataset.samples("train")
    beton = ensure_beton(dataset, Worker(Ranks(), 2))
    shards = [str(shard.path) for shard in samples.shards]
    without_turbojpeg = patch.object(crop_decoding, crop_decoding.turbojpeg.__name__, lambda: None)
    epochs = {
        "decoding the crop alone (the limit)": decoding_epoch(samples),
        "ours": our_epoch(samples),
        "ours without libjpeg-turbo 3": without_turbojpeg(our_epoch_on_a_thread(samples)),
        "ours with `antialias=false`": our_epoch(samples, antialias=False),
        "ours with `antialias=true`": our_epoch(samples, antialias=True),
        "`loader=ffcv`": our_epoch_on_a_thread(samples, FfcvReader(beton, samples, 1)),
        "FFCV's own loader": epochs_over(stock_ffcv(beton.path, IMAGE_SIZE, BATCH_SIZE)),
        "stock WebDataset": epochs_over(stock_webdataset(shards, IMAGE_SIZE, BATCH_SIZE)),
    }
    times = take_turns({name: partial(seconds_taken, epoch, cpu_time) for name, epoch in epochs.items()}, repeats)
    print(
        "| loader | images per CPU-second | to stock WebDataset | to FFCV's own | to `loader=ffcv` |\n|" + " --- |" * 5
    )
    for name, measured in times.items():
        peers = ("stock WebDataset", "FFCV's own loader", "`loader=ffcv`")
        ratios = " | ".join("" if peer == name else format_ratio(times[peer], measured) for peer in peers)
        print(f"| {name} | {len(samples) / statistics.median(measured):,.0f} | {ratios} |")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV with the column image")
    parser.add_argument("--label", default="synset")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    if not crop_decoding.turbojpeg():
        parser.error("run `make install-ffcv install-turbojpeg` first")
    keep_freed_memory()
    torch.set_num_threads(1)
    for name, max_side in {"Originals": None, "Longest side 400": 400}.items():
        with tempfile.TemporaryDirectory() as folder:
            os.environ["CBM_CACHE_DIR"] = folder
            print(f"\n{name}\n")
            print_comparison(pack_copies(arguments.table, arguments.label, Path(folder), max_side), arguments.repeats)


if __name__ == "__main__":
    main()
