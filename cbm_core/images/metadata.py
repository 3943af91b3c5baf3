"""Remove names, places, dates and comments from a JPEG or a PNG, without compressing its pixels again.

Only the parts that say how to show the pixels are kept, so unknown kinds of metadata are removed too.
"""

import re
import struct
import zlib
from collections.abc import Iterator

from cbm_core.images.decoding import PNG_SIGNATURE

APP0, APP1, APP2, APP14, APP15 = 0xE0, 0xE1, 0xE2, 0xEE, 0xEF
COMMENT = 0xFE
END_OF_IMAGE = 0xD9
START_OF_SCAN = 0xDA
# In compressed data, 0xFF is followed by 0 or by a restart marker. Neither begins a segment.
JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
JFIF_BYTES = 12  # the segment's fixed fields, without a thumbnail
ADOBE_BYTES = 12
KEPT_PNG_CHUNKS = {b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP", b"sBIT"}


def strip_metadata(content: bytes, orientation: int) -> bytes:
    """Return the JPEG or PNG `content` without EXIF, XMP, IPTC, comments, text, thumbnails or trailing data.

    The colour profile stays. An `orientation` other than 1 is written as the only EXIF tag.
    """
    is_png = content.startswith(PNG_SIGNATURE)
    return b"".join(_png_parts(content, orientation) if is_png else _jpeg_parts(content, orientation))


def _jpeg_parts(content: bytes, orientation: int) -> Iterator[bytes]:
    """Yield the segments of a JPEG that are kept, with a new EXIF segment for the orientation."""
    yield content[:2]
    exif = _jpeg_segment(APP1, b"Exif\0\0" + _orientation_tag(orientation)) if orientation != 1 else b""
    position = 2
    while (found := JPEG_MARKER.search(content, position)) and (marker := found[0][1]) != END_OF_IMAGE:
        position = found.end() + max(2, int.from_bytes(content[found.end() : found.end() + 2], "big"))
        body = content[found.end() + 2 : position]
        if marker == APP0:
            if body.startswith(b"JFIF\0") and len(body) >= JFIF_BYTES:
                yield _jpeg_segment(marker, body[:JFIF_BYTES] + b"\0\0")
        elif marker == APP14 and body.startswith(b"Adobe"):  # it says whether the channels are RGB, YCbCr or CMYK
            yield _jpeg_segment(marker, body[:ADOBE_BYTES])
        elif marker == APP2 and body.startswith(b"ICC_PROFILE\0"):
            yield content[found.start() : position]
        elif not (APP0 <= marker <= APP15 or marker == COMMENT):
            if marker == START_OF_SCAN:
                after_scan = JPEG_MARKER.search(content, position)
                position = after_scan.start() if after_scan else len(content)
            yield exif + content[found.start() : position]
            exif = b""
    yield bytes([0xFF, END_OF_IMAGE])


def _jpeg_segment(marker: int, body: bytes) -> bytes:
    """Return a JPEG segment: its marker, its length and its body."""
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def _png_parts(content: bytes, orientation: int) -> Iterator[bytes]:
    """Yield the chunks of a PNG that are kept, with a new EXIF chunk for the orientation."""
    yield PNG_SIGNATURE
    position = len(PNG_SIGNATURE)
    kind = b""
    while kind != b"IEND" and position + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, position)
        if kind in KEPT_PNG_CHUNKS:
            yield content[position : position + length + 12]
        if kind == b"IHDR" and orientation != 1:
            chunk = b"eXIf" + _orientation_tag(orientation)
            yield struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        position += length + 12


def _orientation_tag(orientation: int) -> bytes:
    """Return EXIF data that holds only the orientation: a TIFF header, and one entry for tag 0x0112."""
    return struct.pack(">2sHIHHHIHHI", b"MM", 42, 8, 1, 0x0112, 3, 1, orientation, 0, 0)
