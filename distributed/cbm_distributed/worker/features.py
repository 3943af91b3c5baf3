"""The stage that passes each image through a frozen backbone once."""

import math
import zlib
from collections.abc import Mapping, Sequence
from itertools import islice
from tokenize import TokenError
from typing import Any

import numpy as np
import torch

from cbm_core.config import RunConfig
from cbm_core.errors import CbmError, Damaged
from cbm_core.events import Progress
from cbm_core.models.encoder import Encoder
from cbm_core.plugins.registry import find
from cbm_core.ranks import Worker
from cbm_core.storage.files import Location, atomic, local_copy
from cbm_core.storage.stages import Stage
from cbm_core.storage.tensor_files import is_whole, load_tensors, save_tensors
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.samples import Features
from cbm_shards.loading.loader import WorkersLoader

VERSION = 1
# Both are fixed, so that the features are the same whatever the run's batch size and workers.
BATCH_SIZE = 32
BATCHES_PER_PART = 8
PART_SIZE = BATCH_SIZE * BATCHES_PER_PART


class FeatureStage:
    """One split's features. They are written in parts, so that work can be shared out, and outlives a crash."""

    def __init__(
        self, encoder: Encoder, config: RunConfig, dataset: Dataset, split: str, store: Location, worker: Worker
    ) -> None:
        self.encoder, self.config, self.dataset, self.split, self.worker = encoder, config, dataset, split, worker
        inputs = {
            "version": VERSION,
            "images": dataset.split(split).images_fingerprint,
            "backbone": config.backbone.name,
            "weights": encoder.checksum(),
            "pixels": [encoder.pixel_mean.tolist(), encoder.pixel_std.tolist()],
            "image_size": config.image_size,
            "crop_fraction": config.crop_fraction,
            "bf16": encoder.precision == "bf16",
            **(
                {"fp16": True} if encoder.precision == "fp16" else {}
            ),  # only then, so that stored stages keep their keys
        }
        if plugin := find("backbone", config.backbone.name):
            inputs["plugin"] = plugin.checksum
        self.stage = Stage(store, f"features-{split}", inputs)
        self.path = self.stage.folder / "features.npy"
        self.count = dataset.split(split).images + dataset.split(split).dropped
        starts = range(0, self.count, PART_SIZE)
        self.parts = {start: self.stage.scratch / f"{start:09d}.safetensors" for start in starts}

    def features(self) -> Features:
        """The backbone's output for every image of the split, mapped from disk unless some are dropped."""
        path, ranks = self.path, self.worker.ranks
        shape = self.count, self.encoder.backbone_width

        def build() -> dict[str, Any]:
            self.compute(list(self.parts))
            return {"images": self.count, "crc32": _join(self.parts, path, shape) if ranks.leads else None}

        stored = self.stage.ensure(
            build, lambda result: _mapped(path, shape, result.get("crc32")), ranks, self.worker.emit
        )
        return stored if (kept := self.dataset.kept(self.split)) is None else stored[kept]

    @torch.no_grad()
    def compute(self, starts: Sequence[int]) -> None:
        """Write those of these parts that are still needed."""
        if not starts:  # a small split has fewer parts than there are tasks to share them
            return
        ranks, task = self.worker.ranks, f"{self.split} features"
        looks = ranks.leads and not self.stage.is_finished
        left = ranks.from_leader([start for start in starts if looks and not is_whole(self.parts[start])])
        own = left[ranks.rank :: ranks.size]
        loader = WorkersLoader(
            self.dataset.stored_samples(self.split),
            ranks.device,
            batch_size=BATCH_SIZE,
            image_size=self.config.image_size,
            crop_fraction=self.config.crop_fraction,
            threads=self.worker.decoders,
        )
        batches = loader.read(
            np.arange(first, min(first + BATCH_SIZE, self.count))
            for start in own
            for first in range(start, min(start + PART_SIZE, self.count), BATCH_SIZE)
        )
        self.encoder.eval()
        done, total = (len(starts) - len(left)) * PART_SIZE, sum(min(PART_SIZE, self.count - s) for s in starts)
        for start in own:
            outputs = []
            for batch in islice(batches, BATCHES_PER_PART):
                outputs.append(self.encoder.backbone_output(batch.image.to(ranks.device, non_blocking=True)))
                done += len(batch) * ranks.size
                self.worker.emit(Progress(task, min(done, total - 1), total))
            part = torch.cat(outputs).cpu()
            if self.encoder.precision == "fp16" and not part.isfinite().all():
                raise CbmError(f"{self.config.backbone.name} overflows in fp16. Set precision=fp32.")
            save_tensors(self.parts[start], {"features": part})
        ranks.barrier()
        self.worker.emit(Progress(task, total, total))


def _join(parts: Mapping[int, Location], path: Location, shape: tuple[int, int]) -> int:
    """Return the CRC-32 of the numbers."""
    checksum = 0
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for part in parts.values():
            file.write(content := load_tensors(part)["features"].float().numpy().tobytes())
            checksum = zlib.crc32(content, checksum)
    return checksum


def _mapped(path: Location, shape: tuple[int, int], checksum: int | None) -> Features:
    """The first release stored no checksum."""
    try:
        with local_copy(path) as copy:
            features: Features = np.lib.format.open_memmap(copy, mode="r")
    except (FileNotFoundError, ValueError, SyntaxError, TokenError) as error:  # the header is parsed as Python
        raise Damaged(f"{path} is missing or damaged: {error}.") from None
    is_as_written = features.shape == shape and features.dtype == np.float32 and features.flags.c_contiguous
    if not is_as_written or (checksum is not None and checksum != zlib.crc32(features.data)):
        raise Damaged(f"{path} is damaged: its content differs from its checksum.")
    return features


def standardise(encoder: Encoder, train: Features) -> None:
    """Give the encoder the training features' mean and spread, which are then saved with the model."""
    blocks = np.array_split(train, math.ceil(len(train) / 4096))
    mean = np.sum([block.sum(0, dtype=np.float64) for block in blocks], axis=0) / len(train)
    std = np.sqrt(np.sum([np.square(block - mean).sum(0) for block in blocks], axis=0) / len(train))
    # A unit that is all but dead in training must not be magnified when it fires on a new image.
    floor = 1e-2 * std.mean() or 1.0
    encoder.feature_mean.copy_(torch.from_numpy(mean))
    encoder.feature_std.copy_(torch.from_numpy(np.maximum(std, floor)))
