"""Decode the bytes of a JPEG or PNG to upright RGB pixels. The decoders release the GIL."""

import io
from typing import Any

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from cbm_core.images.strips import converted_pixels

Pixels = NDArray[Any]  # (height, width, 3) uint8 or uint16

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PLAIN_FRAMES = (0xC0, 0xC1, 0xC2)  # the markers of baseline, extended and progressive JPEG

cv2.setNumThreads(0)  # the parallelism is across images


def decode(content: bytes, height_offset: int, orientation: int) -> Pixels:
    """Decode a whole image to upright RGB pixels, (height, width, 3).

    Args:
        content: The bytes of a JPEG or PNG file.
        height_offset: Above 0 only for a "plain" JPEG: one that libjpeg-turbo read without a warning when it was
            packed. Such a JPEG takes the fast path.
        orientation: The EXIF orientation, from 1 to 8.
    """
    if height_offset:
        pixels = simplejpeg.decode_jpeg(content)
    elif content.startswith(PNG_SIGNATURE):
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
        bgr = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
        if bgr is None:
            raise ValueError("the PNG is damaged")
        pixels = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
    else:
        pixels = converted_pixels(Image.open(io.BytesIO(content)), "RGB")
    return apply_orientation(pixels, orientation)


def find_height_offset(jpeg: bytes, frame_markers: tuple[int, ...] = PLAIN_FRAMES) -> int:
    """Return the position in `jpeg` where its frame header states the image's height, or 0 if it has none.

    Whole segments are skipped, so the header of an embedded thumbnail is not found by mistake. Only a header with one
    of the `frame_markers` counts.
    """
    position = 2
    while position + 9 <= len(jpeg) and jpeg[position] == 0xFF:
        marker = jpeg[position + 1]
        if marker in frame_markers:
            return position + 5
        position += 1 if marker == 0xFF else 2 + int.from_bytes(jpeg[position + 2 : position + 4], "big")
    return 0


def apply_orientation(pixels: Pixels, orientation: int) -> Pixels:
    """Return `pixels` rotated and mirrored as the EXIF `orientation`, from 1 to 8, requires."""
    if orientation == 1:
        return pixels
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)
