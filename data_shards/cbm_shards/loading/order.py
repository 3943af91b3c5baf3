"""The order of an epoch, and which samples each rank takes at each step, as pure functions.

The shuffled shards are divided into *streams*, and a batch takes samples from every stream. Batches are then well
mixed, although each rank reads from only a few shards at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cbm_shards.hashed_rng import Indices, permutation, uniform

WINDOW_SHARDS = 2  # how far, in shards, a sample may move within its stream


def stream_count(most: int, shards: int, batch_size: int) -> int:
    """Return how many streams to use: at most `most`, and no more than the `shards` or the `batch_size`."""
    return max(1, min(most, shards, batch_size))


def shuffled_order(shard_sizes: Sequence[int], streams: int, seed: int, epoch: int) -> Indices:
    """Return the positions of all samples, in the random order of one epoch.

    Args:
        shard_sizes: The number of samples in each shard.
        streams: The number of streams. Entry p of the result belongs to stream p % streams.
        seed: The run's seed.
        epoch: The epoch's number.
    """
    sizes = np.asarray(shard_sizes, np.int64)
    total = int(sizes.sum())
    starts = np.cumsum(sizes) - sizes
    by_shard = np.concatenate(
        [
            starts[shard] + permutation(int(sizes[shard]), "within shard", seed, epoch, int(shard))
            for shard in permutation(len(sizes), "shards", seed, epoch)
        ]
    )
    order = np.empty(total, np.int64)
    for stream, samples in enumerate(np.array_split(by_shard, streams)):
        delay = uniform("window", seed, epoch, samples) * WINDOW_SHARDS * sizes.max()
        order[stream::streams] = samples[np.argsort(np.arange(len(samples)) + delay, kind="stable")]
    return order


@dataclass(frozen=True)
class EpochPlan:
    """An epoch's order of samples, cut into global batches."""

    order: Indices
    batch_size: int
    streams: int = 1

    def global_batch(self, step: int) -> Indices:
        """Return the samples that all ranks together load at `step`, grouped by stream."""
        positions = np.arange(step * self.batch_size, min((step + 1) * self.batch_size, len(self.order)))
        return self.order[positions[np.argsort(positions % self.streams, kind="stable")]]


def rank_share(global_batch: Indices, rank: int, world_size: int) -> Indices:
    """Return the part of `global_batch` that one `rank` of `world_size` loads: a run of neighbouring streams.

    If the batch does not divide evenly, the first ranks get one sample more, so rank 0 always has some.
    """
    size, remainder = divmod(len(global_batch), world_size)
    start = rank * size + min(rank, remainder)
    return global_batch[start : start + size + (rank < remainder)]
