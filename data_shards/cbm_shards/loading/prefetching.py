"""Keep a pool of decoders a few batches ahead of the caller."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Self

from torch import Tensor

from cbm_core.errors import CbmError
from cbm_shards.loading.decoder_pools import DecoderPool
from cbm_shards.loading.step_plan import PlannedStep

BATCHES_AHEAD = 3
SLOTS = BATCHES_AHEAD + 1  # a GPU may still be reading the batch before them


class Prefetcher:
    """Iterates over `steps` and their pixels, while the `pool` already decodes the following steps."""

    def __init__(self, pool: DecoderPool, steps: Iterator[PlannedStep]) -> None:
        self._pool = pool
        self._process = os.getpid()
        self._in_progress: deque[PlannedStep] = deque()
        self.restart_with(steps)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[PlannedStep, Tensor]:
        if not self._in_progress:
            raise StopIteration
        loaded = self._in_progress.popleft(), self._pool.collect()
        self._submit()
        return loaded

    @property
    def belongs_to_this_process(self) -> bool:
        """False in a fork of the process that started the decoders."""
        return self._process == os.getpid()

    def is_at(self, epoch: int, number: int) -> bool:
        """Return True if the next batch is step `number` of `epoch`."""
        return (self._in_progress[0].epoch, self._in_progress[0].number) == (epoch, number)

    def restart_with(self, steps: Iterator[PlannedStep]) -> None:
        """Discard the batches in progress, and start decoding `steps` instead."""
        while self._in_progress:
            self._in_progress.popleft()
            with suppress(CbmError, OSError):  # nobody asked for these batches
                self._pool.collect()
        self._steps = steps
        self._submit()

    def close(self) -> None:
        """Stop the decoders."""
        self._pool.close()

    def _submit(self) -> None:
        """Submit further steps until BATCHES_AHEAD are in progress."""
        for step in islice(self._steps, BATCHES_AHEAD - len(self._in_progress)):
            self._pool.prefetch(step.shards_due)
            self._pool.submit(step.samples, step.epoch, step.size)
            self._in_progress.append(step)
