"""Antialiased resizing, for evaluation and for packing."""

import numpy as np
from PIL import Image

from cbm_core.images.decoding import Pixels
from cbm_core.images.strips import from_strips

Box = tuple[float, float, float, float]  # left, top, right, bottom
MOST_FLOATS_AT_ONCE = 2**22


def resize(pixels: Pixels, width: int, height: int, box: Box | None = None) -> Pixels:
    """Resize `pixels`, or only their `box`, to `width` × `height` with an antialiased bicubic filter."""
    if pixels.dtype == np.uint8:
        return _bicubic(pixels, width, height, box)
    # Pillow has no 16-bit RGB.
    planes = [_resize_plane(pixels[..., channel], width, height, box) for channel in range(3)]
    return np.stack(planes, axis=-1).round().clip(0, 65535).astype(np.uint16)


def _bicubic(pixels: Pixels, width: int, height: int, box: Box | None) -> Pixels:
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC, box))


def _resize_plane(plane: Pixels, width: int, height: int, box: Box | None) -> Pixels:
    """Resize one channel as floats. A large one is first narrowed strip by strip, to save two copies of it."""
    if plane.size <= MOST_FLOATS_AT_ONCE:
        return _bicubic(plane.astype(np.float32), width, height, box)
    old_height, old_width = plane.shape
    left, top, right, bottom = box or (0, 0, old_width, old_height)

    def narrowed(rows: slice) -> Pixels:
        count = rows.stop - rows.start
        return _bicubic(plane[rows].astype(np.float32), width, count, (left, 0, right, count))

    return _bicubic(from_strips(old_height, old_width, narrowed), width, height, (0, top, width, bottom))


def model_view(pixels: Pixels, size: int, crop_fraction: float | None) -> Pixels:
    """Return the square image that a model sees in evaluation, of shape (size, size, 3).

    Args:
        pixels: The upright image.
        size: The side of the square.
        crop_fraction: The share of the shorter side that a centre crop keeps. Without it, the whole image is kept.
    """
    return whole_view(pixels, size) if crop_fraction is None else centre_view(pixels, size, crop_fraction)


def view_in_image(width: int, height: int, crop_fraction: float | None) -> tuple[float, float, float, float]:
    """Return the left, top, width and height of an image's `model_view`, as fractions of the image's own sides."""
    side = max(width, height) if crop_fraction is None else crop_fraction * min(width, height)
    return (1 - side / width) / 2, (1 - side / height) / 2, side / width, side / height


def whole_view(pixels: Pixels, size: int) -> Pixels:
    """Scale the longer side of `pixels` to `size`, and pad the shorter one. Stretching would distort shapes."""
    height, width = pixels.shape[:2]
    if height == width == size:
        return pixels
    return pad_to_square(resize(pixels, *fitted_size(width, height, size)))


def fitted_size(width: int, height: int, size: int) -> tuple[int, int]:
    """Return the width and height of an image after its longer side is scaled to `size`."""
    longer = max(width, height)
    return max(1, round(width * size / longer)), max(1, round(height * size / longer))


def pad_to_square(pixels: Pixels) -> Pixels:
    """Centre `pixels` on a square of their mean colour, which suits a dark scan as well as a bright photo."""
    height, width = pixels.shape[:2]
    if height == width:
        return pixels
    size = max(height, width)
    top, left = (size - height) // 2, (size - width) // 2
    square = np.empty((size, size, 3), pixels.dtype)
    square[:] = np.rint(pixels.sum(axis=0, dtype=np.uint32).sum(axis=0) / (height * width))
    square[top : top + height, left : left + width] = pixels
    return square


def centre_view(pixels: Pixels, size: int, crop_fraction: float) -> Pixels:
    """Scale the shorter side of `pixels` to `size / crop_fraction`, and cut out the central square of side `size`.

    This is the evaluation transform of timm and torchvision.
    """
    height, width = pixels.shape[:2]
    shorter = int(size / crop_fraction)
    if height == width == size == shorter:
        return pixels
    scaled_width, scaled_height = (int(shorter * side / min(width, height)) for side in (width, height))
    left, top = round((scaled_width - size) / 2), round((scaled_height - size) / 2)
    box = (
        left * width / scaled_width,
        top * height / scaled_height,
        (left + size) * width / scaled_width,
        (top + size) * height / scaled_height,
    )
    return resize(pixels, size, size, box)
