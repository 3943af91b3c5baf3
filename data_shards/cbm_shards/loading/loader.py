"""The loader: it plans the order of the images, and decodes batches in the background while the model computes."""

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
from cbm_shards.images.image_reader import ImageReader, Renderer, with_cache_if_small
from cbm_shards.loading.decoder import Decoder
from cbm_shards.loading.decoder_pools import DecoderPool, DecoderProcesses, DecoderThreads
from cbm_shards.loading.decoder_server import MemoryLayout
from cbm_shards.loading.order import stream_count
from cbm_shards.loading.prefetching import SLOTS, Prefetcher
from cbm_shards.loading.step_plan import PlannedStep, StepPlan

GEOMETRIC_STEPS = ("crop", "flip", "vflip", "rot90", "rotate", "shift")
FEWEST_PIXELS_FOR_PROCESSES = 2**22  # a smaller split is decoded many times over before a process has started


class Loader:
    """Iterates over batches of one split of a packed data set. Each `for` loop over it is the next epoch.

    A batch has `image`, of shape (B, 3, image_size, image_size), as uint8 or, for 16-bit data, uint16. Its `label`,
    `concepts` and `privileged` have one entry for each annotation row, and `owner` gives each row's image. For a
    data set of embeddings, `image` has the (B, width) vectors.

    On Linux the decoders are processes, at most 64, so they do not compete for your program's GIL. They need no `if
    __name__ == "__main__"` and no space in /dev/shm. They take about a second to start, keep running between epochs,
    and prepare the next epoch's first batches. They exit when you leave an epoch early, when you delete the loader, or
    when your program ends. If one is killed, the loader raises `CbmError`. On other systems, and for a split of under
    four million pixels, the decoders are threads. The batches are the same either way.

    Images of up to 64 pixels a side are decoded only once, if they all fit in 256 MiB. Crops of JPEGs are faster with
    libjpeg-turbo 3, which is looked for in the Python environment, in /opt/libjpeg-turbo and in the system.

    Args:
        data: The data set's folder or URL.
        split: The split to read.
        batch_size: The images in a batch, over all ranks together.
        image_size: The side of the square images.
        augment: Augmentation steps joined by hyphens, such as "crop-flip", or "none".
        seed: Fixes the order and the augmentation.
        threads: The number of decoders. By default, one for each usable core.
        shuffle: Whether to shuffle the images. By default, only the train split is shuffled.
        drop_last: Leave out a last batch that is smaller than `batch_size`.
        crop_fraction: Without a random crop, take this share of each image's centre. By default, the whole image is
            shown, padded to a square.
        antialias: How a random crop is shrunk. "fast" halves it by averaging, and then resizes it bilinearly. `True`
            averages areas at full scale. `False` only resizes bilinearly, which can skip pixels.
        streams: The most shards that are read side by side when shuffling. More streams mix a batch better.
        rank: This process's number, from 0. Each rank gets its share of every batch, which may be empty in the last
            one.
        world_size: The number of ranks.
        pin_memory: Put batches in pinned memory, for faster copies to a GPU.

    Raises:
        UserError: An argument is not valid, or the data set is missing or damaged.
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
        renderer = with_cache_if_small(self._reader, image_size, "crop" in step_names(augment))
        self._decoder = Decoder(images, renderer, self._steps, seed)
        self._epochs_differ = shuffle or augment != "none"
        self._pin_memory = pin_memory
        self._next_epoch = 0
        self._keeps_decoders = True  # between epochs
        self._gpu: torch.device | None = None
        self._idle: Prefetcher | None = None  # the decoders that were kept after the last epoch

    def __len__(self) -> int:
        return self._plan.steps

    def __iter__(self) -> Iterator[Batch]:
        self._next_epoch += 1
        return self.batches(self._next_epoch - 1)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": None}

    def batches(self, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        """Yield the batches of one `epoch`, from the step `start` on. Resuming needs only these two numbers."""
        epoch = epoch if self._epochs_differ else 0
        if (features := self._samples.features) is not None:
            for step in self._plan.epoch(epoch, start):
                stored = torch.from_numpy(features[step.samples])
                yield self._samples.annotations.batch(stored, step.samples, step.global_batch)
        elif start < len(self):
            yield from self._run_epoch(self._prefetcher_at(epoch, start))

    def _prefetcher_at(self, epoch: int, start: int) -> Prefetcher:
        """Return decoders that are working on `epoch` from step `start`. Idle ones are reused, if there are any."""
        idle: Prefetcher | None = vars(self).pop("_idle", None)  # in one step, since threads may share a loader
        self._idle = None
        plan = self._plan
        steps = plan.endless(epoch, start, self._epochs_differ) if self._keeps_decoders else plan.epoch(epoch, start)
        if idle is None or not idle.belongs_to_this_process:
            return Prefetcher(self._start_decoders(), steps)
        if not idle.is_at(epoch, start):
            idle.restart_with(steps)
        return idle

    def _run_epoch(self, prefetcher: Prefetcher) -> Iterator[Batch]:
        """Yield batches up to the end of an epoch. Each pass has separate decoders, so two passes can run at once."""
        is_kept = False
        try:
            for step, pixels in prefetcher:
                if is_kept := self._keeps_decoders and step.number == len(self) - 1:
                    self._idle = prefetcher
                yield self._make_batch(step, pixels)
                if is_kept:
                    return
        finally:
            if not is_kept:
                prefetcher.close()

    def _make_batch(self, step: PlannedStep, pixels: Tensor) -> Batch:
        """Join a step's `pixels`, (B, H, W, 3), with its annotations."""
        batch = self._samples.annotations.batch(pixels.permute(0, 3, 1, 2), step.samples, step.global_batch)
        if len(self._decoder.steps) < len(self._steps):  # the jitter is left to a GPU
            jitter = random_jitter(self._decoder.seed, step.epoch, step.samples)
            return replace(batch, jitter=torch.from_numpy(jitter).float())
        return batch

    def _start_decoders(self) -> DecoderPool:
        """Start decoder processes, or threads where the work is too small to repay the processes' start-up time."""
        images, plan = self._decoder.images, self._plan
        stored_pixels = (images.index["width"].astype(np.int64) * images.index["height"]).sum()
        is_large = max(stored_pixels, len(images) * plan.image_size**2) >= FEWEST_PIXELS_FOR_PROCESSES
        if sys.platform == "linux" and is_large and (self._keeps_decoders or self._gpu):
            layout = MemoryLayout(SLOTS, plan.largest_share, plan.image_size, images.dtype)
            return DecoderProcesses(self._decoder, self._threads, layout, self._pin_memory, self._gpu)
        return DecoderThreads(self._decoder, self._threads, self._pin_memory)


