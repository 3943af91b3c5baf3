"""Decode only the part of a plain JPEG that a crop needs. The pixels equal those of a whole decode at that scale."""

import ctypes
import functools
import sys
import threading
import weakref
from contextlib import suppress

import numpy as np
import simplejpeg

from cbm_core.images.decoding import Pixels

Crop = tuple[int, int, int, int]  # left, top, width, height

# Chroma upsampling reads the neighbouring samples, and one sample spans at most 4 pixels.
MARGIN = 4
PROGRESSIVE_MARGIN = 32  # a row of blocks
PROGRESSIVE = 0xC2
REDUCTIONS = (8, 4, 2)  # the decoder averages squares of this side as part of its inverse DCT
SMALLEST_REDUCED_SIDE = 8  # below this, two scales can give the same size, and simplejpeg picks a scale by size

# Where to look for libjpeg-turbo 3: in a conda environment, where its official packages put it, and in the system.
LIBRARIES = (f"{sys.prefix}/lib/libturbojpeg.so.0", "/opt/libjpeg-turbo/lib64/libturbojpeg.so.0", "libturbojpeg.so.0")
TJINIT_DECOMPRESS, TJPARAM_SUBSAMP, TJPF_RGB = 1, 4, 0
BLOCK_WIDTHS = {0: 8, 1: 16, 2: 16, 3: 8, 4: 8, 5: 32, 6: 8}  # by subsampling: 444, 422, 420, grey, 440, 411, 441


class _Region(ctypes.Structure):
    """TurboJPEG's `tjregion`."""

    _fields_ = [(name, ctypes.c_int) for name in ("x", "y", "w", "h")]


class _Fraction(ctypes.Structure):
    """TurboJPEG's `tjscalingfactor`."""

    _fields_ = [(name, ctypes.c_int) for name in ("numerator", "denominator")]


class _Handle:
    """A TurboJPEG decompressor, which is destroyed with this object."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.address = library.tj3Init(TJINIT_DECOMPRESS)
        weakref.finalize(self, library.tj3Destroy, self.address).atexit = False  # a thread may still be using it


_handles = threading.local()


@functools.cache
def turbojpeg() -> ctypes.CDLL | None:
    """Load libjpeg-turbo 3, or return None if it is not installed.

    Version 3 is the first that can decode a region. No maintained wheel offers that, so it is optional.
    """
    handle, text, size, number = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int
    for path in LIBRARIES:
        with suppress(OSError, AttributeError):
            library = ctypes.PyDLL(path)  # giving up the GIL would cost more than the short calls do
            library.tj3Decompress8 = ctypes.CDLL(path).tj3Decompress8  # type: ignore[attr-defined]
            library.tj3Init.restype = handle
            library.tj3DecompressHeader.argtypes = [handle, text, size]
            library.tj3Get.argtypes = [handle, number]
            library.tj3SetScalingFactor.argtypes = [handle, _Fraction]
            library.tj3SetCroppingRegion.argtypes = [handle, _Region]
            library.tj3Decompress8.argtypes = [handle, text, size, handle, number, number]
            library.tj3Destroy.argtypes = [handle]
            return library
    return None


def reduction_for(crop: Crop, size: int) -> int:
    """Return the largest factor (8, 4, 2 or 1) that shrinks `crop` and leaves both its sides at least `size`."""
    most = min(crop[2:]) // max(size, SMALLEST_REDUCED_SIDE)
    return next((reduction for reduction in REDUCTIONS if reduction <= most), 1)


def decode_crop(content: bytes, height_offset: int, crop: Crop, reduction: int = 1) -> Pixels:
    """Decode one crop of a plain JPEG, in the fastest way that is available.

    Args:
        content: The JPEG's bytes.
        height_offset: Where its header states its height.
        crop: The left, top, width and height, in the full-size image.
        reduction: Decode at 1 / `reduction` of the size. The crop's edges are rounded to whole pixels of that scale.

    Returns:
        The crop's RGB pixels, (height, width, 3).
    """
    if reduction > 1:
        left, top, width, height = crop
        left, top, right, bottom = ((x + reduction // 2) // reduction for x in (left, top, left + width, top + height))
        crop = left, top, right - left, bottom - top
    library = turbojpeg()
    pixels = decode_region(library, content, height_offset, crop, reduction) if library else None
    return decode_top(content, height_offset, crop, reduction) if pixels is None else pixels


def decode_region(
    library: ctypes.CDLL, content: bytes, height_offset: int, crop: Crop, reduction: int = 1
) -> Pixels | None:
    """Decode a crop with libjpeg-turbo 3, the `library`. Return None if that fails, as for a rare subsampling.

    The other arguments are those of `decode_crop`, except that `crop` is measured in the reduced image.
    """
    left, top, width, height = crop
    handle = vars(_handles).pop("idle", None) or _Handle(library)  # it is put back only after a success
    decoder = handle.address
    if library.tj3DecompressHeader(decoder, content, len(content)):
        return None
    block = BLOCK_WIDTHS.get(library.tj3Get(decoder, TJPARAM_SUBSAMP))
    if block is None or library.tj3SetScalingFactor(decoder, _Fraction(1, reduction)):
        return None
    start = max(0, left - MARGIN) // block * block
    stop = min(max(left + width + MARGIN, start + block), _reduced(_uint16_at(content, height_offset + 2), reduction))
    pixels = np.empty((height, stop - start, 3), np.uint8)
    if library.tj3SetCroppingRegion(decoder, _Region(start, top, stop - start, height)):
        return None
    if library.tj3Decompress8(decoder, content, len(content), pixels.ctypes.data, 0, TJPF_RGB):
        return None
    _handles.idle = handle
    return pixels[:, left - start : left - start + width]


def decode_top(content: bytes, height_offset: int, crop: Crop, reduction: int = 1) -> Pixels:
    """Decode a crop without libjpeg-turbo 3, skipping only the rows below it.

    A decoder stops where the header says that the image ends, so this lowers the height in a copy of the header. The
    arguments are those of `decode_crop`, except that `crop` is measured in the reduced image.
    """
    left, top, width, height = crop
    rows = (top + height + MARGIN) * reduction
    if content[height_offset - 4] == PROGRESSIVE:
        rows += PROGRESSIVE_MARGIN
    rows = min(rows, _uint16_at(content, height_offset))
    columns = _uint16_at(content, height_offset + 2)
    shortened = bytearray(content)
    shortened[height_offset : height_offset + 2] = rows.to_bytes(2, "big")
    size = {"min_height": _reduced(rows, reduction), "min_width": _reduced(columns, reduction)} if reduction > 1 else {}
    pixels: Pixels = simplejpeg.decode_jpeg(shortened, strict=False, **size)  # it warns of the unread rest
    return pixels[top : top + height, left : left + width]


def _uint16_at(content: bytes, offset: int) -> int:
    return int.from_bytes(content[offset : offset + 2], "big")


def _reduced(side: int, reduction: int) -> int:
    """Return the length of `side` after the decoder shrinks it by `reduction`, rounded up."""
    return -(-side // reduction)
