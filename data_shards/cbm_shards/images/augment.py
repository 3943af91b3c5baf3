"""Random augmentation of batches. What happens to an image depends only on the seed, the epoch and its position.

The random choices are planned first, for a whole batch. The private functions that apply them change a batch of shape
(B, size, size, 3) in place.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from cbm_core.augmentations import AugmentStep
from cbm_core.config import LUMA
from cbm_core.errors import UserError
from cbm_core.images.decoding import Pixels
from cbm_shards.format.stored_images import StoredImages
from cbm_shards.hashed_rng import Indices, Reals, uniform
from cbm_shards.images.rand_augment import rand_augment

CROP_AREA = (0.08, 1.0)
CROP_ASPECT = (3 / 4, 4 / 3)
CROP_ATTEMPTS = 10
BRIGHTNESS = (1 - 32 / 255, 1 + 32 / 255)
SATURATION = (0.5, 1.5)


class Edit(NamedTuple):
    """One augmentation step after the crop, with its random choices for each image."""

    apply: Callable[[Pixels, Any], None]  # to a batch, in place
    draws: NDArray[Any]  # a row for each image


class Views(NamedTuple):
    """The planned augmentation of a batch: each image's crop, and the steps that follow it."""

    crops: Indices | None  # (B, 4): left, top, width, height. None if there is no random crop
    edits: list[Edit]

    def part(self, images: slice) -> "Views":
        """Return the plan for a slice of the batch's `images`."""
        crops = None if self.crops is None else self.crops[images]
        return Views(crops, [Edit(apply, draws[images]) for apply, draws in self.edits])

    def apply_edits(self, pixels: Pixels) -> None:
        """Apply every step after the crop to `pixels`, (B, size, size, 3), in place."""
        for apply, draws in self.edits:
            apply(pixels, draws)


def plan_views(
    steps: Sequence[AugmentStep], size: int, seed: int, epoch: int, samples: Indices, source: StoredImages
) -> Views:
    """Make all the random choices for augmenting one batch.

    Args:
        steps: The augmentation's steps, in order.
        size: The side of the batch's images.
        seed: The run's seed.
        epoch: The epoch's number.
        samples: The positions of the batch's images in `source`.
        source: The stored images, whose sizes limit the crops.
    """
    is_cropped = any(step.name == "crop" for step in steps)
    crops = random_crops(seed, epoch, samples, *source.upright_sizes(samples)) if is_cropped else None
    return Views(crops, [_plan_edit(step, size, seed, epoch, samples) for step in steps if step.name != "crop"])


def _plan_edit(step: AugmentStep, size: int, seed: int, epoch: int, samples: Indices) -> Edit:
    """Make the random choices of one `step` for the images `samples`."""
    draw = partial(uniform, step.name, seed, epoch)
    match step.name, step.numbers:
        case "jitter", _:
            return Edit(_jitter, random_jitter(seed, epoch, samples))
        case "shift", (share,):
            reach = round(size * share)
            return Edit(_shift, (draw(samples[:, None], np.arange(2)) * (2 * reach + 1)).astype(np.int64) - reach)
        case "flip", _:
            return Edit(_flip, draw(samples) < 0.5)
        case "vflip", _:
            return Edit(_flip_vertically, draw(samples) < 0.5)
        case "rot90", _:
            return Edit(_rotate_by_quarters, (draw(samples) * 4).astype(np.int64))
        case "rotate", (degrees,):
            return Edit(_rotate, (2 * draw(samples) - 1) * degrees)
        case "randaugment", (count, magnitude):
            draws = draw(samples[:, None, None], np.arange(int(count))[:, None], np.arange(2))
            return Edit(partial(_rand_augment, magnitude), draws)
    return Edit(partial(_apply_plugin, step), (draw(samples) * 2**53).astype(np.int64))


def _jitter(pixels: Pixels, factors: Reals) -> None:
    """Scale each image's brightness and saturation by its two `factors`."""
    for image, (brightness, saturation) in zip(pixels, factors, strict=True):
        cv2.transform(image, brightness * (saturation * np.eye(3) + (1 - saturation) * np.array(LUMA)), image)


def _shift(pixels: Pixels, shifts: Indices) -> None:
    """Move each image right and down by its two `shifts`, in pixels, and fill the border with black."""
    count, size, reach = *pixels.shape[:2], int(np.abs(shifts).max())
    padded = np.zeros((count, size + 2 * reach, size + 2 * reach, 3), pixels.dtype)
    padded[:, reach : reach + size, reach : reach + size] = pixels
    windows = sliding_window_view(padded, (1, size, size, 3))
    pixels[...] = windows[np.arange(count), reach - shifts[:, 1], reach - shifts[:, 0], 0, 0]


