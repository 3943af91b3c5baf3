"""Agreement between annotators: the observed agreement and Krippendorff's alpha."""

from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray


class Agreement(TypedDict):
    """How well the annotators of the same items agree."""

    items: int  # the number of images, or of their concepts, that have two answers or more
    agreement: float  # the probability that two answers about one item are the same
    alpha: float | None  # Krippendorff's alpha: 1 is perfect, and 0 is chance. None if it is not defined


def annotator_agreement(item: NDArray[Any], value: NDArray[Any]) -> Agreement | None:
    """Return the observed agreement and Krippendorff's alpha, or None if no item has two answers.

    `item` and `value` give each answer's item and value, both numbered from 0.
    """
    answers_of_item = np.bincount(item)[item]
    is_paired = answers_of_item > 1
    item, value, answers_of_item = (column[is_paired].astype(np.int64) for column in (item, value, answers_of_item))
    count = len(item)
    if not count:
        return None
    _, cell, cell_sizes = np.unique(item * (value.max() + 1) + value, return_inverse=True, return_counts=True)
    observed = float(((cell_sizes[cell] - 1) / (answers_of_item - 1)).mean())
    value_counts = np.bincount(value)
    expected = float((value_counts * (value_counts - 1)).sum() / (count * (count - 1)))
    alpha = (observed - expected) / (1 - expected) if expected < 1 else None
    return {"items": len(np.unique(item)), "agreement": observed, "alpha": alpha}
