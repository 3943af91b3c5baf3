"""Reads images from their shards by offset, and brings them to the size of a batch."""

from typing import Protocol

import cv2
import numpy as np

from cbm_shards.crop_decoding import Crop, decode_crop
from cbm_shards.decoding import Pixels, decode
from cbm_shards.draws import Indices
from cbm_shards.resizing import centre_view
from cbm_shards.samples import Samples

SMALL_SIDE = 64
MOST_KEPT_BYTES = 256 * 2**20


class Renderer(Protocol):
    def render(self, samples: Indices, crops: Indices | None, out: Pixels) -> None:
        """Fill `out` with each sample's crop or, without crops, its evaluation view. Threads call this at once."""


class ImageReader:
    def __init__(self, samples: Samples, crop_fraction: float, antialias: bool = False) -> None:
        self.samples, self.crop_fraction, self.antialias = samples, crop_fraction, antialias
        self.dtype = np.dtype(np.uint16 if samples.bit_depth == 16 else np.uint8)

    def render(self, samples: Indices, crops: Indices | None, out: Pixels) -> None:
        for position, sample in enumerate(samples.tolist()):
            if crops is None:
                out[position] = self._as_depth(centre_view(self._read(sample), out.shape[1], self.crop_fraction))
            else:
                self.scale(self._as_depth(self._read(sample, crops[position].tolist())), out[position])

    def scale(self, crop: Pixels, out: Pixels) -> None:
        averages = self.antialias and min(crop.shape[:2]) >= len(out)  # enlarging by areas would give blocks
        cv2.resize(crop, out.shape[:2], dst=out, interpolation=cv2.INTER_AREA if averages else cv2.INTER_LINEAR)

    def whole(self, sample: int) -> Pixels:
        return self._as_depth(self._read(sample))

    def _read(self, sample: int, crop: Crop | None = None) -> Pixels:
        *_, orientation, height_offset = self.samples.index.item(sample)
        content = self.samples.content(sample)
        if crop and height_offset and orientation == 1:
            return decode_crop(content, height_offset, crop)
        pixels = decode(content, height_offset, orientation)
        return _cut(pixels, crop) if crop else pixels

    def _as_depth(self, pixels: Pixels) -> Pixels:
        """For an 8-bit image among 16-bit ones: white stays white."""
        return pixels if pixels.dtype == self.dtype else pixels.astype(np.uint16) * 257


class KeptImages:
    """Small images, decoded once each when first asked for: whole for cropping, or else as their evaluation views."""

    def __init__(self, reader: ImageReader, side: int) -> None:
        self._reader = reader
        self._pixels = np.empty((len(reader.samples), side, side, 3), reader.dtype)
        self._is_kept = np.zeros(len(reader.samples), np.bool_)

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
    index = reader.samples.index
    side = int(max(index["width"].max(), index["height"].max())) if is_cropped else image_size
    fits = side <= SMALL_SIDE and len(index) * side * side * 3 * reader.dtype.itemsize <= MOST_KEPT_BYTES
    return KeptImages(reader, side) if fits else reader


def _cut(pixels: Pixels, crop: Crop) -> Pixels:
    left, top, width, height = crop
    return pixels[top : top + height, left : left + width]
