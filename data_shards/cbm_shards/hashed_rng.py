"""Random numbers that are computed as a hash of their purpose and of keys such as the seed, epoch and sample.

There is no generator state, so a draw is the same in any order, on any worker and with any version of NumPy.
"""

import zlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

Indices = NDArray[np.int64]
Reals = NDArray[np.float64]


def uniform(purpose: str, *keys: ArrayLike) -> Reals:
    """Return uniform random values in [0, 1), one for each element of the broadcast integer `keys`.

    `purpose` names what the values are for. Different purposes give independent values for the same keys.
    """
    state = np.array([zlib.crc32(purpose.encode())], np.uint64)
    for key in keys:  # one round of SplitMix64 each
        state = (state ^ np.asarray(key).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return (state >> np.uint64(11)) * 2.0**-53


def permutation(count: int, purpose: str, *keys: int) -> Indices:
    """Return the numbers from 0 to `count` - 1 in a random order, which `purpose` and `keys` determine."""
    return np.argsort(uniform(purpose, *keys, np.arange(count)), kind="stable")
