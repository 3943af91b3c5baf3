"""Work on a large image a strip of rows at a time, so that temporary copies of it stay small."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

STRIP_PIXELS = 2**19


def strips(height: int, width: int) -> list[slice]:
    """Return the rows of each strip of an image. An image of up to `STRIP_PIXELS` is one strip."""
    rows = max(1, STRIP_PIXELS // width)
    return [slice(top, min(top + rows, height)) for top in range(0, height, rows)]


def from_strips(height: int, width: int, strip_at: Callable[[slice], NDArray[Any]]) -> NDArray[Any]:
    """Return an array of `height` rows, which `strip_at` gives for each strip of an image of this size."""
    first, *others = strips(height, width)
    top = strip_at(first)
    if not others:
        return top
    whole = np.empty((height, *top.shape[1:]), top.dtype)
    whole[first] = top
    for rows in others:
        whole[rows] = strip_at(rows)
    return whole


def converted_pixels(image: Image.Image, mode: str) -> NDArray[Any]:
    """Return `np.asarray(image.convert(mode))`, which by itself would make three copies of the whole image."""
    image.load()  # this may turn a TIFF upright
    width, height = image.size
    return from_strips(
        height, width, lambda rows: np.asarray(image.crop((0, rows.start, width, rows.stop)).convert(mode))
    )
