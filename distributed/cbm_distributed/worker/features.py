"""The stage that passes each image through a frozen backbone once."""

import math
import time
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cbm_core.config import RunConfig
from cbm_core.errors import Damaged
from cbm_core.events import Notice, Progress
from cbm_core.models.embedding_encoder import EmbeddingEncoder
from cbm_core.models.encoder import Encoder
from cbm_core.plugins.registry import find_plugin
from cbm_core.ranks import Worker
from cbm_core.storage.feature_files import (
    JOINED,
    PARTS,
    FinishedFeatures,
    JoinedFile,
    checksum_of_numbers,
    describe_parts,
    list_parts,
    part_path,
    select_rows,
)
from cbm_core.storage.feature_writer import FeatureWriter
from cbm_core.storage.files import Location, atomic_write, temporary_file
from cbm_core.storage.stages import Stage
from cbm_distributed.worker.timing import describe_duration
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.samples import Features
from cbm_shards.loading.loader import JobLoader

VERSION = 1
BATCH_SIZE = 32  # fixed, so that the features are the same whatever the run's batch size and workers
BLOCK_SIZE = 8 * BATCH_SIZE  # work is divided, and resumed, in blocks of this many images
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
        self.count = dataset.split(split).images + dataset.split(split).dropped
        self.shape = self.count, encoder.backbone_width
        self.blocks = range(
            0, 0 if dataset.manifest.columns.embedding else self.count, BLOCK_SIZE
        )  # their first images
        self._parts_folder = self.stage.scratch if isinstance(store, Path) else self.stage.folder / PARTS

    def features(self) -> Features:
        """Return the features, of shape (images, backbone width), after computing any that are not stored.

        The array is mapped from a local file. A data set of embeddings holds its features itself.
        """
        if (vectors := self.dataset.samples(self.split).features) is not None:
            return vectors
        return select_rows(self.ensure()[1], self.dataset.kept(self.split))

    def ensure(self) -> tuple[FinishedFeatures, Features]:
        """Finish the stage if needed. Return where it is stored, and its features, with those of dropped images."""
        built: Features | None = None

        def build() -> dict[str, Any]:
            nonlocal built
            folder = self.stage.folder
            result, built = self._build_in_folder(folder) if isinstance(folder, Path) else self._build_in_bucket()
            return result

        def read(result: dict[str, Any]) -> tuple[FinishedFeatures, Features]:
            finished = FinishedFeatures(self.stage.folder, self.shape, result)
            return finished, finished.read() if built is None else built

        return self.stage.ensure(build, read, self.worker.ranks, self.worker.emit)

    def compute(self, blocks: Sequence[int]) -> None:
        """Store the features of the `blocks`, given by their first images, unless they are stored already."""
        ranks = self.worker.ranks
        if blocks and not ranks.from_leader(ranks.is_leader and self.stage.is_finished):
            self._compute_missing(blocks, None)

    def _build_in_bucket(self) -> tuple[dict[str, Any], Features]:
        """Compute what is missing. Return the stage's result and the features. Each rank joins the parts."""
        with temporary_file(JOINED) as path:
            parts = self._complete(joined := JoinedFile(path, self.shape))
            return {"images": self.count, **describe_parts(parts)}, joined.mapped()

    def _build_in_folder(self, folder: Path) -> tuple[dict[str, Any], Features | None]:
        """Compute what is missing. The leader joins the parts, and returns the stage's result and the features."""
        if not self.worker.ranks.is_leader:
            self._complete(None)
            return {}, None
        unfinished = folder / self.stage.scratch.name / JOINED
        for abandoned in unfinished.parent.glob(f".{JOINED}.*"):  # by a process that was killed
            abandoned.unlink()
        with atomic_write(unfinished) as path:
            self._complete(joined := JoinedFile(path, self.shape))
            features = joined.mapped()
            checksum = checksum_of_numbers(path, features.nbytes)
        unfinished.replace(folder / JOINED)
        return {"images": self.count, "crc32": checksum}, features

    def _complete(self, joined: JoinedFile | None) -> list[range]:
        """Compute the parts that are missing or damaged, and fill all into any `joined` file. Return all the parts."""
        ranks = self.worker.ranks
        for _ in range(2):
            parts = self._compute_missing(self.blocks, joined)
            faults_here = joined.fill_from(self._parts_folder, parts) if joined else {}
            faults = {images: fault for found in ranks.gather(faults_here) for images, fault in found.items()}
            if not faults:
                return parts
            if ranks.is_leader:
                for images in faults:
                    part_path(self._parts_folder, images).unlink(missing_ok=True)
        raise Damaged(next(iter(faults.values())))

    def _compute_missing(self, blocks: Sequence[int], joined: JoinedFile | None) -> list[range]:
        """Compute those `blocks` that no part holds. Return the images of all parts, old and new, in order.

        Each rank takes neighbouring blocks, so that it writes large parts, and reads only its share of the shards.
        """
        ranks = self.worker.ranks
        stored = ranks.from_leader(list_parts(self._parts_folder) if ranks.is_leader else [])
        stored_blocks = {start for images in stored for start in images[::BLOCK_SIZE]}
        missing = [start for start in blocks if start not in stored_blocks]
        for_this_rank = np.array_split(missing, ranks.size)[ranks.rank].tolist()
        total = self._count_images(blocks)
        overflow = f"{self.config.backbone.name} overflows in fp16. Set precision=fp32."
        with FeatureWriter(
            self._parts_folder, joined, overflow if self.encoder.precision == "fp16" else None
        ) as writer:
            if for_this_rank:
                self._run_backbone(for_this_rank, writer, total - self._count_images(missing), total)
        parts = [*stored, *chain.from_iterable(ranks.gather(writer.written))]
        self.worker.emit(Progress(f"{self.split} features", total, total))
        return sorted(parts, key=lambda images: images.start)

    def _count_images(self, blocks: Sequence[int]) -> int:
        return sum(min(BLOCK_SIZE, self.count - start) for start in blocks)

    @torch.no_grad()
    def _run_backbone(self, blocks: list[int], writer: FeatureWriter, done: int, total: int) -> None:
        """Give `writer` the features of `blocks`. For the progress, `done` of `total` images are stored already."""
        ranks = self.worker.ranks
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
            for start in blocks
            for first in range(start, min(start + BLOCK_SIZE, self.count), BATCH_SIZE)
        )
        self.encoder.eval()
        for start in blocks:
            outputs = []
            times = []
            for batch in islice(batches, BLOCK_SIZE // BATCH_SIZE):
                outputs.append(self.encoder.backbone_output(batch.image.to(ranks.device, non_blocking=True)))
                done += len(batch) * ranks.size
                self.worker.emit(Progress(f"{self.split} features", min(done, total - 1), total))
                times.append(time.monotonic())
            features = torch.cat(outputs)
            if self.split == "train" and start == blocks[0] and len(times) > 1:
                features = features.cpu()  # waits for a GPU, this once
                seconds = time.monotonic() - times[0]  # without the first batch, which waits for the decoders to start
                self._announce_time(ranks.size * (len(features) - BATCH_SIZE) / seconds, done)
            writer.add(start, features)

    def _announce_time(self, images_per_second: float, done: int) -> None:
        """Say how long the rest of all splits should take after `done` images, unless that is brief."""
        left = sum(split.images for split in self.dataset.manifest.stored_splits.values()) - done
        if (seconds := left / images_per_second) > SECONDS_WORTH_ANNOUNCING:
            rate = f"The backbone reads {images_per_second:,.0f} images a second"
            self.worker.emit(Notice(f"{rate}, so the other {left:,} should take {describe_duration(seconds)}."))


def fit_feature_statistics(encoder: Encoder, train: Features) -> None:
    """Store the mean and standard deviation of the features `train`, of shape (images, width), in `encoder`."""
    blocks = np.array_split(train, math.ceil(len(train) / 4096))
    mean = np.sum([block.sum(0, dtype=np.float64) for block in blocks], axis=0) / len(train)
    std = np.sqrt(np.sum([np.square(block - mean).sum(0) for block in blocks], axis=0) / len(train))
    # A feature that hardly varies in training must not be magnified when a new image activates it.
    floor = 1e-2 * std.mean() or 1.0
    if isinstance(encoder, EmbeddingEncoder):  # a table's columns have units of their own, such as years and dollars
        floor = np.where(std > 1e-6 * np.abs(mean), 0, np.maximum(np.abs(mean), 1))
    encoder.feature_mean.copy_(torch.from_numpy(mean))
    encoder.feature_std.copy_(torch.from_numpy(np.maximum(std, floor)))
