"""Sorts images into sets of copies, by their pixels and by their names.

Two rules keep different images from being chained together. A set must be twice as far from any other image as its
images are from each other. And a set cannot hold most of a class: such a "crowd" shows a fixed scene or a simple
drawing.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from cbm_core.events import Emit, Progress
from cbm_core.images.decoding import apply_orientation
from cbm_core.images.validation import DecodedFile
from cbm_shards.format.image_identity import content_digest
from cbm_shards.format.thumbnails import RICH_DETAIL, SIDE, Thumbnails, amount_of_detail, fine_detail, thumbnail
from cbm_shards.hashed_rng import Indices
from cbm_shards.images.image_checks import IMAGES_PER_TASK, map_images
from cbm_shards.packing.near_copies import find_blurred_pairs, find_similar_pairs

# The distance between two images is 1 minus the correlation of their fine detail.
NEAR = 0.2  # up to this distance, they probably show the same scene
SURE = 0.1  # up to this distance, they are the same picture
LEAST_DISTANCE = 0.02  # smaller distances count as this
GAP = 2  # other images must be this many times as far from a set as its images are from each other
MOST_PLAIN = 10  # a set with more images of little detail is a crowd
NAMES_ITS_ORIGINAL = re.compile(r"(.+?)[._](?:jpe?g|png|bmp|tiff?|webp)[._-]", re.IGNORECASE)
BEFORE_A_WORD = re.compile(r"[ ._(-]+(?=[^\W\d_]{2})")


class Copies(NamedTuple):
    """Sets of copies, at three levels of certainty. Each level gives every image the number of its set."""

    identical: Indices  # the same pixels
    sure: Indices  # identical, or beyond doubt the same picture
    near: Indices  # sure, or probably the same scene, or named after the same file
    in_crowds: Indices  # the positions of images that resemble too many others to be copies


def find_copies(names: Sequence[str], classes: Indices, read: Callable[[str], bytes], emit: Emit) -> Copies:
    """Decode the images and compare them. An image that cannot be read is a copy of nothing.

    Args:
        names: The images' names.
        classes: Each image's class number, by which crowds are recognised.
        read: Returns the file with a given name.
        emit: Receives the progress.

    Returns:
        The sets of copies.
    """
    identical, thumbnails = _read_images(names, read, emit)
    distinct = np.unique(identical, return_index=True)[1]
    class_sizes = np.bincount(classes[distinct])

    def is_crowd(images: Sequence[int]) -> bool:
        counts = Counter(classes[images].tolist())
        return any(count > max(2, class_sizes[number] / 2) for number, count in counts.items())

    # Measure the distances between similar images.
    thumbnails = thumbnails[distinct]
    first, second, scores = find_similar_pairs(thumbnails)
    is_close = scores > 1 - GAP * NEAR
    pairs = np.stack([first, second])[:, is_close]
    distances = 1 - scores[is_close]
    is_plain = np.zeros(len(distinct), np.bool_)
    for image in np.unique(pairs):
        is_plain[image] = amount_of_detail(fine_detail(thumbnails[image])) < RICH_DETAIL
    has_plain = is_plain[pairs].any(0)  # Plain images agree by chance, so they must agree better.
    pairs = distinct[pairs]
    distances = np.maximum(distances, LEAST_DISTANCE) * np.where(has_plain, 2, 1)

    # Form sets in three ways: by fine detail, by coarse shapes and by file name.
    by_pixels = np.arange(len(names))
    in_crowd = np.zeros(len(names), np.bool_)
    for images in _separated_clusters(pairs, distances):
        if is_crowd(images) or is_plain[identical[images]].sum() > MOST_PLAIN:
            in_crowd[images] = True
            by_pixels[images] = images  # this also dissolves the smaller sets inside the crowd
        else:
            by_pixels[images] = images[0]
    is_sure = (by_pixels[pairs[0]] == by_pixels[pairs[1]]) & (distances <= SURE) & ~has_plain
    blurred = distinct[find_blurred_pairs(thumbnails)]
    by_shapes = np.arange(len(names))
    for images in _list_by_set(_connected_components(blurred, len(names)), np.unique(blurred)):
        if not (is_crowd(images) or in_crowd[images].any()):
            by_shapes[images] = images[0]
    by_name = np.arange(len(names))
    for images in _sets_by_file_name(names):
        if not is_crowd(images):
            by_name[images] = images[0]
    sure = merge_sets(identical, _connected_components(pairs[:, is_sure], len(names)))
    near = merge_sets(identical, by_pixels, by_shapes, by_name)
    return Copies(identical, sure, near, np.flatnonzero(in_crowd & ~is_plain[identical]))


def merge_sets(*numberings: Indices) -> Indices:
    """Return set numbers under which two items are together if a chain of sets in any of `numberings` links them."""
    links = []
    for numbers in numberings:
        _, first, position = np.unique(numbers, return_index=True, return_inverse=True)
        links.append(np.stack([np.arange(len(numbers)), first[position]]))
    return _connected_components(np.concatenate(links, axis=1), len(numberings[0]))


def _connected_components(pairs: Indices, count: int) -> Indices:
    """Return a component number for each of `count` images, which the (2, links) `pairs` connect."""
    links = coo_array((np.ones(pairs.shape[1], np.bool_), tuple(pairs)), shape=(count, count))
    return np.asarray(connected_components(links, directed=False)[1], np.int64)


def _list_by_set(sets: Indices, images: Indices) -> list[list[int]]:
    """Return `images` as one list for each of their `sets`."""
    members: dict[int, list[int]] = {}
    for image, number in zip(images.tolist(), sets[images].tolist(), strict=True):
        members.setdefault(number, []).append(image)
    return list(members.values())


def _read_images(names: Sequence[str], read: Callable[[str], bytes], emit: Emit) -> tuple[Indices, Thumbnails]:
    """Return a number for each image, counted from 0 and shared by identical images, and the thumbnails."""

    def summary(file: DecodedFile) -> tuple[bytes, Thumbnails]:
        return content_digest(file), apply_orientation(thumbnail(file.pixels), file.orientation)

    digests = np.arange(len(names)).astype(object)  # an unreadable image keeps its unique number
    thumbnails = np.zeros((len(names), SIDE, SIDE), np.uint8)
    for position, (_, found) in enumerate(map_images(summary, names, read, least_side=3 * SIDE)):
        if not isinstance(found, str):
            digests[position], thumbnails[position] = found
        if (position + 1) % IMAGES_PER_TASK == 0 or position + 1 == len(names):
            emit(Progress("looking for copies", position + 1, len(names)))
    return pd.factorize(digests)[0].astype(np.int64), thumbnails


def _separated_clusters(pairs: Indices, distances: NDArray[np.floating]) -> Iterator[list[int]]:
    """Yield the single-linkage clusters that are tight and have a gap around them. A cluster comes after its parts.

    Images that merely resemble each other form a continuum. It has no gap, so they are not chained together.
    """
    members = {image: [image] for image in np.unique(pairs).tolist()}  # the images of a set share one list
    spread: dict[int, float] = {}  # a set's longest link, under its first image
    order = distances.argsort(kind="stable")
    for first, second, distance in zip(*pairs[:, order].tolist(), distances[order].tolist(), strict=True):
        if members[first] is members[second]:
            continue
        smaller, larger = sorted((members[first], members[second]), key=len)
        for images in (smaller, larger):
            if spread.pop(images[0], np.inf) <= min(NEAR, distance / GAP):
                yield images.copy()
        larger.extend(smaller)
        members.update(dict.fromkeys(smaller, larger))
        spread[larger[0]] = distance
    yield from (members[image] for image, distance in spread.items() if distance <= NEAR)


def _sets_by_file_name(names: Sequence[str]) -> Iterator[list[int]]:
    """Yield sets of files in one folder that are named after one image, such as a.jpg and a_flipped.jpg.

    Exports such as a_jpg.1f3c.jpg and a_jpg.9be2.jpg count too, even without a.jpg.
    """
    paths = [(folder, file.rpartition(".")[0] or file) for folder, _, file in (name.rpartition("/") for name in names)]
    known = set(paths)
    families: dict[tuple[str, str], list[int]] = {}
    for position, (folder, stem) in enumerate(paths):
        starts = (stem[: found.start()] for found in BEFORE_A_WORD.finditer(stem))
        embedded = NAMES_ITS_ORIGINAL.match(stem)
        if original := embedded[1] if embedded else next((start for start in starts if (folder, start) in known), ""):
            families.setdefault((folder, original), []).append(position)
    for position, path in enumerate(paths):
        if path in families:
            families[path].append(position)
    yield from families.values()
