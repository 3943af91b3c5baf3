"""Finds the nearest neighbours of unit vectors: exactly for up to 2,048, and roughly in n log² n time for more."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cbm_core.events import Emit, Progress, ignore_event
from cbm_shards.hashed_rng import Indices, uniform

BLOCK = 2048  # this many vectors are all compared with each other

Descriptors = NDArray[np.float32]  # (images, values), each of length 1


def nearest_neighbours(
    descriptors: Descriptors, count: int, emit: Emit = ignore_event
) -> tuple[Indices, NDArray[np.float32]]:
    """Find the `count` most similar other rows for each row of `descriptors`. `emit` receives the progress.

    Returns:
        Their positions and their cosines, both (rows, count) and best first. Both are -1 where there are too few.
    """
    others = np.full((len(descriptors), count), -1)
    similarities = np.full((len(descriptors), count), -1, np.float32)
    buffer = np.empty(min(BLOCK, len(descriptors)) ** 2, np.float32)  # new memory for each block would be slow
    for block in _blocks(descriptors, emit):
        rows = np.arange(len(block))
        similarity = buffer[: len(block) ** 2].reshape(len(block), -1)
        np.matmul(descriptors[block], descriptors[block].T, out=similarity)
        np.fill_diagonal(similarity, -1)
        for _ in range(count):  # the best that is left replaces a row's worst neighbour so far
            images = block[rows]
            best = similarity.argmax(1)[rows] if 3 * len(rows) > len(block) else similarity[rows].argmax(1)
            cosines = similarity[rows, best]
            worst = similarities[images].argmin(1)
            is_better = cosines > similarities[images, worst]
            is_new = is_better & (others[images] != block[best, None]).all(1)
            others[images[is_new], worst[is_new]] = block[best[is_new]]
            similarities[images[is_new], worst[is_new]] = cosines[is_new]
            similarity[rows, best] = -1
            rows = rows[is_better]
    order = np.argsort(-similarities, kind="stable")
    return np.take_along_axis(others, order, 1), np.take_along_axis(similarities, order, 1)


def _blocks(descriptors: Descriptors, emit: Emit) -> Iterator[Indices]:
    """Yield sets of at most BLOCK similar rows: the leaves of random projection trees. More rows get more trees."""
    if len(descriptors) < 2:
        return
    depth = max(0, math.ceil(math.log2(len(descriptors) / BLOCK)))
    trees = 1 + 2 * depth
    for tree in range(trees):
        leaves = [np.arange(len(descriptors))]
        for level in range(depth):
            direction = uniform("near-copies", tree, level, np.arange(descriptors.shape[1])) - 0.5
            places = descriptors @ direction.astype(np.float32)
            leaves = [half for leaf in leaves for half in np.array_split(leaf[places[leaf].argsort(kind="stable")], 2)]
        yield from leaves
        emit(Progress("finding similar images", tree + 1, trees))
