"""The stage that passes each image through a frozen backbone once."""

import math
import time
import zlib
from collections.abc import Mapping, Sequence
from itertools import islice
from tokenize import TokenError
from typing import Any

import numpy as np
import torch

from cbm_core.config import RunConfig
from cbm_core.errors import CbmError, Damaged
from cbm_core.events import Notice, Progress
from cbm_core.models.encoder import Encoder
from cbm_core.plugins.registry import find_plugin
from cbm_core.ranks import Worker
from cbm_core.storage.files import Location, atomic_write, local_copy
from cbm_core.storage.stages import Stage
from cbm_core.storage.tensor_files import is_intact_tensor_file, load_tensors, save_tensors
from cbm_distributed.worker.timing import describe_duration
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.samples import Features
from cbm_shards.loading.loader import JobLoader

VERSION = 1
# Both are fixed, so that the features are the same whatever the run's batch size and workers.
BATCH_SIZE = 32
BATCHES_PER_PART = 8
PART_SIZE = BATCH_SIZE * BATCHES_PER_PART
SECONDS_WORTH_ANNOUNCING = 15


class FeatureStage:
    """Computes and stores a backbone's output for the images of one split.

    The features are written in parts, so that workers can divide the work, and a crash loses little of it.

    Args:
        encoder: Holds the backbone, on the worker's device.
        config: Gives the size and the crop of the images.
        dataset: The data.
        split: The name of the split.
        store: The folder of stages.
        worker: This rank. Every rank must make the same calls.
    """

    def __init__(
        self, encoder: Encoder, config: RunConfig, dataset: Dataset, split: str, store: Location, worker: Worker
    ) -> None:
        self.encoder = encoder
        self.config = config
        self.dataset = dataset
        self.split = split
        self.worker = worker
        inputs = {
            "version": VERSION,
            "images": dataset.split(split).images_fingerprint,
            "backbone": config.backbone.name,
            "weights": encoder.checksum(),
            "pixels": [encoder.pixel_mean.tolist(), encoder.pixel_std.tolist()],
            "image_size": config.image_size,
            "crop_fraction": config.crop_fraction,
            "bf16": encoder.precision == "bf16",
        }
        if encoder.precision == "fp16":  # absent otherwise, so that stored stages keep their keys
            inputs["fp16"] = True
        if plugin := find_plugin("backbone", config.backbone.name):
            inputs["plugin"] = plugin.checksum
        self.stage = Stage(store, f"features-{split}", inputs)
        self.path = self.stage.folder / "features.npy"
        self.count = dataset.split(split).images + dataset.split(split).dropped
        starts = range(0, self.count, PART_SIZE)
        # Each part's file, by the number of its first image.
        self.parts = {start: self.stage.scratch / f"{start:09d}.safetensors" for start in starts}

    def features(self) -> Features:
        """Return the features, of shape (images, backbone width), after computing any that are not stored.

        The array is mapped from disk, unless a layer of the data drops some images.
        """
        path = self.path
        ranks = self.worker.ranks
        shape = self.count, self.encoder.backbone_width

        def build() -> dict[str, Any]:
            self.compute(list(self.parts))
            return {"images": self.count, "crc32": _join(self.parts, path, shape) if ranks.is_leader else None}

        stored = self.stage.ensure(
            build, lambda result: _open_checked(path, shape, result.get("crc32")), ranks, self.worker.emit
        )
        return stored if (kept := self.dataset.kept(self.split)) is None else stored[kept]

    @torch.no_grad()
    def compute(self, starts: Sequence[int]) -> None:
        """Compute and write the parts that begin at the images `starts`, except those that are stored already."""
        if not starts:  # a small split has fewer parts than there are tasks to share them
            return
        ranks = self.worker.ranks
        task = f"{self.split} features"
        must_check = ranks.is_leader and not self.stage.is_finished
        missing = ranks.from_leader(
            [start for start in starts if must_check and not is_intact_tensor_file(self.parts[start])]
        )
        for_this_rank = missing[ranks.rank :: ranks.size]
        loader = JobLoader(
            self.dataset.stored_samples(self.split),
            ranks.device,
            batch_size=BATCH_SIZE,
            image_size=self.config.image_size,
            crop_fraction=self.config.crop_fraction,
            threads=self.worker.decoders,
        )
        batches = loader.read(
            np.arange(first, min(first + BATCH_SIZE, self.count))
            for start in for_this_rank
            for first in range(start, min(start + PART_SIZE, self.count), BATCH_SIZE)
        )
        self.encoder.eval()
        done = (len(starts) - len(missing)) * PART_SIZE
        total = sum(min(PART_SIZE, self.count - start) for start in starts)
        for start in for_this_rank:
            outputs = []
            times = []
            for batch in islice(batches, BATCHES_PER_PART):
                outputs.append(self.encoder.backbone_output(batch.image.to(ranks.device, non_blocking=True)))
                done += len(batch) * ranks.size
                self.worker.emit(Progress(task, min(done, total - 1), total))
                times.append(time.monotonic())
            part = torch.cat(outputs).cpu()
            if self.split == "train" and start == for_this_rank[0] and len(times) > 1:
                seconds = time.monotonic() - times[0]  # without the first batch, which waits for the decoders to start
                self._announce_time(ranks.size * (len(part) - BATCH_SIZE) / seconds, done)
            if self.encoder.precision == "fp16" and not part.isfinite().all():
                raise CbmError(f"{self.config.backbone.name} overflows in fp16. Set precision=fp32.")
            save_tensors(self.parts[start], {"features": part})
        ranks.barrier()
        self.worker.emit(Progress(task, total, total))

    def _announce_time(self, images_per_second: float, done: int) -> None:
        """Say how long the rest of all splits should take after `done` images, unless that is brief."""
        left = sum(split.images for split in self.dataset.manifest.stored_splits.values()) - done
        if (seconds := left / images_per_second) > SECONDS_WORTH_ANNOUNCING:
            rate = f"The backbone reads {images_per_second:,.0f} images a second"
            self.worker.emit(Notice(f"{rate}, so the other {left:,} should take {describe_duration(seconds)}."))


