"""What one rank loads at each step: its samples, their size, and the shards to fetch for later steps."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbm_shards.hashed_rng import Indices
from cbm_shards.loading.order import EpochPlan, rank_share, shuffled_order

STEPS_FETCHED_AHEAD = 200


class PlannedStep(NamedTuple):
    """What one rank loads at one step."""

    epoch: int
    number: int  # within the epoch
    samples: Indices  # this rank's share
    global_batch: Indices
    size: int  # of its images
    shards_due: list[int]  # the shards to start downloading now, for later steps


@dataclass(frozen=True)
class StepPlan:
    """The settings that determine every step of one rank."""

    shard_of: NDArray[np.int32]  # each sample's shard
    steps: int  # in an epoch
    batch_size: int
    image_size: int
    streams: int | None  # None for the stored order
    seed: int
    rank: int
    world_size: int
    fetches: bool  # whether the shards are remote
    size_at: Callable[[int, int], int] | None = None  # the images' side, from the global step and an epoch's steps

    @property
    def largest_share(self) -> int:
        """The most images that a rank loads in one step."""
        return math.ceil(min(self.batch_size, len(self.shard_of)) / self.world_size)

    def epoch(self, epoch: int, start: int) -> Iterator[PlannedStep]:
        """Yield the steps of `epoch`, from the step `start` on."""
        if self.streams:
            order = shuffled_order(np.bincount(self.shard_of).tolist(), self.streams, self.seed, epoch)
            plan = EpochPlan(order, self.batch_size, self.streams)
        else:
            plan = EpochPlan(np.arange(len(self.shard_of)), self.batch_size)
        for number in range(start, self.steps):
            global_batch = plan.global_batch(number)
            horizon = number + STEPS_FETCHED_AHEAD
            first_due = start if number == start else horizon
            due = range(first_due, min(horizon + 1, self.steps)) if self.fetches else ()
            shards = dict.fromkeys(int(s) for step in due for s in self.shard_of[self._share(plan.global_batch(step))])
            size = self.size_at(epoch * self.steps + number, self.steps) if self.size_at else self.image_size
            yield PlannedStep(epoch, number, self._share(global_batch), global_batch, size, list(shards))

    def endless(self, epoch: int, start: int, epochs_differ: bool) -> Iterator[PlannedStep]:
        """Yield the steps of `epoch` from `start`, and then of all later epochs. Unless `epochs_differ`, repeat it."""
        yield from self.epoch(epoch, start)
        for later in count(epoch + 1) if epochs_differ else repeat(epoch):
            yield from self.epoch(later, 0)

    def _share(self, global_batch: Indices) -> Indices:
        """Return this rank's part of `global_batch`."""
        return rank_share(global_batch, self.rank, self.world_size)
