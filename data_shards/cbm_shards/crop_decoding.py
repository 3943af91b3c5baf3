"""Decodes no more of a plain JPEG than a crop needs. The pixels are those of a whole decode."""

import ctypes
import functools
import sys
from contextlib import suppress

import numpy as np
import simplejpeg

from cbm_shards.decoding import Pixels

Crop = tuple[int, int, int, int]  # left, top, width, height

# Chroma upsampling reads the neighbouring samples, and one sample spans at most 4 pixels.
MARGIN = 4
PROGRESSIVE_MARGIN = 32  # a row of blocks
PROGRESSIVE = 0xC2

# Conda's, the project's own packages', and the system's.
LIBRARIES = (f"{sys.prefix}/lib/libturbojpeg.so.0", "/opt/libjpeg-turbo/lib64/libturbojpeg.so.0", "libturbojpeg.so.0")
TJINIT_DECOMPRESS, TJPARAM_SUBSAMP, TJPF_RGB = 1, 4, 0
BLOCK_WIDTHS = {0: 8, 1: 16, 2: 16, 3: 8, 4: 8, 5: 32, 6: 8}  # by subsampling: 444, 422, 420, grey, 440, 411, 441


class _Region(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("x", "y", "w", "h")]


@functools.cache
def turbojpeg() -> ctypes.CDLL | None:
    """libjpeg-turbo 3, the first that can decode a region. No maintained wheel offers that, so it is optional."""
    handle, text, size, number = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int
    for path in LIBRARIES:
        with suppress(OSError, AttributeError):
            library = ctypes.PyDLL(path)  # giving up the GIL would cost more than the short calls do
            library.tj3Decompress8 = ctypes.CDLL(path).tj3Decompress8  # type: ignore[attr-defined]
            library.tj3Init.restype = handle
            library.tj3DecompressHeader.argtypes = [handle, text, size]
            library.tj3Get.argtypes = [handle, number]
            library.tj3SetCroppingRegion.argtypes = [handle, _Region]
            library.tj3Decompress8.argtypes = [handle, text, size, handle, number, number]
            library.tj3Destroy.argtypes = [handle]
            return library
    return None


def decode_crop(content: bytes, height_offset: int, crop: Crop) -> Pixels:
    library = turbojpeg()
    pixels = decode_region(library, content, height_offset, crop) if library else None
    return decode_top(content, height_offset, crop) if pixels is None else pixels


def decode_region(library: ctypes.CDLL, content: bytes, height_offset: int, crop: Crop) -> Pixels | None:
    """None if the library declines, as it does for an unusual subsampling."""
    left, top, width, height = crop
    decoder = library.tj3Init(TJINIT_DECOMPRESS)
    try:
        if library.tj3DecompressHeader(decoder, content, len(content)):
            return None
        block = BLOCK_WIDTHS.get(library.tj3Get(decoder, TJPARAM_SUBSAMP))
        if block is None:
            return None
        start = max(0, left - MARGIN) // block * block
        stop = min(max(left + width + MARGIN, start + block), _stated(content, height_offset + 2))
        pixels = np.empty((height, stop - start, 3), np.uint8)
        if library.tj3SetCroppingRegion(decoder, _Region(start, top, stop - start, height)):
            return None
        if library.tj3Decompress8(decoder, content, len(content), pixels.ctypes.data, 0, TJPF_RGB):
            return None
        return pixels[:, left - start : left - start + width]
    finally:
        library.tj3Destroy(decoder)


def decode_top(content: bytes, height_offset: int, crop: Crop) -> Pixels:
    """The decoder stops where the header says that the image ends, so we lower the height there."""
    left, top, width, height = crop
    rows = top + height + (PROGRESSIVE_MARGIN if content[height_offset - 4] == PROGRESSIVE else MARGIN)
    shortened = bytearray(content)
    shortened[height_offset : height_offset + 2] = min(rows, _stated(content, height_offset)).to_bytes(2, "big")
    pixels: Pixels = simplejpeg.decode_jpeg(shortened, strict=False)  # it warns of the unread rest
    return pixels[top : top + height, left : left + width]


def _stated(content: bytes, offset: int) -> int:
    return int.from_bytes(content[offset : offset + 2], "big")