def _flip(pixels: Pixels, is_chosen: NDArray[np.bool_]) -> None:
    """Mirror the chosen images from left to right."""
    chosen = np.flatnonzero(is_chosen)
    if len(chosen) <= 2:
        for image in chosen:
            cv2.flip(pixels[image], 1, pixels[image])
    else:  # as one tall image
        pixels[chosen] = cv2.flip(pixels[chosen].reshape(-1, *pixels.shape[2:]), 1).reshape(-1, *pixels.shape[1:])


def _flip_vertically(pixels: Pixels, is_chosen: NDArray[np.bool_]) -> None:
    pixels[is_chosen] = pixels[is_chosen, ::-1]


def _rotate_by_quarters(pixels: Pixels, quarters: Indices) -> None:
    """Rotate each image counterclockwise by its number of quarter turns, from 0 to 3."""
    for image, turns in zip(pixels, quarters.tolist(), strict=True):
        if turns:
            image[...] = cv2.rotate(
                image, (cv2.ROTATE_90_COUNTERCLOCKWISE, cv2.ROTATE_180, cv2.ROTATE_90_CLOCKWISE)[turns - 1]
            )


def _rotate(pixels: Pixels, degrees: Reals) -> None:
    """Rotate each image by its `degrees`. The corners are filled by reflection, as test images have no black ones."""
    size = pixels.shape[1]
    for image, angle in zip(pixels, degrees.tolist(), strict=True):
        matrix = cv2.getRotationMatrix2D(((size - 1) / 2, (size - 1) / 2), angle, 1)
        image[...] = cv2.warpAffine(image, matrix, (size, size), borderMode=cv2.BORDER_REFLECT_101)


def _rand_augment(magnitude: float, pixels: Pixels, draws: Reals) -> None:
    """Apply RandAugment at this `magnitude` to each image, with that image's `draws`."""
    for image, image_draws in zip(pixels, draws.tolist(), strict=True):
        image[...] = np.asarray(rand_augment(Image.fromarray(image), image_draws, magnitude))


def _apply_plugin(step: AugmentStep, pixels: Pixels, seeds: Indices) -> None:
    """Apply a user's augmentation to each image, with a generator made from that image's seed."""
    assert step.plugin is not None
    for image, seed in zip(pixels, seeds.tolist(), strict=True):
        result = np.asarray(step.plugin.value(image, np.random.default_rng(seed), *step.numbers))
        if (result.shape, result.dtype) != (image.shape, image.dtype):
            given, returned = (f"{array.dtype} {array.shape}" for array in (image, result))
            raise UserError(f"The augmentation {step.name} must return what it is given, {given}, not {returned}.")
        image[...] = result


def random_jitter(seed: int, epoch: int, samples: Indices) -> Reals:
    """Return the brightness and saturation factors of the images `samples` for a `seed` and `epoch`, as (B, 2)."""
    ranges = {"brightness": BRIGHTNESS, "saturation": SATURATION}
    return np.stack([np.interp(uniform(k, seed, epoch, samples), (0, 1), ends) for k, ends in ranges.items()], 1)


def random_crops(seed: int, epoch: int, samples: Indices, widths: Indices, heights: Indices) -> Indices:
    """Draw a crop for each image, with the distribution of torchvision's RandomResizedCrop (the Inception crop).

    Args:
        seed: The run's seed.
        epoch: The epoch's number.
        samples: The images' positions in their split, (B,).
        widths: Their upright widths, (B,).
        heights: Their upright heights, (B,).

    Returns:
        The left, top, width and height of each crop, (B, 4).
    """
    draws = uniform("crop", seed, epoch, samples[:, None], np.arange(2 * CROP_ATTEMPTS + 2))
    area = (widths * heights)[:, None] * np.interp(draws[:, :CROP_ATTEMPTS], (0, 1), CROP_AREA)
    aspect = np.exp(np.interp(draws[:, CROP_ATTEMPTS:-2], (0, 1), np.log(CROP_ASPECT)))
    tried_widths, tried_heights = np.rint(np.sqrt(area * aspect)), np.rint(np.sqrt(area / aspect))
    fits = (tried_widths <= widths[:, None]) & (tried_heights <= heights[:, None])
    fits &= (tried_widths > 0) & (tried_heights > 0)

    # Where no attempt fits: the largest central crop of an allowed shape.
    found = fits.any(1)
    first = (np.arange(len(samples)), fits.argmax(1))
    width = np.where(found, tried_widths[first], np.minimum(widths, np.rint(heights * CROP_ASPECT[1])))
    height = np.where(found, tried_heights[first], np.minimum(heights, np.rint(widths / CROP_ASPECT[0])))
    left = np.where(found, draws[:, -2] * (widths - width + 1), (widths - width) / 2)
    top = np.where(found, draws[:, -1] * (heights - height + 1), (heights - height) / 2)
    crops: Indices = np.stack([left, top, width, height], axis=1).astype(np.int64)
    return crops
