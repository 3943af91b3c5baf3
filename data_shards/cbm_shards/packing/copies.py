"""Sorts images into sets of copies, by their pixels and by their names.

Two rules keep different images from being chained together. A set must be twice as far from any other image as its
images are from each other. And a set cannot hold most of a class: such a "crowd" shows a fixed scene or a simple
drawing.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from cbm_core.images.decoding import apply_orientation
from cbm_core.images.validation import DecodedFile
from cbm_core.storage.files import temporary_file
from cbm_shards.format.image_identity import content_digest
from cbm_shards.format.thumbnails import RICH_DETAIL, SIDE, amount_of_detail, fine_detail, thumbnail
from cbm_shards.hashed_rng import Indices
from cbm_shards.packing.near_copies import find_blurred_pairs, find_similar_pairs
from cbm_shards.packing.thumbnail_file import THUMBNAIL_BYTES, ThumbnailFile
from cbm_shards.packing.work import FAULT, PackingWork, Read, TaskContext

# The distance between two images is 1 minus the correlation of their fine detail.
NEAR = 0.2  # up to this distance, they probably show the same scene
SURE = 0.1  # up to this distance, they are the same picture
LEAST_DISTANCE = 0.02  # smaller distances count as this
GAP = 2  # other images must be this many times as far from a set as its images are from each other
MOST_PLAIN = 10  # a set with more images of little detail is a crowd
NAMES_ITS_ORIGINAL = re.compile(r"(.+?)[._](?:jpe?g|png|bmp|tiff?|webp)[._-]", re.IGNORECASE)
BEFORE_A_WORD = re.compile(r"[ ._(-]+(?=[^\W\d_]{2})")
SUMMARY = pa.schema({"digest": pa.int64(), "thumbnail": pa.binary(), "detail": pa.float64(), FAULT: pa.string()})


class Copies(NamedTuple):
    """Sets of copies, at three levels of certainty. Each level gives every image the number of its set."""

    identical: Indices  # the same pixels
    sure: Indices  # identical, or beyond doubt the same picture
    near: Indices  # sure, or probably the same scene, or named after the same file
    in_crowds: Indices  # the positions of images that resemble too many others to be copies


def find_copies(names: list[str], classes: Indices, read: Read, work: PackingWork) -> Copies:
    """Decode the images and compare them. An image that cannot be read is a copy of nothing.

    Args:
        names: The images' names.
        classes: Each image's class number, by which crowds are recognised.
        read: Returns the file with a given name.
        work: Runs the tasks.

    Returns:
        The sets of copies.
    """
    with temporary_file("thumbnails") as path, path.open("w+b") as file:
        identical, details = _read_images(names, read, work, file)
        distinct = np.unique(identical, return_index=True)[1]
        thumbnails = ThumbnailFile(file, distinct)
        details = details[distinct]
        first, second, scores = find_similar_pairs(thumbnails, details, work)
        blurred = distinct[find_blurred_pairs(thumbnails, details, work)]
    class_sizes = np.bincount(classes[distinct])

    def is_crowd(images: Sequence[int]) -> bool:
        counts = Counter(classes[images].tolist())
        return any(count > max(2, class_sizes[number] / 2) for number, count in counts.items())

    # Measure the distances between similar images.
    is_close = scores > 1 - GAP * NEAR
    pairs = np.stack([first, second])[:, is_close]
    distances = 1 - scores[is_close]
    is_plain = np.zeros(len(distinct), np.bool_)
    is_plain[pairs] = details[pairs] < RICH_DETAIL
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


def _read_images(
    names: list[str], read: Read, work: PackingWork, thumbnails: IO[bytes]
) -> tuple[Indices, NDArray[np.float64]]:
    """Write the images' thumbnails to the file `thumbnails`.

    Returns:
        A number for each image, counted from 0 and shared by identical images, and each image's amount of detail.
    """
    digests = np.zeros((len(names), 2), np.int64)
    details = np.zeros(len(names))
    for start, found in work.run_on_images("looking for copies", _summarise_images, names, read):
        part = slice(start, start + len(found))
        digests[part, 0] = found["digest"].to_numpy()
        digests[part, 1] = found[FAULT].is_valid().to_numpy() * np.arange(part.start + 1, part.stop + 1)  # unique
        thumbnails.seek(start * THUMBNAIL_BYTES)
        thumbnails.write(b"".join(found["thumbnail"].to_pylist()))
        details[part] = found["detail"].to_numpy()
    thumbnails.flush()
    return pd.DataFrame(digests).groupby([0, 1], sort=False).ngroup().to_numpy(np.int64), details


def _summarise_images(names: Sequence[str], read: Read, context: TaskContext) -> pa.Table:
    """Return each image's digest, thumbnail and amount of detail. They are zeros for an image with a fault."""

    def summary(file: DecodedFile) -> dict[str, object]:
        grey = np.ascontiguousarray(apply_orientation(thumbnail(file.pixels), file.orientation))
        digest = int.from_bytes(content_digest(file), signed=True)
        return {"digest": digest, "thumbnail": grey.tobytes(), "detail": amount_of_detail(fine_detail(grey))}

    blank = {"digest": 0, "thumbnail": bytes(THUMBNAIL_BYTES), "detail": 0.0}
    found = context.map_images(summary, names, read, least_side=3 * SIDE)
    return pa.Table.from_pylist([{**blank, FAULT: row} if isinstance(row, str) else row for row in found], SUMMARY)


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
