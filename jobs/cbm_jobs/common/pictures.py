"""Reads packed images whole, and encodes them so that a web page can hold them."""

import base64
import io

import numpy as np
from PIL import Image

from cbm_core.images.decoding import Pixels, decode
from cbm_shards.format.stored_images import StoredImages

MAX_LOSSLESS_SIDE = 96
BLANK = np.full((8, 8, 3), 224, np.uint8)  # stands in for an embedding


def read_packed_image(samples: StoredImages, sample: int) -> Pixels:
    """Decode the whole image, or read the embedding, that has the position `sample` among the `samples` of a split."""
    if samples.bit_depth == 32:
        return np.frombuffer(samples.content(sample), np.float32)
    *_, orientation, height_offset = samples.index.item(sample)
    return decode(samples.content(sample), height_offset, orientation)


def stretch_to_8_bits(pixels: Pixels) -> Pixels:
    """Return 8-bit `pixels` as they are, and stretch 16-bit ones to 8 bits, since X-rays seldom use the whole range."""
    if pixels.dtype != np.uint16:
        return pixels
    low, high = np.percentile(pixels, [0.5, 99.5])
    return np.interp(pixels, (low, max(high, low + 1)), (0, 255)).astype(np.uint8)


def data_url(pixels: Pixels, longest_side: int, quality: int = 88) -> str:
    """Return an image as a data URL. A small image is a PNG, and a larger one a JPEG.

    Args:
        pixels: The decoded image.
        longest_side: A larger image is shrunk to this many pixels.
        quality: The JPEG quality.
    """
    image = Image.fromarray(BLANK if pixels.ndim == 1 else stretch_to_8_bits(pixels))
    image.thumbnail((longest_side, longest_side), Image.Resampling.LANCZOS)
    image_format = "png" if max(image.size) <= MAX_LOSSLESS_SIDE else "jpeg"
    image.save(content := io.BytesIO(), image_format, quality=quality)
    return f"data:image/{image_format};base64,{base64.b64encode(content.getvalue()).decode()}"
