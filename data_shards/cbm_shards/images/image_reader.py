"""Read images from their shards, and resize them or their crops to the size of a batch."""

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

SMALL_SIDE = 64  # images up to this side are kept in memory once decoded
MOST_CACHED_BYTES = 256 * 2**20


class Renderer(Protocol):
    """A source of resized pixels for a batch. It must be picklable, since it is sent to the decoder processes."""

    def render(self, samples: Indices, crops: Indices | None, out: Pixels) -> None:
        """Write the resized images `samples` into `out`, (B, size, size, 3). Several threads may call this at once.

        `crops` has each image's left, top, width and height. If it is None, images are shown as in evaluation.
        """


class ImageReader:
    """The default `Renderer`, which decodes each image from its shard.

    Args:
        images: The stored images.
        crop_fraction: The share that evaluation's centre crop keeps, or None to show the whole image.
        antialias: How a random crop is shrunk. See `Loader`.
    """

    def __init__(self, images: StoredImages, crop_fraction: float | None, antialias: Antialias = False) -> None:
        self.images = images
        self.crop_fraction = crop_fraction
        self.antialias = antialias
        self.dtype = images.dtype

    def render(self, samples: Indices, crops: Indices | None, out: Pixels) -> None:
        """Write the `crops` of the images `samples`, or else their evaluation views, into `out`."""
        size = out.shape[1]
        for position, sample in enumerate(samples.tolist()):
            if crops is None:
                out[position] = self._to_data_depth(model_view(self._read(sample), size, self.crop_fraction))
            else:
                crop = crops[position].tolist()
                reduction = reduction_for(crop, size) if self.antialias == "fast" else 1
                self.scale(self._to_data_depth(self._read(sample, crop, reduction)), out[position])

    def scale(self, crop: Pixels, out: Pixels) -> None:
        """Resize the pixels `crop` into the square array `out`, with this reader's antialiasing."""
        # Bilinear interpolation reads two pixels each way, so it skips none while it shrinks by less than half.
        while self.antialias == "fast" and min(crop.shape[:2]) >= 2 * len(out):
            crop = _halved(crop)
        averages = self.antialias is True and min(crop.shape[:2]) >= len(out)  # enlarging by areas would give blocks
        cv2.resize(crop, out.shape[:2], dst=out, interpolation=cv2.INTER_AREA if averages else cv2.INTER_LINEAR)

    def whole(self, sample: int) -> Pixels:
        """Return the upright pixels of the image at position `sample`, at full size."""
        return self._to_data_depth(self._read(sample))

    def _read(self, sample: int, crop: Crop | None = None, reduction: int = 1) -> Pixels:
        """Decode an image, or its `crop`. `reduction` applies only to a plain JPEG that needs no rotation."""
        *_, orientation, height_offset = self.images.index.item(sample)
        content = self.images.content(sample)
        if crop and height_offset and orientation == 1:
            return decode_crop(content, height_offset, crop, reduction)
        pixels = decode(content, height_offset, orientation)
        return _cut(pixels, crop) if crop else pixels

    def _to_data_depth(self, pixels: Pixels) -> Pixels:
        """Scale 8-bit `pixels` to 16 bits if the data set has 16, so that white stays white."""
        return pixels if pixels.dtype == self.dtype else pixels.astype(np.uint16) * 257


class SmallImageCache:
    """A `Renderer` that decodes each small image only once, and keeps it in memory.

    For random crops it keeps the whole images, and otherwise their evaluation views. `side` is the largest side kept.
    """

    def __init__(self, reader: ImageReader, side: int) -> None:
        self._reader = reader
        self._side = side
        count = len(reader.images)
        # Anonymous maps, so that forked decoders fill and read one copy.
        memory = mmap.mmap(-1, count * side * side * 3 * reader.dtype.itemsize)
        self._pixels: Pixels = np.frombuffer(memory, reader.dtype).reshape(count, side, side, 3)
        self._is_cached = np.frombuffer(mmap.mmap(-1, count), np.bool_)

    def __reduce__(self) -> tuple[Any, ...]:
        return SmallImageCache, (self._reader, self._side)

    def render(self, samples: Indices, crops: Indices | None, out: Pixels) -> None:
        """Write the `crops` of the images `samples`, or else their evaluation views, into `out`."""
        new = samples[~self._is_cached[samples]]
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
        self._is_cached[new] = True


def with_cache_if_small(reader: ImageReader, image_size: int, is_cropped: bool) -> Renderer:
    """Return `reader` behind a `SmallImageCache` if the images are small and all fit in it, or else unchanged.

    If `is_cropped`, the stored images' size counts, and otherwise `image_size`.
    """
    index = reader.images.index
    side = int(max(index["width"].max(), index["height"].max())) if is_cropped else image_size
    fits = side <= SMALL_SIDE and len(index) * side * side * 3 * reader.dtype.itemsize <= MOST_CACHED_BYTES
    return SmallImageCache(reader, side) if fits else reader


def _cut(pixels: Pixels, crop: Crop) -> Pixels:
    """Return the `crop` of `pixels`, without copying."""
    left, top, width, height = crop
    return pixels[top : top + height, left : left + width]


def _halved(pixels: Pixels) -> Pixels:
    """Halve an image by averaging 2×2 squares. An odd last row or column is dropped, for OpenCV's fast path."""
    height, width = (side // 2 for side in pixels.shape[:2])
    return cv2.resize(pixels[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
