"""Tells which stored images have the same bytes, and reads few of them to find out."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cbm_shards.format.stored_images import StoredImages


def content_keys(sets: Sequence[StoredImages]) -> list[NDArray[np.int64]]:
    """A number for each image, which it shares with an image of another set only if they are identical."""
    keys = [images.index["size"] << 32 | images.index["crc32"] for images in sets]
    shared = in_several(keys)
    for images, own in zip(sets, keys, strict=True):
        # A PNG holds CRCs of its own, which leave only about 16 bits of the whole file's CRC free to vary.
        for sample in np.flatnonzero(np.isin(own, shared) & (images.index["height_offset"] == 0)).tolist():
            own[sample] = int.from_bytes(hashlib.sha256(images.content(sample)).digest()[:8], signed=True)
    return keys


def in_several(keys: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    distinct, counts = np.unique(np.concatenate([np.unique(own) for own in keys]), return_counts=True)
    return np.asarray(distinct[counts > 1])