def _join(parts: Mapping[int, Location], path: Location, shape: tuple[int, int]) -> int:
    """Concatenate the files `parts` into one .npy file of this `shape` at `path`. Return the CRC-32 of its numbers."""
    checksum = 0
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for part in parts.values():
            file.write(content := load_tensors(part)["features"].float().numpy().tobytes())
            checksum = zlib.crc32(content, checksum)
    return checksum


def _open_checked(path: Location, shape: tuple[int, int], checksum: int | None) -> Features:
    """Map the .npy file at `path` into memory. Raise Damaged unless it has this `shape` and CRC-32 `checksum`.

    Stages of the first release have no checksum.
    """
    try:
        with local_copy(path) as copy:
            features: Features = np.lib.format.open_memmap(copy, mode="r")
    except (FileNotFoundError, ValueError, SyntaxError, TokenError) as error:  # the header is parsed as Python
        raise Damaged(f"{path} is missing or damaged: {error}.") from None
    is_as_written = features.shape == shape and features.dtype == np.float32 and features.flags.c_contiguous
    if not is_as_written or (checksum is not None and checksum != zlib.crc32(features.data)):
        raise Damaged(f"{path} is damaged: its content differs from its checksum.")
    return features


def fit_feature_statistics(encoder: Encoder, train: Features) -> None:
    """Store the mean and standard deviation of the features `train`, of shape (images, width), in `encoder`."""
    blocks = np.array_split(train, math.ceil(len(train) / 4096))
    mean = np.sum([block.sum(0, dtype=np.float64) for block in blocks], axis=0) / len(train)
    std = np.sqrt(np.sum([np.square(block - mean).sum(0) for block in blocks], axis=0) / len(train))
    # A feature that hardly varies in training must not be magnified when a new image activates it.
    floor = 1e-2 * std.mean() or 1.0
    encoder.feature_mean.copy_(torch.from_numpy(mean))
    encoder.feature_std.copy_(torch.from_numpy(np.maximum(std, floor)))
