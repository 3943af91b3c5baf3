"""Sorts images into sets of copies, by their pixels and by their names."""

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
from cbm_core.images.decoding import upright
from cbm_core.images.validation import DecodedFile
from cbm_shards.format.image_identity import content_digest
from cbm_shards.format.thumbnails import RICH_DETAIL, SIDE, Thumbnails, amount_of, detail, thumbnail
from cbm_shards.hashed_rng import Indices
from cbm_shards.images.image_checks import IMAGES_PER_TASK, map_images
from cbm_shards.packing.near_copies import blurred_pairs, scored_pairs

# The distance of two images is 1 less their score.
NEAR, SURE, LEAST_DISTANCE = 0.2, 0.1, 0.02
GAP = 2  # times as far as a set's own images are from each other, any other image must be from them
MOST_PLAIN = 10  # images with little detail in one set
NAMES_ITS_ORIGINAL = re.compile(r"(.+?)[._](?:jpe?g|png|bmp|tiff?|webp)[._-]", re.IGNORECASE)
BEFORE_A_WORD = re.compile(r"[ ._(-]+(?=[^\W\d_]{2})")


class Copies(NamedTuple):
    """Each array numbers the images, so that those of one set have the same number."""

    identical: Indices
    sure: Indices  # identical, or beyond doubt the same picture
    near: Indices  # sure, or probably of the same scene
    in_crowds: Indices  # the positions of images that resemble too many others to be copies


def find_copies(names: Sequence[str], classes: Indices, read: Callable[[str], bytes], emit: Emit) -> Copies:
    """Decode the named images, and compare them. One that cannot be read is a copy of nothing.

    `classes` numbers each image's class. A set of near-copies never holds most of a class: images so alike show
    a fixed scene or a simple drawing.
    """
    identical, thumbnails = _read_all(names, read, emit)
    distinct = np.unique(identical, return_index=True)[1]
    class_sizes = np.bincount(classes[distinct])

    def is_crowd(images: Sequence[int]) -> bool:
        counts = Counter(classes[images].tolist())
        return any(count > max(2, class_sizes[number] / 2) for number, count in counts.items())

    thumbnails = thumbnails[distinct]
    first, second, scores = scored_pairs(thumbnails)
    is_close = scores > 1 - GAP * NEAR
    pairs, distances = np.stack([first, second])[:, is_close], 1 - scores[is_close]
    is_plain = np.zeros(len(distinct), np.bool_)
    for image in np.unique(pairs):
        is_plain[image] = amount_of(detail(thumbnails[image])) < RICH_DETAIL
    has_plain = is_plain[pairs].any(0)  # Plain images agree by chance, so they must agree better.
    pairs, distances = distinct[pairs], np.maximum(distances, LEAST_DISTANCE) * np.where(has_plain, 2, 1)

    by_pixels, in_crowd = np.arange(len(names)), np.zeros(len(names), np.bool_)
    for images in _sets_apart(pairs, distances):
        if is_crowd(images) or is_plain[identical[images]].sum() > MOST_PLAIN:
            in_crowd[images], by_pixels[images] = True, images  # and neither are its parts copies
        else:
            by_pixels[images] = images[0]
    is_sure = (by_pixels[pairs[0]] == by_pixels[pairs[1]]) & (distances <= SURE) & ~has_plain
    blurred = distinct[blurred_pairs(thumbnails)]
    by_shapes = np.arange(len(names))
    for images in _members(_components(blurred, len(names)), np.unique(blurred)):
        if not (is_crowd(images) or in_crowd[images].any()):
            by_shapes[images] = images[0]
    by_name = np.arange(len(names))
    for images in _named_after_one_image(names):
        if not is_crowd(images):
            by_name[images] = images[0]
    sure = joined(identical, _components(pairs[:, is_sure], len(names)))
    near = joined(identical, by_pixels, by_shapes, by_name)
    return Copies(identical, sure, near, np.flatnonzero(in_crowd & ~is_plain[identical]))


def joined(*numberings: Indices) -> Indices:
    """Numbers for the smallest sets that keep together whatever any of `numberings` does."""
    links = []
    for numbers in numberings:
        _, first, position = np.unique(numbers, return_index=True, return_inverse=True)
        links.append(np.stack([np.arange(len(numbers)), first[position]]))
    return _components(np.concatenate(links, axis=1), len(numberings[0]))


def _components(pairs: Indices, count: int) -> Indices:
    links = coo_array((np.ones(pairs.shape[1], np.bool_), tuple(pairs)), shape=(count, count))
    return np.asarray(connected_components(links, directed=False)[1], np.int64)


def _members(sets: Indices, images: Indices) -> list[list[int]]:
    """`images`, in a list for each set."""
    members: dict[int, list[int]] = {}
    for image, number in zip(images.tolist(), sets[images].tolist(), strict=True):
        members.setdefault(number, []).append(image)
    return list(members.values())


def _read_all(names: Sequence[str], read: Callable[[str], bytes], emit: Emit) -> tuple[Indices, Thumbnails]:
    """Numbers from 0 that identical images share, in order of appearance, and the thumbnails."""

    def summary(file: DecodedFile) -> tuple[bytes, Thumbnails]:
        return content_digest(file), upright(thumbnail(file.pixels), file.orientation)

    digests, thumbnails = np.arange(len(names)).astype(object), np.zeros((len(names), SIDE, SIDE), np.uint8)
    for position, (_, found) in enumerate(map_images(summary, names, read, least_side=3 * SIDE)):
        if not isinstance(found, str):
            digests[position], thumbnails[position] = found
        if (position + 1) % IMAGES_PER_TASK == 0 or position + 1 == len(names):
            emit(Progress("looking for copies", position + 1, len(names)))
    return pd.factorize(digests)[0].astype(np.int64), thumbnails


def _sets_apart(pairs: Indices, distances: NDArray[np.floating]) -> Iterator[list[int]]:
    """The single-linkage clusters that are close within, and have a gap around them. A set comes after its parts.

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


def _named_after_one_image(names: Sequence[str]) -> Iterator[list[int]]:
    """Files of one folder such as a.jpg and a_flipped.jpg, or a_jpg.1f3c.jpg and a_jpg.9be2.jpg."""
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
