"""Keeps the thumbnails of all images in a file, since those of a million images take a gigabyte."""

import os
from dataclasses import dataclass
from typing import IO

import numpy as np

from cbm_shards.format.thumbnails import SIDE, Thumbnails
from cbm_shards.hashed_rng import Indices

THUMBNAIL_BYTES = SIDE * SIDE


@dataclass(frozen=True)
class ThumbnailFile:
    """Some of the thumbnails that lie one after another in `file`. It is indexed like an array of those."""

    file: IO[bytes]
    places: Indices  # where each one is in the file, counted in thumbnails

    def __getitem__(self, positions: Indices) -> Thumbnails:
        descriptor = self.file.fileno()
        offsets = (self.places[positions] * THUMBNAIL_BYTES).ravel().tolist()
        content = b"".join(os.pread(descriptor, THUMBNAIL_BYTES, offset) for offset in offsets)
        return np.frombuffer(content, np.uint8).reshape(*positions.shape, SIDE, SIDE)
