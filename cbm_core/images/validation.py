"""Check an image file when it is packed, and convert it to the form that a shard stores."""

import io
import math
from dataclasses import dataclass, replace
from functools import cache

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from cbm_core.images.decoding import Pixels, apply_orientation, decode, find_height_offset
from cbm_core.images.dicom import dicom_pixels, dicom_size, open_dicom
from cbm_core.images.folders import is_dicom
from cbm_core.images.metadata import strip_metadata
from cbm_core.images.resizing import resize
from cbm_core.images.viewing import Change, UnusableImage, viewed_pixels
from cbm_core.schema import ImageReading

JPEG_QUALITY = 90
MOST_PIXELS = 178_956_970  # Pillow's own limit: half a gigabyte of RGB
TOO_LARGE = f"it has over {MOST_PIXELS:,} pixels; save it smaller"
DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, cv2.error)
PNG_ORIENTATION_MARKS = (b"eXIf", b"exif", b"XML:com.adobe.xmp")  # the chunk, and the keys of texts, that may hold it
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


@dataclass(frozen=True)
class StoredImage:
    """An image as a shard stores it, with the facts about it that the index records."""

    content: bytes  # a JPEG or PNG file without metadata
    extension: str  # "jpg" or "png"
    width: int  # before the orientation is applied
    height: int
    orientation: int  # EXIF, from 1 to 8
    height_offset: int  # where a plain JPEG's header states its height; 0 for any other image
    bit_depth: int
    change: Change | None = None  # how its pixels differ from the original file's raw values


@dataclass(frozen=True)
class DecodedFile:
    """An image file that has been decoded and found usable."""

    pixels: Pixels  # not yet upright
    orientation: int
    content: bytes = b""  # a JPEG or an opaque PNG, without its metadata. Empty for any other file
    is_jpeg: bool = False
    is_plain_jpeg: bool = False  # libjpeg-turbo reads it without a warning
    change: Change | None = None


def open_image(content: bytes) -> Image.Image:
    """Open the file `content` with Pillow, reading only its header. Raise `UnusableImage` if it is no image."""
    if not content:
        raise UnusableImage("the file is empty")
    if content.startswith(b"version https://git-lfs"):
        raise UnusableImage("it is a Git LFS pointer; run `git lfs pull`")
    if content[4:8] == b"ftyp" and content[8:12] in HEIC_BRANDS and b"avif" not in content[:32]:
        _add_heic_to_pillow()
    try:
        return Image.open(io.BytesIO(content))
    except UnidentifiedImageError:
        if content[:4] in (b"II*\0", b"MM\0*"):
            raise UnusableImage("it is a kind of TIFF that cannot be read; save it as a PNG") from None
        raise UnusableImage("it is not an image in a known format") from None


def validate_image(content: bytes, max_side: int | None = None, image_reading: ImageReading = "viewed") -> StoredImage:
    """Check an image file by decoding it, and return it in the form that a shard stores.

    Args:
        content: The file's bytes, in any format that `decode_file` reads.
        max_side: A larger image is shrunk so that its longer side has this many pixels.
        image_reading: How to treat transparency and a TIFF's tags. New data sets always use the default.

    Raises:
        UnusableImage: The file cannot be used. The message says why.
    """
    return store_image(decode_file(content, image_reading), max_side)


