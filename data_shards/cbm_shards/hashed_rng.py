"""Random numbers computed as a hash of their purpose and their keys, such as the seed, epoch and sample.

No generator state is involved, so a draw is the same in any order, on any worker, under any NumPy.
"""

import zlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

Indices = NDArray[np.int64]
Reals = NDArray[np.float64]


def uniform(purpose: str, *keys: ArrayLike) -> Reals:
    """Values in [0, 1), one for each combination of the broadcast integer keys."""
    state = np.array([zlib.crc32(purpose.encode())], np.uint64)
    for key in keys:  # one round of SplitMix64 each
        state = (state ^ np.asarray(key).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return (state >> np.uint64(11)) * 2.0**-53


def permutation(count: int, purpose: str, *keys: int) -> Indices:
    return np.argsort(uniform(purpose, *keys, np.arange(count)), kind="stable")
