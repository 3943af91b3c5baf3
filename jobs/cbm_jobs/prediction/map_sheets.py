"""One picture for an image, with a tile for each concept's map."""

import io
import math
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib import font_manager
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from cbm_core.images.decoding import Pixels

TILE, GAP, LINE, LETTERS = 160, 6, 14, 26
DARKEST = 0.25  # of the brightness, where the map is 0. A tint would hide the colours that concepts are about


def for_screens(pixels: Pixels) -> Pixels:
    if pixels.dtype != np.uint16:
        return pixels
    low, high = np.percentile(pixels, [0.5, 99.5])  # X-rays seldom use the whole range
    return np.interp(pixels, (low, max(high, low + 1)), (0, 255)).astype(np.uint8)


def map_sheet(view: Pixels, maps: NDArray[np.float32], captions: Sequence[tuple[str, str]]) -> bytes:
    """A JPEG file. `view` is what the model saw, at the size of a tile, and a caption is a concept and its value."""
    photo = Image.fromarray(for_screens(view))
    tiles = [(photo, ("what the model sees", f"maps of {maps.shape[1]} × {maps.shape[2]}"))]
    for own, caption in zip(maps, captions, strict=True):
        light = np.asarray(Image.fromarray(own).resize((TILE, TILE), Image.Resampling.BILINEAR))[..., None]
        tiles.append(
            (Image.fromarray((np.asarray(photo) * (DARKEST + (1 - DARKEST) * light)).astype(np.uint8)), caption)
        )
    columns, (width, height) = math.ceil(len(tiles) ** 0.5), (TILE + GAP, TILE + 3 * LINE + GAP)
    sheet = Image.new("RGB", (columns * width + GAP, math.ceil(len(tiles) / columns) * height + GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 11)
    for position, (tile, (name, value)) in enumerate(tiles):
        left, top = GAP + position % columns * width, GAP + position // columns * height
        sheet.paste(tile, (left, top))
        for number, line in enumerate([*textwrap.wrap(name, LETTERS, max_lines=2, placeholder="…"), value[:LETTERS]]):
            pen.text((left, top + TILE + 1 + number * LINE), line, "black", font)
    sheet.save(content := io.BytesIO(), "jpeg", quality=90)
    return content.getvalue()
