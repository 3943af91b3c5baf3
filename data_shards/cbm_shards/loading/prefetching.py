"""Keeps a pool of decoders some batches ahead of the caller."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Self

from torch import Tensor

from cbm_core.errors import CbmError
from cbm_shards.loading.decoder_pools import DecoderPool
from cbm_shards.loading.step_plan import Step

BATCHES_AHEAD = 3
SLOTS = BATCHES_AHEAD + 1  # a GPU may still be reading the batch before them


class Prefetcher:
    def __init__(self, pool: DecoderPool, steps: Iterator[Step]) -> None:
        self._pool, self._process = pool, os.getpid()
        self._under_way: deque[Step] = deque()
        self.turn_to(steps)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Step, Tensor]:
        if not self._under_way:
            raise StopIteration
        loaded = self._under_way.popleft(), self._pool.collect()
        self._submit()
        return loaded

    @property
    def is_ours(self) -> bool:
        """Not in a fork of the process that started the decoders."""
        return self._process == os.getpid()

    def is_at(self, epoch: int, number: int) -> bool:
        return (self._under_way[0].epoch, self._under_way[0].number) == (epoch, number)

    def turn_to(self, steps: Iterator[Step]) -> None:
        while self._under_way:
            self._under_way.popleft()
            with suppress(CbmError, OSError):  # nobody asked for these batches
                self._pool.collect()
        self._steps = steps
        self._submit()

    def close(self) -> None:
        self._pool.close()

    def _submit(self) -> None:
        for step in islice(self._steps, BATCHES_AHEAD - len(self._under_way)):
            self._pool.expect(step.shards_due)
            self._pool.submit(step.samples, step.epoch, step.size)
            self._under_way.append(step)
