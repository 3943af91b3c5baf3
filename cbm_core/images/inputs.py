"""Read the images that a user passes in Python: paths, files, PIL images, arrays and tensors."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from cbm_core.errors import UserError
from cbm_core.images.decoding import Pixels, apply_orientation
from cbm_core.images.resizing import model_view
from cbm_core.images.validation import decode_file
from cbm_core.images.viewing import UnusableImage, as_rgb, is_measurement, viewed_pixels
from cbm_core.schema import ImageReading
from cbm_core.storage.files import to_location
from cbm_core.storage.object_path import ObjectPath

Images = Any  # one image, a batch as an array or a tensor, or a list or a Series of images
KINDS = "a path, a file or its bytes, a PIL image, an array or a tensor"
NEARLY_BLACK = 4096  # of 65,535. Twelve bits in a 16-bit file stay below it


def is_path(image: object) -> bool:
    """Return True if `image` is given as a path or a URL."""
    return isinstance(image, str | os.PathLike | ObjectPath)


def image_list(images: Images) -> list[Any]:
    """Return `images` as a list of single images, whether it is one image, a batch, a list or a Series."""
    if is_path(images) or isinstance(images, Image.Image | bytes | bytearray) or _is_open_file(images):
        return [images]
    if isinstance(images, Mapping) or hasattr(images, "columns") or not isinstance(images, Iterable):
        raise UserError(f"Images must be {KINDS}, or a list or a Series of those, not a {type(images).__name__}.")
    return [images] if getattr(images, "ndim", 1) in (2, 3) else list(images)


def read_pixels(image: Any, image_reading: ImageReading = "viewed", bit_depth: int | None = None) -> Pixels:
    """Read one image as upright RGB pixels. A file passes the same checks as when it is packed.

    Args:
        image: A path, a URL, an open file, a file's bytes, a PIL image, an array or a tensor.
        image_reading: How the model's training images were read. See `ImageReading`.
        bit_depth: The depth of the model's training images, 8 or 16. If it is unknown, the scale is not checked.

    Returns:
        An array of shape (height, width, 3), of uint8 or uint16.

    Raises:
        UnusableImage: The image cannot be read, or seems to be on another scale than the training images.
    """
    pixels = _read(image, image_reading)
    has_floats = image.mode == "F" if isinstance(image, Image.Image) else "float" in str(getattr(image, "dtype", ""))
    if not has_floats:  # floats are always on the scale from 0 to 1
        check_bit_depth(pixels, bit_depth)
    return pixels


def check_bit_depth(pixels: Pixels, trained_on: int | None) -> None:
    """Raise if the pixels may be on another scale than the training images, which had `trained_on` bits.

    16-bit files often use only 10 or 12 of their bits, so an 8-bit copy of one is far brighter than the original.
    """
    if trained_on == 16 and pixels.dtype == np.uint8:
        raise UnusableImage(
            "it has 8-bit pixels, and the model learnt from 16-bit images, whose scale may differ; give the 16-bit "
            "original, or save it with 16 bits on the training images' scale (times 16, if those hold 12-bit values)"
        )
    if trained_on == 8 and pixels.dtype == np.uint16 and 0 < pixels.max() < NEARLY_BLACK:
        raise UnusableImage(
            f"its 16-bit pixels reach only {pixels.max():,} of 65,535, which is nearly black to a model that learnt "
            "from 8-bit images; convert it to 8 bits as those were"
        )


def _is_open_file(image: object) -> bool:
    return callable(getattr(image, "read", None))


def _read(image: Any, image_reading: ImageReading) -> Pixels:
    """Convert any kind of `image` to upright RGB pixels."""
    if _is_open_file(image):
        if getattr(image, "seekable", bool)():  # a file that was just written is positioned at its end
            image.seek(0)
        if isinstance(image.read(0), str):
            raise UnusableImage('it is open as text; open it with "rb"')
        image = image.read()
    if is_path(image) or isinstance(image, bytes | bytearray):
        try:
            content = _read_file(image) if is_path(image) else bytes(image)
        except FileNotFoundError:
            raise UnusableImage("there is no such file") from None
        file = decode_file(content, image_reading)
        return apply_orientation(file.pixels, file.orientation)
    if isinstance(image, Image.Image) and image.format in ("TIFF", "PPM") and image.mode.startswith("I"):
        return viewed_pixels(image, b"", image_reading).pixels  # its tags say what white is
    if isinstance(image, Image.Image):
        rotated = ImageOps.exif_transpose(image)
        has_over_8_bits = rotated.mode.startswith(("I", "F"))
        array = np.asarray(rotated if has_over_8_bits else rotated.convert("RGBA"))
        if (
            image.format == "TIFF"
            and not has_over_8_bits
            and image_reading == "viewed"
            and is_measurement(array[..., 3])
        ):
            array = array[..., :3]
        return _from_array(array, image_reading)
    if hasattr(image, "permute"):  # a tensor has its channels first
        array = image.numpy(force=True)
        return _from_array(np.moveaxis(array, 0, -1) if array.ndim == 3 else array, image_reading)
    if isinstance(image, np.ndarray):
        return _from_array(image, image_reading)
    raise UnusableImage(f"it is {image!r:.40}, and not {KINDS}")


def _read_file(path: Any) -> bytes:
    """Return the bytes of a file. An absolute path is not resolved first, which takes longer than a small image."""
    return (Path(path) if str(path).startswith("/") else to_location(path)).read_bytes()


def model_input(pixels: Pixels, image_size: int, crop_fraction: float | None) -> NDArray[Any]:
    """Resize `pixels` as evaluation does, and return float32 values from 0 to 1, of shape (3, size, size).

    `image_size` and `crop_fraction` are the model's settings. See `model_view`.
    """
    view = model_view(pixels, image_size, crop_fraction)
    return (view.astype(np.float32) / np.iinfo(view.dtype).max).transpose(2, 0, 1)


def _from_array(array: NDArray[Any], image_reading: ImageReading) -> Pixels:
    """Convert an array of shape (height, width) or (height, width, 1, 3 or 4) to RGB. Floats become 16 bits."""
    array = array[..., None] if array.ndim == 2 else array
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or not array.size:
        raise UnusableImage(
            "an array must be (height, width, channels) and a tensor (channels, height, width), with 1, 3 or 4 channels"
        )
    if array.dtype.kind == "f":
        if not ((array >= 0) & (array <= 1)).all():
            raise UnusableImage("floating-point pixels must lie from 0 to 1, since the model normalises them itself")
        array = np.rint(array.astype(np.float32) * 65535).astype(np.uint16)
    elif array.dtype.kind == "u" and array.itemsize <= 2:
        array = array.astype(f"u{array.itemsize}", copy=False)  # a TIFF's may be big-endian
    else:
        raise UnusableImage(f"its pixels are {array.dtype}, which does not say what white is; use uint8 or uint16")
    return as_rgb(array, image_reading).pixels
