"""Encodes images so that a web page can hold them."""

import base64
import io

from PIL import Image

from cbm_core.images.decoding import Pixels
from cbm_jobs.prediction.map_sheets import stretch_to_8_bits

MAX_LOSSLESS_SIDE = 96


def data_url(pixels: Pixels, longest_side: int, quality: int = 88) -> str:
    """Return an image as a data URL. A small image is a PNG, and a larger one a JPEG.

    Args:
        pixels: The decoded image.
        longest_side: A larger image is shrunk to this many pixels.
        quality: The JPEG quality.
    """
    image = Image.fromarray(stretch_to_8_bits(pixels))
    image.thumbnail((longest_side, longest_side), Image.Resampling.LANCZOS)
    image_format = "png" if max(image.size) <= MAX_LOSSLESS_SIDE else "jpeg"
    image.save(content := io.BytesIO(), image_format, quality=quality)
    return f"data:image/{image_format};base64,{base64.b64encode(content.getvalue()).decode()}"
