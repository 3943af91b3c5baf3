"""The loader: planned order, reads by offset, and decoding elsewhere while the model computes."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cbm_core.augmentations import parse_steps, step_names
from cbm_core.batch import Batch
from cbm_core.config import Antialias
from cbm_core.errors import UserError
from cbm_core.machine import usable_cores
from cbm_core.storage.files import PathLike
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.samples import Samples
from cbm_shards.format.shard_files import RemoteShardFile
from cbm_shards.hashed_rng import Indices
from cbm_shards.images.augment import random_jitter
from cbm_shards.images.image_reader import ImageReader, Renderer, keeping_small_images
from cbm_shards.loading.decoder import Decoder
from cbm_shards.loading.decoder_pools import DecoderPool, DecoderProcesses, DecoderThreads
from cbm_shards.loading.decoder_server import Layout
from cbm_shards.loading.order import stream_count
from cbm_shards.loading.prefetching import SLOTS, Prefetcher
from cbm_shards.loading.step_plan import Step, StepPlan

GEOMETRIC_STEPS = ("crop", "flip", "vflip", "rot90", "rotate", "shift")
FEWEST_PIXELS_FOR_PROCESSES = 2**22  # a smaller split is decoded many times over before a process has started


class Loader:
    """Batches of one split of a packed data set. Each `for` over it is the next epoch.

    `batch_size` is global: each of `world_size` ranks gets its share of every batch, which in the last
    batch may be empty. Only the train split is shuffled, unless `shuffle` says otherwise.

    Without a random crop in `augment`, each image is shown whole and padded to a square, or with `crop_fraction` its
    centre is taken.

    `threads` is the number of decoders. After a whole epoch they go on to the next one's first batches. They end when
    an epoch is left unfinished, or with the loader.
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
        antialias: Antialias = "fast",
        streams: int = 64,
        rank: int = 0,
        world_size: int = 1,
        pin_memory: bool = False,
    ) -> None:
        self._steps = parse_steps(augment)
        if antialias not in ("fast", True, False, None):
            raise UserError(f"antialias must be 'fast', True or False, not {antialias!r}.")
        self._threads = usable_cores() if threads is None else threads
        sizes = {"batch_size": batch_size, "image_size": image_size, "threads": self._threads, "streams": streams}
        for name, size in sizes.items():
            if size < 1:
                raise UserError(f"{name} must be at least 1, not {size}.")
        if not 0 <= rank < world_size:
            raise UserError(f"rank {rank} is not one of {world_size} ranks, which count from 0.")
        if crop_fraction is not None and not 0 < crop_fraction <= 1:
            raise UserError(f"crop_fraction must be above 0 and at most 1, not {crop_fraction}.")

        self._samples = data if isinstance(data, Samples) else Dataset(data).samples(split)
        images = self._samples.without_annotations()
        if "randaugment" in step_names(augment) and images.bit_depth > 8:
            raise UserError("randaugment works on 8-bit images, and these have 16 bits. Leave it out of augment.")
        steps = len(images) // batch_size if drop_last else math.ceil(len(images) / batch_size)
        if not steps:
            text = f"batch_size is {batch_size}, and {split} has {len(images)} images"
            raise UserError(f"drop_last leaves nothing: {text}.")
        shuffle = split == "train" if shuffle is None else shuffle
        self._plan = StepPlan(
            images.index["shard"],
            steps,
            batch_size,
            image_size,
            streams=stream_count(streams, int(images.index["shard"].max()) + 1, batch_size) if shuffle else None,
            seed=seed,
            rank=rank,
            world_size=world_size,
            fetches=self._samples.features is None and isinstance(images.shards[0], RemoteShardFile),
        )
        self._reader = ImageReader(images, crop_fraction, antialias if antialias == "fast" else bool(antialias))
        renderer = keeping_small_images(self._reader, image_size, "crop" in step_names(augment))
        self._decoder = Decoder(images, renderer, self._steps, seed)
        self._epochs_differ = shuffle or augment != "none"
        self._pin_memory, self._next_epoch, self._keeps_decoders = pin_memory, 0, True
        self._gpu: torch.device | None = None
        self._idle: Prefetcher | None = None  # between epochs

    def __len__(self) -> int:
        return self._plan.steps

    def __iter__(self) -> Iterator[Batch]:
        self._next_epoch += 1
        return self.batches(self._next_epoch - 1)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": None}

    def batches(self, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        """The epoch's batches from step `start` on. These two numbers are all the state there is."""
        epoch = epoch if self._epochs_differ else 0
        if (features := self._samples.features) is not None:
            for step in self._plan.epoch(epoch, start):
                stored = torch.from_numpy(features[step.samples])
                yield self._samples.annotations.batch(stored, step.samples, step.global_batch)
        elif start < len(self):
            yield from self._load(self._prefetcher_at(epoch, start))

    def _prefetcher_at(self, epoch: int, start: int) -> Prefetcher:
        idle: Prefetcher | None = vars(self).pop("_idle", None)  # in one step, since threads may share a loader
        self._idle = None
        plan = self._plan
        steps = plan.endless(epoch, start, self._epochs_differ) if self._keeps_decoders else plan.epoch(epoch, start)
        if idle is None or not idle.is_ours:
            return Prefetcher(self._start_decoders(), steps)
        if not idle.is_at(epoch, start):
            idle.turn_to(steps)
        return idle

    def _load(self, prefetcher: Prefetcher) -> Iterator[Batch]:
        """Up to the end of an epoch. A pass has its decoders to itself, so two can be under way at once."""
        is_kept = False
        try:
            for step, pixels in prefetcher:
                if is_kept := self._keeps_decoders and step.number == len(self) - 1:
                    self._idle = prefetcher
                yield self._batch(step, pixels)
                if is_kept:
                    return
        finally:
            if not is_kept:
                prefetcher.close()

    def _batch(self, step: Step, pixels: Tensor) -> Batch:
        batch = self._samples.annotations.batch(pixels.permute(0, 3, 1, 2), step.samples, step.global_batch)
        if len(self._decoder.steps) < len(self._steps):  # the jitter is left to a GPU
            jitter = random_jitter(self._decoder.seed, step.epoch, step.samples)
            return replace(batch, jitter=torch.from_numpy(jitter).float())
        return batch

    def _start_decoders(self) -> DecoderPool:
        """Processes take about half a second to start, which one pass on a CPU would not win back."""
        images, plan = self._decoder.images, self._plan
        stored_pixels = (images.index["width"].astype(np.int64) * images.index["height"]).sum()
        is_large = max(stored_pixels, len(images) * plan.image_size**2) >= FEWEST_PIXELS_FOR_PROCESSES
        if sys.platform == "linux" and is_large and (self._keeps_decoders or self._gpu):
            layout = Layout(SLOTS, plan.largest_share, plan.image_size, images.dtype)
            return DecoderProcesses(self._decoder, self._threads, layout, self._pin_memory, self._gpu)
        return DecoderThreads(self._decoder, self._threads, self._pin_memory)


class WorkersLoader(Loader):
    """A job's loader. For a GPU it may give images that are on the device already, and leaves colour jitter to it.

    `renderer` is another source of pixels. `size_at` gives the images' size, up to `image_size`, from the step and the
    steps of an epoch.
    """

    def __init__(
        self,
        samples: Samples,
        device: torch.device,
        renderer: Renderer | None = None,
        size_at: Callable[[int, int], int] | None = None,
        **options: Any,
    ) -> None:
        gpu = device if device.type == "cuda" else None
        super().__init__(samples, pin_memory=gpu is not None, **options)
        self._gpu, self._keeps_decoders = gpu, False
        self._plan = replace(self._plan, size_at=size_at, fetches=self._plan.fetches and not renderer)
        names = {step.name for step in self._steps}
        if size_at and "crop" not in names:
            renderer = renderer or self._reader  # views that are kept in memory have one size
        defers_jitter = gpu and names <= {"jitter", *GEOMETRIC_STEPS}  # it then makes no difference when it is done
        steps = [step for step in self._steps if not (defers_jitter and step.name == "jitter")]
        self._decoder = replace(self._decoder, renderer=renderer or self._decoder.renderer, steps=steps)
        self._epochs_differ |= size_at is not None

    @property
    def has_fixed_rows(self) -> bool:
        return not np.diff(self._samples.annotations.first_row, 2).any()

    @contextmanager
    def kept_ready(self) -> Iterator[Self]:
        """For many passes: the decoders stay, and each pass finds its first batches waiting."""
        self._keeps_decoders = True
        try:
            if not self._epochs_differ and self._samples.features is None:  # or we do not know where it will start
                self._idle = self._prefetcher_at(0, 0)
            yield self
        finally:
            self._keeps_decoders, idle, self._idle = False, self._idle, None
            if idle:
                idle.close()

    def read(self, batches: Iterable[Indices]) -> Iterator[Batch]:
        """For jobs that divide the work themselves, into batches of at most `batch_size`."""
        steps = (Step(0, n, samples, samples, self._plan.image_size, []) for n, samples in enumerate(batches))
        yield from self._load(Prefetcher(self._start_decoders(), steps))
