"""What one rank loads at each step: its samples, their size, and the shards to fetch for later steps."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbm_shards.hashed_rng import Indices
from cbm_shards.loading.order import EpochPlan, share, shuffled_order

STEPS_FETCHED_AHEAD = 200


class Step(NamedTuple):
    epoch: int
    number: int  # within the epoch
    samples: Indices  # this rank's share
    global_batch: Indices
    size: int  # of its images
    shards_due: list[int]


@dataclass(frozen=True)
class StepPlan:
    shard_of: NDArray[np.int32]  # each sample
    steps: int  # in an epoch
    batch_size: int
    image_size: int
    streams: int | None  # None for the stored order
    seed: int
    rank: int
    world_size: int
    fetches: bool  # whether the shards are remote
    size_at: Callable[[int, int], int] | None = None

    @property
    def largest_share(self) -> int:
        return math.ceil(min(self.batch_size, len(self.shard_of)) / self.world_size)

    def epoch(self, epoch: int, start: int) -> Iterator[Step]:
        if self.streams:
            order = shuffled_order(np.bincount(self.shard_of).tolist(), self.streams, self.seed, epoch)
            plan = EpochPlan(order, self.batch_size, self.streams)
        else:
            plan = EpochPlan(np.arange(len(self.shard_of)), self.batch_size)
        for number in range(start, self.steps):
            global_batch, horizon = plan.global_batch(number), number + STEPS_FETCHED_AHEAD
            due = range(start if number == start else horizon, min(horizon + 1, self.steps)) if self.fetches else ()
            shards = dict.fromkeys(int(s) for step in due for s in self.shard_of[self._own(plan.global_batch(step))])
            size = self.size_at(epoch * self.steps + number, self.steps) if self.size_at else self.image_size
            yield Step(epoch, number, self._own(global_batch), global_batch, size, list(shards))

    def endless(self, epoch: int, start: int, epochs_differ: bool) -> Iterator[Step]:
        yield from self.epoch(epoch, start)
        for later in count(epoch + 1) if epochs_differ else repeat(epoch):
            yield from self.epoch(later, 0)

    def _own(self, global_batch: Indices) -> Indices:
        return share(global_batch, self.rank, self.world_size)
