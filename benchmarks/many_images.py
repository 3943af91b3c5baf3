"""Measures `cbm pack folder` and the pass that stores features, on a million images and on a tenth of them.

The images are generated: grey noise of 16 × 16 pixels, in 1,000 classes. They come from an imitated bucket that makes
each one when it is asked for, so they need no disk. Packing has its default settings, with the search for copies.
The backbone is `small-cnn`. Each measurement has a process of its own, with one thread that computes, and is timed in
CPU-seconds.

Run: python benchmarks/many_images.py
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from hashlib import shake_128
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
from timing import cpu_time, seconds_taken

import cbm_jobs
from cbm_core.events import Event, Progress
from cbm_core.storage.object_path import STORES, ObjectPath
from cbm_core.storage.object_store import Entry, FileStatus, ReadResult
from cbm_shards.packing import work

CLASSES = 1000
SIDE = 16
FILE_BYTES = 340


class GeneratedBucket:
    """The reading half of an `ObjectStore`, with a folder for each class and so many `images` in all."""

    def __init__(self, images: int) -> None:
        self.images = images

    def entries(self, path: ObjectPath, prefix: str, nested: bool, page_size: int) -> Iterator[Entry]:
        if not prefix:
            return ((f"class-{number}", None) for number in range(CLASSES))
        numbers = range(int(prefix.removeprefix("class-").rstrip("/")), self.images, CLASSES)
        return ((f"{prefix}photo_{number:09d}.png", FileStatus(FILE_BYTES, 2**31 + number)) for number in numbers)

    def read(self, path: ObjectPath, start: int, size: int | None) -> ReadResult:
        pixels = np.frombuffer(shake_128(path.key.encode()).digest(SIDE * SIDE), np.uint8).reshape(SIDE, SIDE)
        return ReadResult(cv2.imencode(".png", pixels)[1].tobytes())


def pack_images(folder: Path, images: int) -> float:
    """Pack so many images, print where the time went, and return the CPU-seconds."""
    STORES["s3"] = GeneratedBucket(images)
    work.REQUESTS_AT_ONCE = 0  # nothing is waited for, so images are read as from a disk
    pack_folder = cbm_jobs.pack_folder
    seconds = Counter[str]()
    last = time.process_time()

    def count_time(_: object, event: Event) -> None:
        nonlocal last
        if isinstance(event, Progress):
            seconds[event.task if event.done else "between these"] += time.process_time() - last
            last = time.process_time()

    with patch("cbm_jobs.common.terminal._Display.show", count_time):
        total = seconds_taken(
            lambda: pack_folder("s3://generated", folder / "data", cpus_per_worker=1), time.process_time
        )
    print(f"{images:,} images:", ", ".join(f"{task} {value:.0f} s" for task, value in seconds.items()), flush=True)
    return total


def store_features(folder: Path, images: int) -> float:
    """Store the features of every split, and return the CPU-seconds."""
    from cbm_core.config_parsing import build_config
    from cbm_core.models.encoder import Encoder
    from cbm_core.ranks import Ranks, Worker
    from cbm_distributed.worker.features import FeatureStage
    from cbm_shards.format.dataset import Dataset

    config = build_config({"method.name": "baseline", "backbone.name": "small-cnn", "image_size": SIDE})
    encoder = Encoder(config.backbone, SIDE)
    dataset = Dataset(folder / "data")
    worker = Worker(Ranks(), 1)
    stages = [FeatureStage(encoder, config, dataset, split, folder, worker) for split in dataset.manifest.splits]
    return seconds_taken(lambda: [stage.features() for stage in stages], cpu_time)


def with_peak_memory(measure: Callable[[Path, int], float], folder: Path, images: int) -> tuple[float, float]:
    """Return the result of `measure`, and this process's peak resident memory in GB."""
    return measure(folder, images), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    first = {}
    for images in arguments.images:
        with tempfile.TemporaryDirectory() as folder:
            for measure in (pack_images, store_features):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, gigabytes = pool.submit(with_peak_memory, measure, Path(folder), images).result()
                growth = seconds / first.setdefault(measure, seconds)
                text = f"{seconds:,.1f} CPU-seconds ({growth:.1f} times the first), {gigabytes:.2f} GB"
                print(f"{measure.__name__}, {images:,} images: {text}", flush=True)


if __name__ == "__main__":
    main()
