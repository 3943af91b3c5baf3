"""Check an image that was sent to a server, before it is decoded. A small file can hold a huge image."""

import math
from typing import NamedTuple

from PIL import ExifTags, Image

from cbm_core.errors import UserError
from cbm_core.images.dicom import dicom_size, open_dicom
from cbm_core.images.folders import is_dicom
from cbm_core.images.validation import DECODING_ERRORS, open_image
from cbm_core.images.viewing import UnusableImage, has_deep_pixels, tiff_tag

MOST_PIXELS = 64_000_000
LONGEST_SIDE = 65_535  # the tables for resizing grow with a side, however thin the image is
MOST_DECODING_BYTES = 650_000_000
# The formats that are accepted. Pillow knows dozens more, and would hand an EPS file to Ghostscript.
# With each, the most bytes of memory that a pixel needs until the image is resized: with 8 bits, and with more.
# benchmarks/server_memory.py measures them.
BYTES_PER_PIXEL = {
    "JPEG": (9, 9),
    "MPO": (9, 9),
    "PNG": (9, 12),
    "WEBP": (22, 22),
    "TIFF": (16, 28),
    "BMP": (9, 9),
    "GIF": (9, 9),
    "AVIF": (32, 32),
    "HEIF": (15, 36),
    "JPEG2000": (28, 36),
    "PPM": (12, 28),
    "DICOM": (28, 60),  # grey, and in colour
}
TRANSPARENT_16_BIT_PNG = {"colour": 16, "grey": 22}  # such a file needs more for a pixel
WITH_FOUR_CHANNELS = 12  # at least, for a pixel with transparency or in CMYK
BYTES_FOR_STRIPS = 30_000_000


class RequestRefused(UserError):
    """A request that the server rejects. `status` is the HTTP status to answer with."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Header(NamedTuple):
    """What an upload's header says."""

    format: str
    size: tuple[int, int]
    decoded_pixels: int
    bytes_per_pixel: int


def check_upload(name: str, content: bytes) -> int:
    """Check the format and the size in the header of an uploaded image.

    Args:
        name: What a message calls the image.
        content: The file.

    Returns:
        The most bytes of memory that decoding and resizing it will take.

    Raises:
        RequestRefused: If the server does not take the image.
    """
    try:
        header = _dicom_header(content) if is_dicom(content) else _image_header(name, content)
        if math.prod(header.size) > MOST_PIXELS:
            raise Image.DecompressionBombError
    except Image.DecompressionBombError:
        raise RequestRefused(413, f"{name} has over {MOST_PIXELS:,} pixels. Send it smaller.") from None
    except (UnusableImage, *DECODING_ERRORS) as error:
        raise RequestRefused(422, f"{name} cannot be read: {error}.") from None
    if max(header.size) > LONGEST_SIDE:
        raise RequestRefused(413, f"{name} has a side of over {LONGEST_SIDE:,} pixels. Send it smaller.")
    pixels = header.decoded_pixels
    if pixels > (most := (MOST_DECODING_BYTES - BYTES_FOR_STRIPS) // header.bytes_per_pixel):
        raise RequestRefused(
            413, f"{name} has {pixels:,} pixels, and the limit for this kind of {header.format} is {most:,}. Shrink it."
        )
    return pixels * header.bytes_per_pixel + min(BYTES_FOR_STRIPS, 60 * pixels)


def _image_header(name: str, content: bytes) -> _Header:
    """Read the header of the upload `name` with Pillow, if its format is accepted."""
    _check_format(name, _formats_by_signature(content))  # Pillow decodes an icon as soon as it opens it
    image = open_image(content)
    _check_format(name, [str(image.format)])
    return _Header(str(image.format), image.size, _decoded_pixels(image), _bytes_per_pixel(image, content))


def _dicom_header(content: bytes) -> _Header:
    dicom = open_dicom(content, may_be_deflated=False)
    size = dicom_size(dicom)
    is_colour = dicom.get("PhotometricInterpretation") not in ("MONOCHROME1", "MONOCHROME2")
    return _Header("DICOM", size, math.prod(size), BYTES_PER_PIXEL["DICOM"][is_colour])


def _formats_by_signature(content: bytes) -> list[str]:
    """Return Pillow's formats whose files begin as `content` does."""
    Image.init()
    start = content[:16].ljust(16)
    return [name for name, (_, accepts) in list(Image.OPEN.items()) if accepts and accepts(start)]


def _check_format(name: str, formats: list[str]) -> None:
    """Raise if the image `name` has one of these `formats`, and none of them is accepted."""
    if formats and BYTES_PER_PIXEL.keys().isdisjoint(formats):
        raise RequestRefused(415, f"{name} is {formats[0]}, and the server takes {', '.join(BYTES_PER_PIXEL)}.")


def _decoded_pixels(image: Image.Image) -> int:
    """Return how many pixels a decoder produces. A TIFF's tiles are decoded whole, also beyond its edges."""
    tile_width = max(1, tiff_tag(image, ExifTags.Base.TileWidth))
    tile_height = max(1, tiff_tag(image, ExifTags.Base.TileLength))
    return math.ceil(image.width / tile_width) * tile_width * math.ceil(image.height / tile_height) * tile_height


def _bytes_per_pixel(image: Image.Image, content: bytes) -> int:
    """Return the most bytes of memory that one pixel of this kind of `image` needs."""
    is_deep = has_deep_pixels(image, content)
    if image.format == "PNG" and is_deep and image.has_transparency_data:
        return TRANSPARENT_16_BIT_PNG["grey" if image.mode.startswith("I") else "colour"]
    least = WITH_FOUR_CHANNELS if image.has_transparency_data or image.mode == "CMYK" else 0
    return max(least, BYTES_PER_PIXEL[str(image.format)][is_deep])
