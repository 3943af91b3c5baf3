"""Convert an image that Pillow has opened to the RGB pixels that an image viewer shows, at their full depth.

- Transparent parts become white, or black if everything visible is white. An alpha channel that would hide the whole
  picture is ignored.
- A TIFF's WhiteIsZero tag is applied, and a fourth band that is a measurement, such as infrared, is dropped.
- PNG, TIFF, PGM, PPM, JPEG 2000 and HEIC keep up to 16 bits. Depths between 8 and 16 bits are scaled so that white is
  65,535. AVIF and CMYK are read at 8 bits. Signed and 32-bit pixels are refused.

Models that were trained on data of older formats need the older rules, which `ImageReading` describes.
"""

import warnings
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin

from cbm_core.images.decoding import Pixels
from cbm_core.images.strips import converted_pixels, from_strips, strips
from cbm_core.schema import ImageReading

Change = Literal["put on white", "put on black", "read by their tags", "without their fourth band"]
WHITE_IS_ZERO = 0
NEARLY_WHITE = 0.04  # the distance from white, on a scale from 0 to 1
FEW_PIXELS = 0.01  # a share of the image
RAW_READING_WARNING = (
    "This model's data set was packed in format 1, which kept an image's raw values. So the model ignores transparency "
    "and a 16-bit TIFF's tags, as it did in training. A new run on data that is packed again reads them as viewers do."
)

# Pillow opens a 16-bit WhiteIsZero TIFF only if it is little-endian.
TiffImagePlugin.OPEN_INFO.setdefault((b"MM", WHITE_IS_ZERO, (1,), 1, (16,), ()), ("I;16B", "I;16B"))


class UnusableImage(Exception):
    """An image cannot be used. The message is a clause that says why, such as "the file is empty"."""


class ViewedImage(NamedTuple):
    """An image's RGB pixels as a viewer shows them."""

    pixels: Pixels  # not yet upright
    change: Change | None  # how they differ from the raw values


