"""A data set's images, small enough to lie inside a page."""

import base64
import io

from PIL import Image

from cbm_core.images.decoding import Pixels
from cbm_jobs.prediction.map_sheets import for_screens

LOSSLESS_UP_TO = 96


def data_url(pixels: Pixels, longest_side: int, quality: int = 88) -> str:
    image = Image.fromarray(for_screens(pixels))
    image.thumbnail((longest_side, longest_side), Image.Resampling.LANCZOS)
    kind = "png" if max(image.size) <= LOSSLESS_UP_TO else "jpeg"
    image.save(content := io.BytesIO(), kind, quality=quality)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
