"""Draws an image's concept maps as one picture, called a sheet, that has a tile for each concept."""

import io
import math
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib import font_manager
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from cbm_core.images.decoding import Pixels
from cbm_jobs.common.pictures import stretch_to_8_bits

TILE_SIDE = 160  # in pixels, like the next two
GAP = 6
LINE_HEIGHT = 14
LETTERS_PER_LINE = 26
DARKEST = 0.25  # the brightness where a map is 0. A tint would hide the colours that concepts are about


def draw_map_sheet(view: Pixels, maps: NDArray[np.float32], captions: Sequence[tuple[str, str]]) -> bytes:
    """Draw one image's sheet of maps.

    Args:
        view: What the model saw, resized to `TILE_SIDE`.
        maps: (concepts, side, side) from 0 to 1.
        captions: The name and the predicted value of each concept.

    Returns:
        The contents of a JPEG file.
    """
    photo = Image.fromarray(stretch_to_8_bits(view))
    tiles = [(photo, ("what the model sees", f"maps of {maps.shape[1]} × {maps.shape[2]}"))]
    tiles += [(_shaded(photo, concept_map), caption) for concept_map, caption in zip(maps, captions, strict=True)]
    columns = math.ceil(len(tiles) ** 0.5)
    rows = math.ceil(len(tiles) / columns)
    cell_width = TILE_SIDE + GAP
    cell_height = TILE_SIDE + 3 * LINE_HEIGHT + GAP
    sheet = Image.new("RGB", (columns * cell_width + GAP, rows * cell_height + GAP), "white")
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 11)
    for position, (tile, (name, value)) in enumerate(tiles):
        left = GAP + position % columns * cell_width
        top = GAP + position // columns * cell_height
        sheet.paste(tile, (left, top))
        lines = [*textwrap.wrap(name, LETTERS_PER_LINE, max_lines=2, placeholder="…"), value[:LETTERS_PER_LINE]]
        for number, line in enumerate(lines):
            pen.text((left, top + TILE_SIDE + 1 + number * LINE_HEIGHT), line, "black", font)
    content = io.BytesIO()
    sheet.save(content, "jpeg", quality=90)
    return content.getvalue()


def _shaded(photo: Image.Image, concept_map: NDArray[np.float32]) -> Image.Image:
    """Return the photo, darkened where the map is low."""
    light = np.asarray(Image.fromarray(concept_map).resize(photo.size, Image.Resampling.BILINEAR))[..., None]
    return Image.fromarray((np.asarray(photo) * (DARKEST + (1 - DARKEST) * light)).astype(np.uint8))
