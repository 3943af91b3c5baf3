"""One person has one voice for an image, however many of its rows bear their name."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def voice_rows(image: NDArray[Any], person: NDArray[Any], value: NDArray[Any]) -> NDArray[np.int64]:
    """For each row, the row that speaks for it: that person's most frequent answer, and of equals the last.

    Args:
        image: Each row's image, or other item.
        person: Who gave it, from 1. Rows with 0 have no name, and each speaks for itself.
        value: The answer. Rows with a negative one have none, and speak for no other row.
    """
    voice = np.arange(len(image))
    rows = np.flatnonzero((person > 0) & (value >= 0))
    if not len(rows):
        return voice
    _, pair = np.unique(image[rows].astype(np.int64) * (int(person.max()) + 1) + person[rows], return_inverse=True)
    if pair.max() + 1 == len(rows):
        return voice
    _, answer, counts = np.unique(pair * (int(value.max()) + 1) + value[rows], return_inverse=True, return_counts=True)
    order = np.lexsort((rows, counts[answer], pair))
    last_of_pair = np.cumsum(np.bincount(pair)) - 1
    voice[rows] = rows[order[last_of_pair]][pair]
    return voice


def is_voice(image: NDArray[Any], person: NDArray[Any], value: NDArray[Any]) -> NDArray[np.bool_]:
    """True for the rows that count as votes. The arguments are those of `voice_rows`."""
    return np.equal(voice_rows(image, person, value), np.arange(len(image)))
