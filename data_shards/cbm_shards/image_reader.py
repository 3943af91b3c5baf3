"""Reads images from their shards by offset, and renders their views into a batch."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from cbm_shards.augment import View
from cbm_shards.decoding import Pixels, decode, decode_top
from cbm_shards.resizing import centre_view
from cbm_shards.shard_files import ShardFile


class ImageReader:
    def __init__(self, shards: Sequence[ShardFile], crop_fraction: float) -> None:
        self.shards, self.crop_fraction = shards, crop_fraction

    def render_all(self, entries: Sequence[Any], views: Sequence[View], out: Pixels) -> None:
        """`entries` are rows of the index, as tuples."""
        for entry, view, target in zip(entries, views, out, strict=True):
            self._render(entry, view, target)

    def whole(self, entry: Any, dtype: np.dtype[Any]) -> Pixels:
        shard, offset, size, crc32, _, _, orientation, height_offset = entry
        return _as_depth(decode(self.shards[shard].read(offset, size, crc32), height_offset, orientation), dtype)

    def _render(self, entry: Any, view: View, out: Pixels) -> None:
        shard, offset, size, crc32, _, stored_height, orientation, height_offset = entry
        content = self.shards[shard].read(offset, size, crc32)
        if view.crop is None:
            pixels = centre_view(decode(content, height_offset, orientation), len(out), self.crop_fraction)
        else:
            left, top, width, height = view.crop
            if height_offset and orientation == 1:
                whole = decode_top(content, height_offset, stored_height, top + height)
            else:
                whole = decode(content, height_offset, orientation)
            crop = whole[top : top + height, left : left + width]
            pixels = cv2.resize(crop, out.shape[:2], interpolation=cv2.INTER_LINEAR)
        pixels = _as_depth(pixels, out.dtype)
        if view.colour is not None:
            pixels = cv2.transform(pixels, view.colour)
        if view.shift:
            translation = np.array([[1, 0, view.shift[0]], [0, 1, view.shift[1]]], np.float32)
            pixels = cv2.warpAffine(pixels, translation, out.shape[:2], flags=cv2.INTER_NEAREST)
        if view.flip:
            cv2.flip(pixels, 1, dst=out)
        else:
            out[...] = pixels


def _as_depth(pixels: Pixels, dtype: np.dtype[Any]) -> Pixels:
    """For an 8-bit image among 16-bit ones: white stays white."""
    return pixels if pixels.dtype == dtype else pixels.astype(np.uint16) * 257
