"""Gives each person one vote for an item, however many of its rows carry their name."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def voting_rows(item: NDArray[Any], person: NDArray[Any], value: NDArray[Any]) -> NDArray[np.int64]:
    """Return, for each row, the number of the row that counts as that person's vote on that item.

    A person's vote is their most frequent answer. If several answers are equally frequent, it is the last.

    Args:
        item: (rows,) The image, or other item, that each row is about.
        person: (rows,) Who gave the answer, numbered from 1. A row with 0 has no name, and is a vote by itself.
        value: (rows,) The answer. A row with a negative value has no answer, and stands only for itself.
    """
    vote_row = np.arange(len(item))
    named = np.flatnonzero((person > 0) & (value >= 0))
    if not len(named):
        return vote_row
    # A pair is one item together with one person.
    _, pair = np.unique(item[named].astype(np.int64) * (int(person.max()) + 1) + person[named], return_inverse=True)
    if pair.max() + 1 == len(named):  # nobody answered twice
        return vote_row
    _, answer, counts = np.unique(pair * (int(value.max()) + 1) + value[named], return_inverse=True, return_counts=True)
    order = np.lexsort((named, counts[answer], pair))
    last_of_pair = np.cumsum(np.bincount(pair)) - 1
    vote_row[named] = named[order[last_of_pair]][pair]
    return vote_row


def is_vote(item: NDArray[Any], person: NDArray[Any], value: NDArray[Any]) -> NDArray[np.bool_]:
    """Return True for each row that counts as a vote, and False for a repeat. `voting_rows` explains the arguments."""
    return np.equal(voting_rows(item, person, value), np.arange(len(item)))
