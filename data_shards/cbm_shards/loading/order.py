"""Which samples each rank takes at each step, as pure functions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cbm_shards.hashed_rng import Indices, permutation, uniform

WINDOW_SHARDS = 2  # how far, in shards, a sample may move within its stream


def stream_count(most: int, shards: int, batch_size: int) -> int:
    """A stream needs a shard's worth of data, and a place in every batch."""
    return max(1, min(most, shards, batch_size))


def shuffled_order(shard_sizes: Sequence[int], streams: int, seed: int, epoch: int) -> Indices:
    """Every sample once. Position p belongs to stream p % streams."""
    sizes = np.asarray(shard_sizes, np.int64)
    total, starts = int(sizes.sum()), np.cumsum(sizes) - sizes
    line = np.concatenate(
        [
            starts[shard] + permutation(int(sizes[shard]), "within shard", seed, epoch, int(shard))
            for shard in permutation(len(sizes), "shards", seed, epoch)
        ]
    )
    order = np.empty(total, np.int64)
    for stream, samples in enumerate(np.array_split(line, streams)):
        delay = uniform("window", seed, epoch, samples) * WINDOW_SHARDS * sizes.max()
        order[stream::streams] = samples[np.argsort(np.arange(len(samples)) + delay, kind="stable")]
    return order


@dataclass(frozen=True)
class EpochPlan:
    order: Indices
    batch_size: int
    streams: int = 1

    def global_batch(self, step: int) -> Indices:
        """The step's samples, grouped by stream."""
        positions = np.arange(step * self.batch_size, min((step + 1) * self.batch_size, len(self.order)))
        return self.order[positions[np.argsort(positions % self.streams, kind="stable")]]


def share(global_batch: Indices, rank: int, world_size: int) -> Indices:
    """A rank's run of neighbouring streams. Earlier ranks get the odd samples, so rank 0 is never empty."""
    each, odd = divmod(len(global_batch), world_size)
    start = rank * each + min(rank, odd)
    return global_batch[start : start + each + (rank < odd)]
