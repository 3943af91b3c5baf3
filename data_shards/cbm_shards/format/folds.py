"""Divide images into folds for cross-validation: a model trains on all folds but one, and is scored on that one."""

import heapq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbm_core.errors import UserError
from cbm_core.label_noise.out_of_fold import FOLDS
from cbm_shards.format.samples import Samples
from cbm_shards.hashed_rng import Indices, uniform


def fold_numbers(samples: Samples, count: int, seed: int) -> Indices:
    """Assign each image of `samples` to one of `count` folds, and return the folds' numbers, counted from 0.

    The images of a group stay in one fold, and each class is spread evenly. The groups are taken class by class, in a
    random order that `seed` fixes, and each goes to the fold with the fewest images. A group's class is the first label
    of its first image.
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
    labels = samples.annotations.strata[samples.annotations.first_row[first_image]]
    order = np.lexsort((uniform("folds", seed, first_image), labels))
    numbers = np.empty(len(sizes), np.int64)
    folds = [(0, number) for number in range(count)]  # a heap of (images so far, fold number)
    for position, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        images, number = folds[0]
        numbers[position] = number
        heapq.heapreplace(folds, (images + size, number))
    return numbers[group]


def folds_if_possible(samples: Samples, seed: int) -> Indices | None:
    """Return the `fold_numbers` of `samples` for FOLDS folds or as many as it has groups, or None for one group."""
    groups = len(samples) if samples.groups is None else len(np.unique(samples.groups))
    return fold_numbers(samples, min(FOLDS, groups), seed) if groups > 1 else None


class Fold(NamedTuple):
    """One fold of a cross-validation."""

    number: int  # counted from 0
    of: int  # how many folds there are

    def holds(self, samples: Samples, seed: int) -> NDArray[np.bool_]:
        """Return for each image of `samples` whether it is in this fold, when `seed` assigns the folds."""
        return np.equal(fold_numbers(samples, self.of, seed), self.number)
