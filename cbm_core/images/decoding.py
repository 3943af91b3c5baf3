"""From a JPEG's or PNG's bytes to upright RGB pixels. All of it runs without the GIL."""

import io
from typing import Any

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[Any]  # (height, width, 3) uint8 or uint16

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

cv2.setNumThreads(0)  # the parallelism is across images


def decode(content: bytes, height_offset: int, orientation: int) -> Pixels:
    """The whole image. A height offset marks a JPEG that libjpeg-turbo read without complaint when packing."""
    if height_offset:
        pixels = simplejpeg.decode_jpeg(content)
    elif content.startswith(PNG_SIGNATURE):
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
        bgr = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
        if bgr is None:
            raise ValueError("the PNG is damaged")
        pixels = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
    else:
        pixels = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    return upright(pixels, orientation)


def find_height_offset(jpeg: bytes) -> int:
    """Walk the segments to the frame header, passing over any thumbnail inside one. 0 if there is none."""
    position = 2
    while position + 9 <= len(jpeg) and jpeg[position] == 0xFF:
        marker = jpeg[position + 1]
        if marker in (0xC0, 0xC1, 0xC2):  # baseline, extended and progressive
            return position + 5
        position += 1 if marker == 0xFF else 2 + int.from_bytes(jpeg[position + 2 : position + 4], "big")
    return 0


def upright(pixels: Pixels, orientation: int) -> Pixels:
    """Apply an EXIF orientation."""
    if orientation == 1:
        return pixels
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)