class JobLoader(Loader):
    """The loader that training and analyses use. On a GPU, it may put images on the device and leave jitter to it.

    Its decoders stop after each pass, unless they are told to keep running.

    Args:
        samples: The images and annotations to load.
        device: Where the model computes.
        renderer: Another source of pixels, such as FFCV.
        size_at: Returns the images' side, at most `image_size`, from the global step and the steps in an epoch.
        **options: As for `Loader`.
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
        self._gpu = gpu
        self._keeps_decoders = False
        self._plan = replace(self._plan, size_at=size_at, fetches=self._plan.fetches and not renderer)
        names = {step.name for step in self._steps}
        if size_at and "crop" not in names:
            renderer = renderer or self._reader  # views that are kept in memory have one size
        defers_jitter = gpu and names <= {"jitter", *GEOMETRIC_STEPS}  # jitter commutes with these steps
        steps = [step for step in self._steps if not (defers_jitter and step.name == "jitter")]
        self._decoder = replace(self._decoder, renderer=renderer or self._decoder.renderer, steps=steps)
        self._epochs_differ |= size_at is not None

    @property
    def has_fixed_rows(self) -> bool:
        """True if every image has the same number of annotation rows."""
        return not np.diff(self._samples.annotations.first_row, 2).any()

    @contextmanager
    def keep_decoders_running(self) -> Iterator[Self]:
        """Keep the decoders running during the block, so that each pass finds its first batches ready."""
        self._keeps_decoders = True
        try:
            if not self._epochs_differ and self._samples.features is None:  # otherwise the first step is unknown
                self._idle = self._prefetcher_at(0, 0)
            yield self
        finally:
            self._keeps_decoders = False
            idle = self._idle
            self._idle = None
            if idle:
                idle.close()

    def read(self, batches: Iterable[Indices]) -> Iterator[Batch]:
        """Yield a batch for each array of positions in `batches`, which may have at most `batch_size` images each."""
        steps = (PlannedStep(0, n, samples, samples, self._plan.image_size, []) for n, samples in enumerate(batches))
        yield from self._run_epoch(Prefetcher(self._start_decoders(), steps))
