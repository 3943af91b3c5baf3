"""Antialiased resizing, for evaluation and for packing."""

import numpy as np
from PIL import Image

from cbm_core.images.decoding import Pixels

Box = tuple[float, float, float, float]


def resize(pixels: Pixels, width: int, height: int, box: Box | None = None) -> Pixels:
    def bicubic(plane: Pixels) -> Pixels:
        return np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BICUBIC, box))

    if pixels.dtype == np.uint8:
        return bicubic(pixels)
    planes = [bicubic(pixels[..., channel].astype(np.float32)) for channel in range(3)]  # no 16-bit RGB in Pillow
    return np.stack(planes, axis=-1).round().clip(0, 65535).astype(np.uint16)


def centre_view(pixels: Pixels, size: int, crop_fraction: float) -> Pixels:
    """Scale the shorter side to size / crop_fraction and take the middle, as timm and torchvision do."""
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