def viewed_pixels(image: Image.Image, content: bytes, image_reading: ImageReading) -> ViewedImage:
    """Return the RGB pixels of an opened image, and how they differ from its raw values.

    Args:
        image: The image, as Pillow opened it.
        content: The file's bytes. They are needed only for colour of over 8 bits, which Pillow cannot read.
        image_reading: How to treat transparency and a TIFF's tags.
    """
    raw, largest = _raw_values(content, image)
    pixels = raw
    full = np.iinfo(raw.dtype).max
    if largest != full:
        height, width = raw.shape[:2]
        scale = full / largest
        pixels = from_strips(height, width, lambda rows: np.rint(raw[rows].clip(0, largest) * scale).astype(raw.dtype))
    # Pillow applies WhiteIsZero only to 8-bit images.
    if image.mode.startswith("I;16") and tiff_tag(image, ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO:
        pixels = full - pixels
    if image.format == "TIFF" and image_reading == "viewed" and _has_extra_band(image, pixels):
        return ViewedImage(_grey_to_rgb(pixels[..., :3]), "without their fourth band")
    if pixels is raw or image.format != "TIFF":
        return as_rgb(pixels, image_reading)
    return ViewedImage(_grey_to_rgb(_viewed_unless_raw(pixels, raw, image_reading)), "read by their tags")


def _has_extra_band(image: Image.Image, pixels: NDArray[Any]) -> bool:
    """Return True if a TIFF has a band that is neither colour nor transparency, such as infrared."""
    if image.mode == "RGB":
        return tiff_tag(image, ExifTags.Base.SamplesPerPixel) > 3
    return pixels.shape[2] == 4 and is_measurement(pixels[..., 3])


def is_measurement(band: NDArray[Any]) -> bool:
    """Return True if a TIFF's fourth `band` looks like a measurement, and not like transparency.

    Many programs tag any fourth band as alpha. Real transparency leaves much of a picture fully clear or fully opaque.
    In a measurement, under 1% of the pixels are opaque and most lie in between.
    """
    full = np.iinfo(band.dtype).max
    opaque = sum(np.count_nonzero(band[rows] == full) for rows in strips(*band.shape))
    return bool(opaque < FEW_PIXELS * band.size and np.count_nonzero(band) - opaque > 0.5 * band.size)


def as_rgb(pixels: NDArray[Any], image_reading: ImageReading) -> ViewedImage:
    """Convert `pixels` of 1, 3 or 4 channels to RGB. Transparent parts get a background, as `image_reading` says."""
    colour, alpha = pixels[..., :3], pixels[..., 3:]
    full = np.iinfo(pixels.dtype).max
    height, width = pixels.shape[:2]
    parts = strips(height, width)
    # An alpha that would hide a whole picture is some other channel, or was never filled in.
    is_opaque = alpha.min(initial=full) == full
    if is_opaque or (not alpha.any() and any((colour[rows] != colour[0, 0]).any() for rows in parts)):
        return ViewedImage(_grey_to_rgb(colour), None)
    background = 0 if _is_white_drawing(colour, alpha[..., 0]) else full

    def blended(rows: slice) -> Pixels:
        opacity = alpha[rows].astype(np.uint32)
        mixed: Pixels = (colour[rows] * opacity + background * (full - opacity) + full // 2) // full
        return mixed.astype(pixels.dtype)

    rgb = _grey_to_rgb(_viewed_unless_raw(from_strips(height, width, blended), colour, image_reading))
    return ViewedImage(rgb, "put on white" if background else "put on black")


def _is_white_drawing(colour: Pixels, alpha: NDArray[Any]) -> bool:
    """Return True if everything visible is white, so that the image would be blank on a white background.

    Resizing may have darkened its soft edges, but by no more than they are transparent.
    """
    full = np.iinfo(colour.dtype).max
    row = alpha.max(1).argmax()
    most_opaque = row, alpha[row].argmax()
    if not alpha[most_opaque] or colour[most_opaque].min() / full <= 1 - NEARLY_WHITE:
        return False
    return all((colour[rows].min(2) / full >= alpha[rows] / full - NEARLY_WHITE).all() for rows in strips(*alpha.shape))


def _viewed_unless_raw(viewed: Pixels, raw: Pixels, image_reading: ImageReading) -> Pixels:
    """Return `viewed`. For a model that was trained on raw values, warn and return `raw`."""
    if image_reading != "raw":
        return viewed
    warnings.warn(RAW_READING_WARNING, stacklevel=1)
    return raw


def _grey_to_rgb(pixels: NDArray[Any]) -> Pixels:
    return np.ascontiguousarray(np.repeat(pixels, 3, axis=2) if pixels.shape[2] == 1 else pixels)


def _raw_values(content: bytes, image: Image.Image) -> tuple[NDArray[Any], int]:
    """Return the stored values, (height, width, 1, 3 or 4), and the value that stands for full brightness."""
    if image.format not in ("HEIF", "PNG") and getattr(image, "n_frames", 1) > 1:
        raise UnusableImage("it has several frames; save the one that is meant")
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        grey = np.asarray(image).astype(np.uint16)[..., None]
        if "transparency" in image.info:
            grey = np.dstack([grey, grey, grey, (grey != image.info["transparency"]) * np.uint16(65535)])
        return grey, 2 ** tiff_tag(image, ExifTags.Base.BitsPerSample, 16) - 1
    if image.mode in ("I", "F"):
        kind = "signed" if tiff_tag(image, ExifTags.Base.BitsPerSample) == 16 else "32-bit"
        raise UnusableImage(f"it has {kind} pixels, which do not say what white is; save it with 8 or 16 unsigned bits")
    if image.format == "HEIF" and image.info.get("bit_depth", 8) > 8:
        import pillow_heif

        deep = np.asarray(pillow_heif.open_heif(content, convert_hdr_to_8bit=False))
        return deep.reshape(*deep.shape[:2], -1), 65535
    if (largest := _largest_colour_value(content, image)) > 255:  # Pillow would cut it to 8 bits
        return _read_by_opencv(content, image), largest
    return converted_pixels(image, "RGBA"), 255


def has_deep_pixels(image: Image.Image, content: bytes) -> bool:
    """Return True if the header of the file `content`, which was opened as `image`, states over 8 bits a channel."""
    is_deep = image.mode.startswith(("I", "F")) or image.info.get("bit_depth", 8) > 8
    return bool(
        is_deep or _largest_colour_value(content, image) > 255 or tiff_tag(image, ExifTags.Base.BitsPerSample) > 8
    )


def _largest_colour_value(content: bytes, image: Image.Image) -> int:
    """Return the value that stands for full brightness in the file, according to its header."""
    if image.format == "PPM":
        arguments: Any = image.tile[0].args  # type: ignore[attr-defined]
        return int(arguments[-1]) if image.mode == "RGB" and isinstance(arguments, tuple) else 255
    if image.format == "JPEG2000":
        size_segment = content.index(b"\xff\x4f\xff\x51")
        return int(2 ** ((content[size_segment + 42] & 0x7F) + 1) - 1)
    bits = content[24] if image.format == "PNG" else tiff_tag(image, ExifTags.Base.BitsPerSample, 8)
    return 65535 if bits == 16 and image.mode != "CMYK" else 255


def _read_by_opencv(content: bytes, image: Image.Image) -> NDArray[Any]:
    """Decode a 16-bit colour image with OpenCV, as RGB or RGBA."""
    flags = cv2.IMREAD_UNCHANGED if image.has_transparency_data else cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    if (bgr := cv2.imdecode(np.frombuffer(content, np.uint8), flags)) is None or bgr.dtype != np.uint16:
        raise UnusableImage("its 16-bit pixels cannot be read; save it as a PNG")
    if image.format == "TIFF":
        image.load()  # OpenCV has turned it upright. Pillow does too, and then drops the orientation tag
    return cv2.cvtColor(bgr, cv2.COLOR_BGRA2RGBA if bgr.ndim == 3 and bgr.shape[2] == 4 else cv2.COLOR_BGR2RGB)


def tiff_tag(image: Image.Image, tag: int, default: int = -1) -> int:
    """Return the value of a TIFF's `tag` for its first channel, or `default` if the image has no such tag."""
    return int(np.atleast_1d(getattr(image, "tag_v2", {}).get(tag, default))[0])
