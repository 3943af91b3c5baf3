"""Measures packing and loading at the size of ImageNet-PI, and at a tenth of it. The images are generated, 8 px wide.

Each measurement has a process of its own, so that its memory can be read.

Run: python benchmarks/scale.py
"""

import argparse
import io
import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from PIL import Image
from timing import format_median, format_ratio, seconds_taken

from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import Source, fit_schema, privileged_column
from cbm_shards.loading.order import EpochPlan, rank_share, shuffled_order
from cbm_shards.packing.pack import pack

ANNOTATORS = 16
CLASSES = 1000
RANKS = 64
BATCH_SIZE = 4096
Figures = dict[str, float]


def measure_packing(folder: Path, images: int) -> Figures:
    """Pack so many images, with 16 annotations each, and return the time."""
    random = np.random.default_rng(0)
    rows = images * ANNOTATORS

    def names(prefix: str, codes: np.ndarray) -> pd.Categorical:
        return pd.Categorical.from_codes(codes, [f"{prefix}{n}" for n in range(codes.max() + 1)])

    table = {
        "image": names("image", np.arange(rows) // ANNOTATORS),
        "split": pd.Categorical.from_codes(np.zeros(rows, np.int8), ["train"]),
        "label": names("class", random.integers(CLASSES, size=rows)),
        privileged_column("annotator"): names("model", np.arange(rows) % ANNOTATORS),
        privileged_column("confidence"): random.random(rows),
    }
    frame = pd.DataFrame(table)
    schema = fit_schema(frame, "label", {}, {"annotator": "categorical", "confidence": "numeric"})
    Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(jpeg := io.BytesIO(), "JPEG")
    source = Source(frame, schema, lambda name: jpeg.getvalue(), images * len(jpeg.getvalue()))
    return {"packing, CPU-seconds": seconds_taken(lambda: pack(source, folder), time.process_time)}


def measure_reading(folder: Path) -> Figures:
    """Return the time and the memory that one rank needs to open the data, start loading, and plan an epoch."""
    process = psutil.Process()
    used = []
    before = process.memory_info().rss

    def megabytes() -> float:
        return (process.memory_info().rss - before) / 1e6

    def watch() -> None:
        while True:
            used.append(megabytes())
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    dataset = Dataset(folder)
    figures = {"opening, s": seconds_taken(lambda: dataset.samples("train"))}
    samples = dataset.samples("train")

    def first_batch(threads: int) -> None:
        batches = iter(Loader(samples, batch_size=BATCH_SIZE, image_size=72, threads=threads, world_size=RANKS))
        next(batches)
        shares = [child.memory_full_info().pss for child in process.children(recursive=True)]
        figures[f"memory of {threads} decoders, MB"] = sum(shares) / 1e6
        figures["memory of the worker, MB"] = megabytes()

    def plan() -> None:
        order = shuffled_order([shard.images for shard in dataset.split("train").shards], 64, seed=0, epoch=0)
        epoch = EpochPlan(order, BATCH_SIZE, 64)
        for global_batch in map(epoch.global_batch, range(-(-len(order) // BATCH_SIZE))):
            for rank in range(RANKS):
                rank_share(global_batch, rank, RANKS)

    figures["an epoch's first batch, s"] = seconds_taken(lambda: first_batch(2))
    first_batch(16)
    return {**figures, "planning every step for 64 ranks, s": seconds_taken(plan), "peak memory, MB": max(used)}


def in_new_process(measure: Callable[..., Figures], *arguments: object) -> Figures:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1_281_167)
    parser.add_argument("--repeats", type=int, default=3, help="how often to measure reading")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {Path(scratch, "tenth"): arguments.images // 10, Path(scratch, "whole"): arguments.images}
        packed = [[in_new_process(measure_packing, folder, images) for folder, images in sizes.items()]]
        read = [[in_new_process(measure_reading, folder) for folder in sizes] for _ in range(arguments.repeats)]
    print("| | a tenth | the whole | ratio |\n|" + " --- |" * 4)
    for turns in (packed, read):
        for name in turns[0][0]:
            tenth, whole = ([turn[size][name] for turn in turns] for size in (0, 1))
            print(f"| {name} | {format_median(tenth)} | {format_median(whole)} | {format_ratio(whole, tenth)} |")


if __name__ == "__main__":
    main()
