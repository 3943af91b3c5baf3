"""Augmentation presets. A sample's view depends on (seed, epoch, sample) alone."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cbm_core.config import LUMA, Augment
from cbm_shards.format.stored_images import StoredImages
from cbm_shards.hashed_rng import Indices, Reals, uniform
from cbm_shards.images.decoding import Pixels

CROP_AREA = (0.08, 1.0)
CROP_ASPECT = (3 / 4, 4 / 3)
CROP_ATTEMPTS = 10
MOST_SHIFT = {"shift": 0.05, "shift-flip": 1 / 8}
BRIGHTNESS = (1 - 32 / 255, 1 + 32 / 255)
SATURATION = (0.5, 1.5)


class Views(NamedTuple):
    """A row for each image, or None for a step that the preset lacks."""

    crops: Indices | None  # left, top, width, height
    jitter: Reals | None  # brightness, saturation
    shifts: Indices | None  # right and down, in output pixels
    flips: NDArray[np.bool_] | None

    def part(self, images: slice) -> "Views":
        return Views(*(None if rows is None else rows[images] for rows in self))  # type: ignore[arg-type]

    def finish(self, pixels: Pixels) -> None:
        """Everything after the crop, in place."""
        if self.jitter is not None:
            for image, (brightness, saturation) in zip(pixels, self.jitter, strict=True):
                cv2.transform(image, brightness * (saturation * np.eye(3) + (1 - saturation) * np.array(LUMA)), image)
        if self.shifts is not None:
            _shift(pixels, self.shifts)
        if self.flips is not None:
            _flip(pixels, np.flatnonzero(self.flips))


def _shift(pixels: Pixels, shifts: Indices) -> None:
    count, size, reach = *pixels.shape[:2], int(np.abs(shifts).max())
    padded = np.zeros((count, size + 2 * reach, size + 2 * reach, 3), pixels.dtype)
    padded[:, reach : reach + size, reach : reach + size] = pixels
    windows = sliding_window_view(padded, (1, size, size, 3))
    pixels[...] = windows[np.arange(count), reach - shifts[:, 1], reach - shifts[:, 0], 0, 0]


def _flip(pixels: Pixels, chosen: Indices) -> None:
    if len(chosen) <= 2:
        for image in chosen:
            cv2.flip(pixels[image], 1, pixels[image])
    else:  # as one tall image
        pixels[chosen] = cv2.flip(pixels[chosen].reshape(-1, *pixels.shape[2:]), 1).reshape(-1, *pixels.shape[1:])


def plan_views(augment: Augment, size: int, seed: int, epoch: int, samples: Indices, source: StoredImages) -> Views:
    steps = augment.split("-")
    crops = jitter = shifts = flips = None
    if "crop" in steps:
        crops = random_crops(seed, epoch, samples, *source.upright_sizes(samples))
    if "jitter" in steps:
        jitter = random_jitter(seed, epoch, samples)
    if "shift" in steps:
        reach = round(size * MOST_SHIFT[augment])
        draws = uniform("shift", seed, epoch, samples[:, None], np.arange(2))
        shifts = (draws * (2 * reach + 1)).astype(np.int64) - reach
    if "flip" in steps:
        flips = uniform("flip", seed, epoch, samples) < 0.5
    return Views(crops, jitter, shifts, flips)


def random_jitter(seed: int, epoch: int, samples: Indices) -> Reals:
    ranges = {"brightness": BRIGHTNESS, "saturation": SATURATION}
    return np.stack([np.interp(uniform(k, seed, epoch, samples), (0, 1), ends) for k, ends in ranges.items()], 1)


def random_crops(seed: int, epoch: int, samples: Indices, widths: Indices, heights: Indices) -> Indices:
    """The Inception crop, distributed as torchvision's RandomResizedCrop, for a whole batch at once."""
    draws = uniform("crop", seed, epoch, samples[:, None], np.arange(2 * CROP_ATTEMPTS + 2))
    area = (widths * heights)[:, None] * np.interp(draws[:, :CROP_ATTEMPTS], (0, 1), CROP_AREA)
    aspect = np.exp(np.interp(draws[:, CROP_ATTEMPTS:-2], (0, 1), np.log(CROP_ASPECT)))
    tried_widths, tried_heights = np.rint(np.sqrt(area * aspect)), np.rint(np.sqrt(area / aspect))
    fits = (tried_widths <= widths[:, None]) & (tried_heights <= heights[:, None])
    fits &= (tried_widths > 0) & (tried_heights > 0)

    # Where no attempt fits: the largest central crop of an allowed shape.
    found, first = fits.any(1), (np.arange(len(samples)), fits.argmax(1))
    width = np.where(found, tried_widths[first], np.minimum(widths, np.rint(heights * CROP_ASPECT[1])))
    height = np.where(found, tried_heights[first], np.minimum(heights, np.rint(widths / CROP_ASPECT[0])))
    left = np.where(found, draws[:, -2] * (widths - width + 1), (widths - width) / 2)
    top = np.where(found, draws[:, -1] * (heights - height + 1), (heights - height) / 2)
    crops: Indices = np.stack([left, top, width, height], axis=1).astype(np.int64)
    return crops