def decode_file(content: bytes, image_reading: ImageReading = "viewed", least_side: int = 0) -> DecodedFile:
    """Decode a DICOM file, or an image file of any format that Pillow reads.

    Args:
        content: The file's bytes.
        image_reading: How to treat transparency and a TIFF's tags. New data sets always use the default.
        least_side: If above 0, a JPEG may be decoded at a smaller scale, which is faster, down to this side.

    Raises:
        UnusableImage: The file cannot be used. The message says why.
    """
    if is_dicom(content):
        dicom = open_dicom(content)
        if math.prod(dicom_size(dicom)) > MOST_PIXELS:
            raise UnusableImage(TOO_LARGE)
        return DecodedFile(dicom_pixels(dicom), orientation=1)
    try:
        image = open_image(content)
        if image.width * image.height > MOST_PIXELS:
            raise UnusableImage(TOO_LARGE)
        is_jpeg = image.format in ("JPEG", "MPO")
        if not is_jpeg and image.format != "PNG":
            viewed, change = viewed_pixels(image, content, image_reading)
            return DecodedFile(viewed, _orientation(image), change=change)
        orientation = _orientation(image) if is_jpeg else _png_orientation(content)
        if not is_jpeg and image.has_transparency_data:
            viewed, change = viewed_pixels(open_image(content), content, image_reading)
            if change:
                return DecodedFile(viewed, orientation, change=change)
            del viewed  # it may be large
        may_be_plain = is_jpeg and image.mode in ("RGB", "L") and find_height_offset(content) > 0
        strict = _decode_strictly(content, least_side) if may_be_plain else None
        pixels = decode(content, 0, 1) if strict is None else strict
    except Image.DecompressionBombError:
        raise UnusableImage(TOO_LARGE) from None
    except DECODING_ERRORS as error:
        raise UnusableImage(str(error).rstrip(".")) from None
    return DecodedFile(pixels, orientation, strip_metadata(content, orientation), is_jpeg, strict is not None)


def store_image(file: DecodedFile, max_side: int | None = None) -> StoredImage:
    """Return the decoded `file` in the form that a shard stores, with no side longer than `max_side`.

    A JPEG or an opaque PNG is not compressed again unless it must shrink. Any other file becomes a lossless PNG.
    """
    height, width = file.pixels.shape[:2]
    if not file.content or (max_side and max(width, height) > max_side):
        pixels = _shrink_to_fit(apply_orientation(file.pixels, file.orientation), max_side)
        return replace(_encode(pixels, file.is_jpeg), change=file.change)
    height_offset = find_height_offset(file.content) if file.is_plain_jpeg else 0
    extension = "jpg" if file.is_jpeg else "png"
    bit_depth = 8 * file.pixels.itemsize
    return StoredImage(file.content, extension, width, height, file.orientation, height_offset, bit_depth)


@cache
def _add_heic_to_pillow() -> None:
    try:
        import pillow_heif
    except ImportError:
        raise UnusableImage("it is HEIC; run `pip install pillow-heif`, or export it as a JPEG") from None
    pillow_heif.register_heif_opener()


def _decode_strictly(content: bytes, least_side: int) -> Pixels | None:
    """Decode a JPEG with libjpeg-turbo, or return None if that gives any warning.

    Pillow then decides: it accepts stray bytes, but not a truncated file.
    """
    try:
        pixels: Pixels = simplejpeg.decode_jpeg(content, min_height=least_side, min_width=least_side)
    except ValueError:
        return None
    return pixels


def _orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, or 1 if it has no valid one."""
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _png_orientation(content: bytes) -> int:
    """Return the EXIF orientation of a PNG. Pillow decodes the image to find it, so first look for a mark."""
    return _orientation(open_image(content)) if any(mark in content for mark in PNG_ORIENTATION_MARKS) else 1


def _shrink_to_fit(pixels: Pixels, max_side: int | None) -> Pixels:
    height, width = pixels.shape[:2]
    if not max_side or max(height, width) <= max_side:
        return pixels
    scale = max_side / max(height, width)
    return resize(pixels, max(1, round(width * scale)), max(1, round(height * scale)))


def _encode(pixels: Pixels, as_jpeg: bool) -> StoredImage:
    """Compress upright `pixels` as a JPEG or a PNG. A grey PNG gets one channel."""
    height, width = pixels.shape[:2]
    if as_jpeg:
        content = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), JPEG_QUALITY, colorsubsampling="420")
        return StoredImage(content, "jpg", width, height, 1, find_height_offset(content), 8)
    is_grey = (pixels == pixels[..., :1]).all()
    content = cv2.imencode(".png", pixels[..., 0] if is_grey else pixels[..., ::-1])[1].tobytes()
    return StoredImage(content, "png", width, height, 1, 0, 8 * pixels.itemsize)
