"""The loader: planned order, reads by offset, and decoding on threads while the model computes."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast, get_args

import numpy as np
import torch

from cbm_core.batch import Batch
from cbm_core.config import Augment, default_crop_fraction
from cbm_core.errors import UserError, check_choice
from cbm_core.files import PathLike
from cbm_shards.augment import Views, plan_views
from cbm_shards.dataset import Dataset
from cbm_shards.decoding import Pixels
from cbm_shards.draws import Indices
from cbm_shards.image_reader import ImageReader, Renderer, keeping_small_images
from cbm_shards.order import EpochPlan, share, shuffled_order, stream_count
from cbm_shards.parallel import run_ahead, usable_cores
from cbm_shards.samples import Samples
from cbm_shards.shard_files import RemoteShardFile

BATCHES_AHEAD = 3
STEPS_FETCHED_AHEAD = 200
PIXELS_AT_ONCE = 2**17  # about what a core's cache holds
Job = tuple[Batch, list[Callable[[], None]]]


class Loader:
    """Batches of one split of a packed data set. Each `for` over it is the next epoch.

    `batch_size` is global: each of `world_size` ranks gets its share of every batch, which in the last
    batch may be empty. Only the train split is shuffled, unless `shuffle` says otherwise.
    """

    def __init__(
        self,
        data: PathLike | Samples,
        split: str = "train",
        *,
        batch_size: int = 64,
        image_size: int = 224,
        augment: str = "none",
        seed: int = 0,
        threads: int | None = None,
        shuffle: bool | None = None,
        drop_last: bool = False,
        crop_fraction: float | None = None,
        antialias: bool = False,
        streams: int = 64,
        rank: int = 0,
        world_size: int = 1,
        pin_memory: bool = False,
    ) -> None:
        check_choice("augment", augment, get_args(Augment))
        self._threads = usable_cores() if threads is None else threads
        crop_fraction = default_crop_fraction(augment) if crop_fraction is None else crop_fraction
        sizes = {"batch_size": batch_size, "image_size": image_size, "threads": self._threads, "streams": streams}
        for name, size in sizes.items():
            if size < 1:
                raise UserError(f"{name} must be at least 1, not {size}.")
        if not 0 <= rank < world_size:
            raise UserError(f"rank {rank} is not one of {world_size} ranks, which count from 0.")
        if not 0 < crop_fraction <= 1:
            raise UserError(f"crop_fraction must be above 0 and at most 1, not {crop_fraction}.")

        self._samples = data if isinstance(data, Samples) else Dataset(data).samples(split)
        self._shard_sizes = np.bincount(self._samples.index["shard"]).tolist()
        reader = ImageReader(self._samples, crop_fraction, antialias)
        self._renderer = keeping_small_images(reader, image_size, "crop" in augment)
        self._reads_shards, self._jitters = self._samples.features is None, True
        self._dtype = torch.uint16 if self._samples.bit_depth == 16 else torch.uint8
        self._batch_size, self._image_size, self._augment = batch_size, image_size, cast(Augment, augment)
        self._seed, self._rank, self._world_size, self._pin_memory = seed, rank, world_size, pin_memory
        self._shuffle = split == "train" if shuffle is None else shuffle
        self._streams = stream_count(streams, len(self._shard_sizes), batch_size)
        self._next_epoch = 0

        images = len(self._samples.index)
        self._steps = images // batch_size if drop_last else math.ceil(images / batch_size)
        if not self._steps:
            raise UserError(f"drop_last leaves nothing: batch_size is {batch_size}, and {split} has {images} images.")

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Batch]:
        self._next_epoch += 1
        return self.batches(self._next_epoch - 1)

    def batches(self, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        """The epoch's batches from step `start` on. These two numbers are all the state there is."""
        if self._shuffle:
            order = shuffled_order(self._shard_sizes, self._streams, self._seed, epoch)
            plan = EpochPlan(order, self._batch_size, self._streams)
        else:
            plan = EpochPlan(np.arange(len(self._samples.index)), self._batch_size)
        is_remote = self._reads_shards and isinstance(self._samples.shards[0], RemoteShardFile)
        steps = self._fetching_ahead(plan, start) if is_remote else range(start, self._steps)
        return self._load(map(plan.global_batch, steps), epoch)

    def _fetching_ahead(self, plan: EpochPlan, start: int) -> Iterator[int]:
        for ahead in range(start, self._steps + STEPS_FETCHED_AHEAD):
            if ahead < self._steps:
                own = share(plan.global_batch(ahead), self._rank, self._world_size)
                for shard in np.unique(self._samples.index["shard"][own]):
                    self._samples.shards[shard].expect()
            if ahead - STEPS_FETCHED_AHEAD >= start:
                yield ahead - STEPS_FETCHED_AHEAD

    def _load(self, global_batches: Iterable[Indices], epoch: int) -> Iterator[Batch]:
        if (features := self._samples.features) is not None:
            for global_batch in global_batches:
                samples = share(global_batch, self._rank, self._world_size)
                yield self._samples.annotations.batch(torch.from_numpy(features[samples]), samples, global_batch)
            return
        jobs = (self._job(global_batch, epoch) for global_batch in global_batches)
        for batch, _ in run_ahead(jobs, self._threads, BATCHES_AHEAD):
            yield batch

    def _job(self, global_batch: Indices, epoch: int) -> Job:
        """A batch whose pixels are still to come, and the tasks that fill them in."""
        samples, size = share(global_batch, self._rank, self._world_size), self._image_size
        views = plan_views(self._augment, size, self._seed, epoch, samples, self._samples)
        # A new buffer every time, so that callers may keep a batch.
        pixels = torch.empty(len(samples), size, size, 3, dtype=self._dtype, pin_memory=self._pin_memory)
        batch = self._samples.annotations.batch(pixels.permute(0, 3, 1, 2), samples, global_batch)
        if views.jitter is not None and not self._jitters:
            batch, views = replace(batch, jitter=torch.from_numpy(views.jitter).float()), views._replace(jitter=None)
        each = max(1, math.ceil(len(samples) / self._threads))
        parts = [slice(start, start + each) for start in range(0, len(samples), each)]
        return batch, [partial(self._render, samples[part], views.part(part), pixels.numpy()[part]) for part in parts]

    def _render(self, samples: Indices, views: Views, out: Pixels) -> None:
        each = max(1, PIXELS_AT_ONCE // self._image_size**2)
        for part in (slice(start, start + each) for start in range(0, len(samples), each)):
            own = views.part(part)
            self._renderer.render(samples[part], own.crops, out[part])
            own.finish(out[part])


class WorkersLoader(Loader):
    """A worker may bring another source of pixels, and leaves colour jitter to a GPU."""

    def __init__(self, samples: Samples, renderer: Renderer | None, for_gpu: bool, **options: Any) -> None:
        super().__init__(samples, pin_memory=for_gpu, **options)
        self._jitters = not for_gpu
        if renderer:
            self._renderer, self._reads_shards = renderer, False


class ChosenSamples(Loader):
    """For jobs that divide the work themselves."""

    def read(self, batches: Iterable[Indices]) -> Iterator[Batch]:
        return self._load(batches, epoch=0)
