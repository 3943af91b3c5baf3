"""Reads images from their shards by offset, and brings them to the size of a batch."""

import mmap
from typing import Any, Protocol

import cv2
import numpy as np

from cbm_core.config import Antialias
from cbm_core.images.decoding import Pixels, decode
from cbm_core.images.resizing import model_view
from cbm_shards.format.stored_images import StoredImages
from cbm_shards.hashed_rng import Indices
from cbm_shards.images.crop_decoding import Crop, decode_crop, reduction_for

SMALL_SIDE = 64
MOST_KEPT_BYTES = 256 * 2**20


class Renderer(Protocol):
    """It is pickled to reach the decoder processes."""

    def render(self, samples: Indices, crops: Indices | None, out: Pixels) -> None:
        """Fill `out` with each sample's crop or, without crops, its evaluation view. Threads call this at once."""


class ImageReader:
    def __init__(self, images: StoredImages, crop_fraction: float | None, antialias: Antialias = False) -> None:
        self.images, self.crop_fraction, self.antialias = images, crop_fraction, antialias
        self.dtype = images.dtype

    def render(self, samples: Indices, crops: Indices | None, out: Pixels) -> None:
        size = out.shape[1]
        for position, sample in enumerate(samples.tolist()):
            if crops is None:
                out[position] = self._as_depth(model_view(self._read(sample), size, self.crop_fraction))
            else:
                crop = crops[position].tolist()
                reduction = reduction_for(crop, size) if self.antialias == "fast" else 1
                self.scale(self._as_depth(self._read(sample, crop, reduction)), out[position])

    def scale(self, crop: Pixels, out: Pixels) -> None:
        # Bilinear interpolation reads two pixels each way, so it skips none while it shrinks by less than half.
        while self.antialias == "fast" and min(crop.shape[:2]) >= 2 * len(out):
            crop = _halved(crop)
        averages = self.antialias is True and min(crop.shape[:2]) >= len(out)  # enlarging by areas would give blocks
        cv2.resize(crop, out.shape[:2], dst=out, interpolation=cv2.INTER_AREA if averages else cv2.INTER_LINEAR)

    def whole(self, sample: int) -> Pixels:
        return self._as_depth(self._read(sample))

    def _read(self, sample: int, crop: Crop | None = None, reduction: int = 1) -> Pixels:
        """Only a plain, upright JPEG is reduced."""
        *_, orientation, height_offset = self.images.index.item(sample)
        content = self.images.content(sample)
        if crop and height_offset and orientation == 1:
            return decode_crop(content, height_offset, crop, reduction)
        pixels = decode(content, height_offset, orientation)
        return _cut(pixels, crop) if crop else pixels

    def _as_depth(self, pixels: Pixels) -> Pixels:
        """For an 8-bit image among 16-bit ones: white stays white."""
        return pixels if pixels.dtype == self.dtype else pixels.astype(np.uint16) * 257


class KeptImages:
    """Small images, decoded once each when first asked for: whole for cropping, or else as their evaluation views."""

    def __init__(self, reader: ImageReader, side: int) -> None:
        self._reader, self._side, count = reader, side, len(reader.images)
        # Anonymous maps, so that forked decoders fill and read one copy.
        memory = mmap.mmap(-1, count * side * side * 3 * reader.dtype.itemsize)
        self._pixels: Pixels = np.frombuffer(memory, reader.dtype).reshape(count, side, side, 3)
        self._is_kept = np.frombuffer(mmap.mmap(-1, count), np.bool_)

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptImages, (self._reader, self._side)

    def render(self, samples: Indices, crops: Indices | None, out: Pixels) -> None:
        new = samples[~self._is_kept[samples]]
        if crops is None:
            self._reader.render(new, None, views := out[: len(new)])
            self._pixels[new] = views
            self._pixels.take(samples, axis=0, out=out, mode="clip")  # the default mode copies twice
        else:
            for sample in new:
                whole = self._reader.whole(sample)
                self._pixels[sample, : whole.shape[0], : whole.shape[1]] = whole
            for sample, crop, target in zip(samples.tolist(), crops.tolist(), out, strict=True):
                self._reader.scale(_cut(self._pixels[sample], crop), target)
        self._is_kept[new] = True


def keeping_small_images(reader: ImageReader, image_size: int, is_cropped: bool) -> Renderer:
    index = reader.images.index
    side = int(max(index["width"].max(), index["height"].max())) if is_cropped else image_size
    fits = side <= SMALL_SIDE and len(index) * side * side * 3 * reader.dtype.itemsize <= MOST_KEPT_BYTES
    return KeptImages(reader, side) if fits else reader


def _cut(pixels: Pixels, crop: Crop) -> Pixels:
    left, top, width, height = crop
    return pixels[top : top + height, left : left + width]


def _halved(pixels: Pixels) -> Pixels:
    """The mean of each 2×2 square. An odd last row or column is left out, so that OpenCV takes its fast path."""
    height, width = (side // 2 for side in pixels.shape[:2])
    return cv2.resize(pixels[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
