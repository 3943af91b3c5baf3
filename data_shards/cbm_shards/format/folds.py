"""Divides images into folds, for models that are judged on one and trained on the others."""

import heapq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbm_core.errors import UserError
from cbm_shards.format.samples import Samples
from cbm_shards.hashed_rng import Indices, uniform


def fold_numbers(samples: Samples, count: int, seed: int) -> Indices:
    """Each image's fold, from 0 to `count` - 1. A group's images share one, and each class is spread evenly.

    The groups are dealt class by class, in an order that `seed` gives, each to the fold that has fewest images.
    A group counts under the first label of its first image.
    """
    if len(samples) < count:
        raise UserError(f"{count} folds need at least {count} training images, and there are {len(samples)}.")
    groups = np.arange(len(samples)) if samples.groups is None else samples.groups
    _, first_image, group, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    if len(sizes) < count:
        raise UserError(
            f"{count} folds need at least {count} groups of training images, and there are {len(sizes)}. "
            "The images of one patient or other group stay in one fold, and so do copies of one image."
        )
    labels = samples.annotations.label[samples.annotations.first_row[first_image]]
    order = np.lexsort((uniform("folds", seed, first_image), labels))
    numbers = np.empty(len(sizes), np.int64)
    folds = [(0, number) for number in range(count)]  # a heap, by their images so far
    for position, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        images, number = folds[0]
        numbers[position] = number
        heapq.heapreplace(folds, (images + size, number))
    return numbers[group]


class Fold(NamedTuple):
    number: int
    of: int

    def holds(self, samples: Samples, seed: int) -> NDArray[np.bool_]:
        return np.equal(fold_numbers(samples, self.of, seed), self.number)
