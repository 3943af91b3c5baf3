"""Small grey versions of images, and their fine detail, which shows whether two images are of the same scene."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from cbm_core.images.decoding import Pixels

SIDE = 32
LEAST_SIDE = 16  # A smaller image has too few pixels to be told from one that resembles it, so it counts as flat
FINE, COARSE, NEIGHBOURHOOD = 0.6, 1.4, 1.5  # widths of Gaussians, in a thumbnail's pixels
FAINTEST = 1.0  # grey levels. Weaker detail may be rounding or compression
RICH_DETAIL = 0.55  # nine photographs in ten have this amount, and a plain shape does not

Thumbnails = NDArray[np.uint8]  # (SIDE, SIDE), or several of those
Detail = NDArray[np.float32]


def thumbnail(pixels: Pixels) -> Thumbnails:
    """Shrink RGB `pixels` to a grey uint8 image of shape (SIDE, SIDE).

    16-bit images seldom use their whole range, so their brightest value becomes white.
    """
    if min(pixels.shape[:2]) < LEAST_SIDE:
        return np.zeros((SIDE, SIDE), np.uint8)
    grey: NDArray[Any] = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    grey = cv2.resize(grey, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    if grey.dtype == np.uint16:
        grey = np.rint(grey * (255 / max(255, int(grey.max()))))
    return grey.astype(np.uint8)


def fine_detail(grey: NDArray[Any]) -> Detail:
    """Return the fine texture of the thumbnail `grey`: a band-pass filter, divided by its local strength.

    Brightness and contrast do not change it. Without the division, one sharp outline would make all images of a shape
    look alike.
    """
    grey = grey.astype(np.float32)
    band = _blurred(grey, FINE) - _blurred(grey, COARSE)
    return np.asarray(band / np.sqrt(_blurred(band * band, NEIGHBOURHOOD) + FAINTEST**2), np.float32)


def amount_of_detail(texture: Detail) -> float:
    """Return how much `texture` an image has: from 0 if it is flat, to nearly 1 if it has texture everywhere."""
    return float(np.square(texture).mean())


def _blurred(grey: NDArray[Any], width: float) -> NDArray[Any]:
    return cv2.GaussianBlur(grey, (0, 0), width)
