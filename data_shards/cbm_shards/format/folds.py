"""Divides images into folds, for models that are judged on one and trained on the others."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbm_core.errors import UserError
from cbm_shards.format.samples import Samples
from cbm_shards.hashed_rng import Indices, uniform


def fold_numbers(samples: Samples, count: int, seed: int) -> Indices:
    """Each class is spread evenly, by each image's first label."""
    if len(samples) < count:
        raise UserError(f"{count} folds need at least {count} training images, and there are {len(samples)}.")
    labels = samples.annotations.label[samples.annotations.first_row[:-1]]
    order = np.lexsort((uniform("folds", seed, np.arange(len(samples))), labels))
    numbers = np.empty(len(samples), np.int64)
    numbers[order] = np.arange(len(samples)) % count
    return numbers


class Fold(NamedTuple):
    number: int
    of: int

    def holds(self, samples: Samples, seed: int) -> NDArray[np.bool_]:
        return np.equal(fold_numbers(samples, self.of, seed), self.number)
