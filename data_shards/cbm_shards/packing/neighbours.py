"""The nearest neighbours of unit vectors: exact for a few thousand, and approximate in n log² n time for more."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cbm_shards.hashed_rng import Indices, uniform

BLOCK = 2048  # vectors that are all compared with each other

Descriptors = NDArray[np.float32]  # (images, values), each of length 1


def nearest_neighbours(descriptors: Descriptors, count: int) -> tuple[Indices, NDArray[np.float32]]:
    """For each row, the `count` most similar other rows and their cosines, best first. Missing ones are -1."""
    others = np.full((len(descriptors), count), -1)
    similarities = np.full((len(descriptors), count), -1, np.float32)
    for block in _blocks(descriptors):
        rows, similarity = np.arange(len(block)), descriptors[block] @ descriptors[block].T
        np.fill_diagonal(similarity, -1)
        for _ in range(count):  # the best that is left replaces a row's worst neighbour so far
            best, images = similarity[rows].argmax(1), block[rows]
            worst, cosines = similarities[images].argmin(1), similarity[rows, best]
            is_better = cosines > similarities[images, worst]
            is_new = is_better & (others[images] != block[best, None]).all(1)
            others[images[is_new], worst[is_new]] = block[best[is_new]]
            similarities[images[is_new], worst[is_new]] = cosines[is_new]
            similarity[rows, best] = -1
            rows = rows[is_better]
    order = np.argsort(-similarities, kind="stable")
    return np.take_along_axis(others, order, 1), np.take_along_axis(similarities, order, 1)


def _blocks(descriptors: Descriptors) -> Iterator[Indices]:
    """Sets of at most BLOCK similar images: the leaves of random projection trees. More images get more trees."""
    if len(descriptors) < 2:
        return
    depth = max(0, math.ceil(math.log2(len(descriptors) / BLOCK)))
    for tree in range(1 + 2 * depth):
        leaves = [np.arange(len(descriptors))]
        for level in range(depth):
            direction = uniform("near-copies", tree, level, np.arange(descriptors.shape[1])) - 0.5
            places = descriptors @ direction.astype(np.float32)
            leaves = [half for leaf in leaves for half in np.array_split(leaf[places[leaf].argsort(kind="stable")], 2)]
        yield from leaves
