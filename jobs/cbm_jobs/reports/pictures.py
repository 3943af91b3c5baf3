"""A data set's images, small enough to lie inside a page."""

import base64
import io

import numpy as np
from PIL import Image

from cbm_core.images.decoding import Pixels

LOSSLESS_UP_TO = 96


def data_url(pixels: Pixels, longest_side: int) -> str:
    if pixels.dtype == np.uint16:  # X-rays seldom use the whole range
        low, high = np.percentile(pixels, [0.5, 99.5])
        pixels = np.interp(pixels, (low, max(high, low + 1)), (0, 255)).astype(np.uint8)
    image = Image.fromarray(pixels)
    image.thumbnail((longest_side, longest_side), Image.Resampling.LANCZOS)
    kind = "png" if max(image.size) <= LOSSLESS_UP_TO else "jpeg"
    image.save(content := io.BytesIO(), kind, quality=88)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
