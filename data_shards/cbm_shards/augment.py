"""Augmentation presets. A sample's view depends on (seed, epoch, sample) alone."""

from typing import NamedTuple

import numpy as np

from cbm_core.config import Augment
from cbm_shards.draws import Indices, Reals, uniform

CROP_AREA = (0.08, 1.0)
CROP_ASPECT = (3 / 4, 4 / 3)
CROP_ATTEMPTS = 10
MOST_SHIFT = {"shift": 0.05, "shift-flip": 1 / 8}
BRIGHTNESS = (1 - 32 / 255, 1 + 32 / 255)
SATURATION = (0.5, 1.5)
LUMA = np.array([0.299, 0.587, 0.114])


class View(NamedTuple):
    crop: tuple[int, int, int, int] | None  # left, top, width, height; None is the evaluation view
    shift: tuple[int, int] | None  # right and down, in output pixels
    flip: bool
    colour: Reals | None  # a 3×3 map of RGB


def plan_views(
    augment: Augment, size: int, seed: int, epoch: int, samples: Indices, widths: Indices, heights: Indices
) -> list[View]:
    steps = augment.split("-")
    crops = shifts = [None] * len(samples)
    flips: list[bool] = [False] * len(samples)
    colours: list[Reals | None] = [None] * len(samples)
    if "crop" in steps:
        crops = random_crops(seed, epoch, samples, widths, heights).tolist()
    if "shift" in steps:
        reach = round(size * MOST_SHIFT[augment])
        draws = uniform("shift", seed, epoch, samples[:, None], np.arange(2))
        shifts = ((draws * (2 * reach + 1)).astype(int) - reach).tolist()
    if "flip" in steps:
        flips = (uniform("flip", seed, epoch, samples) < 0.5).tolist()
    if "jitter" in steps:
        brightness = np.interp(uniform("brightness", seed, epoch, samples), (0, 1), BRIGHTNESS)
        saturation = np.interp(uniform("saturation", seed, epoch, samples), (0, 1), SATURATION)
        colours = [b * (s * np.eye(3) + (1 - s) * LUMA) for b, s in zip(brightness, saturation, strict=True)]
    return list(map(View, crops, shifts, flips, colours))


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
