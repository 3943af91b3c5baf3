"""Measures the stage that stores features, in a bucket with 50 ms of latency and on a local disk. It needs no GPU.

The bucket is a SeaweedFS on loopback, behind a proxy that holds every answer back. Both share this machine's cores with
the work that is measured. `--server sink` discards what it gets, and stands for a server that has its own machine.
The time is that of the whole stage, from taking its lock until the features can be read.

There are three devices. Two imitate a GPU that makes 20,000 features of 2,048 numbers a second, and need no images:
"waiting" sleeps for each batch, and "launching" makes tiny PyTorch calls for as long. "cpu" is a real ResNet-18 with
random weights, on one core, which reads the training images of --data.

Run: python benchmarks/feature_writing.py [--device waiting|launching|cpu] [--server seaweedfs|sink] [--rate N]
"""

import argparse
import multiprocessing
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import boto3
import numpy as np
import torch
from s3_sink import s3_sink
from timing import format_ratio, seconds_taken, take_turns
from torch import Tensor

from cbm_core.allocator import keep_freed_memory
from cbm_core.config_parsing import build_config
from cbm_core.models.encoder import Encoder
from cbm_core.ranks import Ranks, Worker
from cbm_core.storage.files import Location, to_location
from cbm_core.storage.locks import check_locks_work
from cbm_distributed.worker import features
from cbm_shards.format.dataset import Dataset

LATENCY_SECONDS = 0.05
WIDTH = 2048
SETTINGS = {"method.name": "baseline", "backbone.name": "resnet18", "backbone.frozen": True, "image_size": 128}


class ReadyBatches:
    """Stands in for the loader, since a few cores cannot decode 20,000 images a second."""

    def __init__(self, *_: object, **__: object) -> None:
        self.image = torch.empty(0)
        self.size = 0

    def __len__(self) -> int:
        return self.size

    def read(self, batches: Iterable[np.ndarray]) -> Iterator["ReadyBatches"]:
        for samples in batches:
            self.size = len(samples)
            yield self


def imitated_backbone(device: str, images_per_second: int) -> Callable[[Tensor], Tensor]:
    """Return a function that takes as long for a batch as the imitated GPU, and returns random features."""
    output = torch.randn(features.BATCH_SIZE, WIDTH)
    seconds = features.BATCH_SIZE / images_per_second
    value = torch.zeros(1)
    call_seconds = min(timeit.repeat(lambda: value.add_(1), number=20_000, repeat=10)) / 20_000
    oversleep = min(timeit.repeat(lambda: time.sleep(seconds), number=20, repeat=10)) / 20 - seconds

    def waiting(_: Tensor) -> Tensor:
        time.sleep(seconds - oversleep)
        return output

    def launching(_: Tensor) -> Tensor:
        for _ in range(round(seconds / call_seconds)):
            value.add_(1)
        return output

    return waiting if device == "waiting" else launching


def measure(arguments: argparse.Namespace, folder: Path) -> None:
    """Take turns between the stores, and print their rates and ratios."""
    keep_freed_memory()
    torch.set_num_threads(1)
    config = build_config(SETTINGS)
    encoder = Encoder(config.backbone, config.image_size, fetch_weights=False)
    encoder.place(torch.device("cpu"), config.precision, ranks=1)
    measures = {}
    if arguments.device == "cpu":
        dataset = Dataset(arguments.data)
    else:
        split = SimpleNamespace(images=arguments.images, dropped=0, images_fingerprint="imitated")
        dataset = SimpleNamespace(split=lambda _: split, kept=lambda _: None, stored_samples=lambda _: None)
        dataset.manifest = SimpleNamespace(stored_splits={})
        features.JobLoader = ReadyBatches
        encoder.backbone_width = WIDTH
        encoder.backbone_output = backbone = imitated_backbone(arguments.device, arguments.rate)
        batches = range(arguments.images // features.BATCH_SIZE)
        measures["the device alone"] = partial(seconds_taken, lambda: [backbone(None) for _ in batches])

    def stage_in(store: Location) -> float:
        check_locks_work(store)  # a command does this once, before any stage
        return seconds_taken(
            features.FeatureStage(encoder, config, dataset, "train", store, Worker(Ranks(), 1)).features
        )

    def on_disk() -> float:
        seconds = stage_in(folder)
        shutil.rmtree(folder)
        return seconds

    def in_bucket() -> float:
        bucket = boto3.resource("s3").create_bucket(Bucket=f"turn-{time.time_ns()}")
        seconds = stage_in(to_location(f"s3://{bucket.name}/stages"))
        bucket.objects.delete()
        bucket.delete()  # only this frees SeaweedFS's disk
        return seconds

    times = take_turns({**measures, "disk": on_disk, "bucket": in_bucket}, arguments.repeats, warm_up=0)
    for name, seconds in times.items():
        print(f"{name}: {dataset.split('train').images / statistics.median(seconds):,.0f} images per second")
    for name in [name for name in times if name != "bucket"]:
        print(f"The bucket against {name}: {format_ratio(times[name], times['bucket'])}")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["waiting", "launching", "cpu"], default="waiting")
    parser.add_argument("--server", choices=["seaweedfs", "sink"], default="seaweedfs")
    parser.add_argument("--rate", type=int, default=20_000, help="an imitated device's images per second")
    parser.add_argument("--data", type=Path, help="a packed data set, for the device cpu")
    parser.add_argument("--images", type=int, default=204_800, help="for an imitated device; a multiple of 32")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        if arguments.server == "sink":
            settings = {"ACCESS_KEY_ID": "sink", "SECRET_ACCESS_KEY": "sink", "DEFAULT_REGION": "us-east-1"}
            settings["ENDPOINT_URL"] = stack.enter_context(s3_sink(LATENCY_SECONDS))
            os.environ.update({f"AWS_{name}": value for name, value in settings.items()})
        else:
            sys.path.append(str(Path(__file__).parents[1] / "tests"))
            from servers import seaweedfs

            gate = stack.enter_context(seaweedfs(Path(scratch), os.environ.__setitem__))
            gate.holds = lambda chunk: LATENCY_SECONDS if chunk.startswith(b"HTTP/1.") else 0
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # away from the proxy's threads
            pool.submit(measure, arguments, Path(scratch, "stages")).result()


if __name__ == "__main__":
    main()
