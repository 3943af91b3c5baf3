"""Read a DICOM file as a viewer shows it, in 8 bits. Only its pixels and a hash of its patient's id leave this module.

Grey values take the steps of the DICOM standard (part 3, C.11): the rescale or modality table, then the first VOI table
or window, and then any inversion. `_range_without_window` says what is shown if the file has no window.
"""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cbm_core.images.decoding import Pixels, find_height_offset
from cbm_core.images.viewing import UnusableImage

if TYPE_CHECKING:
    from pydicom import Dataset

PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
ANY_JPEG_FRAME = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)  # the markers of lossy JPEG, lossless JPEG and JPEG-LS
INSTALLING_DECODERS = "pip install 'pylibjpeg[libjpeg,openjpeg]'"
LEAST_SHARE_OF_RANGE = 0.25  # that an image without a window must use to be shown in the whole range
NO_PATIENT = frozenset({"", "anon", "anonymous", "anonymized", "anonymised", "unknown", "none", "removed"})

warnings.filterwarnings("ignore", module="pydicom")  # they are about tags that break the standard, and may quote them


@contextmanager
def _as_unusable() -> Iterator[None]:
    """Turn any error into `UnusableImage`, since pydicom and its decoders raise many unrelated types."""
    try:
        yield
    except UnusableImage:
        raise
    except Exception as error:
        raise UnusableImage(f"its DICOM cannot be read ({' '.join(str(error).split())[:200]})") from None


def open_dicom(content: bytes, may_be_deflated: bool = True) -> "Dataset":
    """Parse the DICOM file `content` without decoding its pixels, and check that it holds one image.

    A deflated file is unpacked whole before its size is known, so a server sets `may_be_deflated` to false.
    """
    import pydicom  # slow to import, and most data has no DICOM

    with _as_unusable():
        if not may_be_deflated and pydicom.uid.DeflatedExplicitVRLittleEndian.encode() in content:
            raise UnusableImage("it is a deflated DICOM; save it uncompressed, or with compressed pixels")
        dicom = pydicom.dcmread(io.BytesIO(content))
        if not any(tag in dicom for tag in PIXEL_TAGS):
            raise UnusableImage("it is a DICOM file without an image, or is cut short")
        if (frames := int(dicom.get("NumberOfFrames") or 1)) > 1:
            raise UnusableImage(f"it is a DICOM with {frames:,} frames; save the frame that you want as its own file")
        return dicom


def dicom_size(dicom: "Dataset") -> tuple[int, int]:
    """Return the width and the height. Raise if compressed pixels state another size, which a decoder would follow."""
    from pydicom import encaps, uid

    with _as_unusable():
        size = stated = int(dicom.Columns), int(dicom.Rows)
        syntax = dicom.file_meta.TransferSyntaxUID
        if syntax in uid.JPEG2000TransferSyntaxes:
            stated = Image.open(io.BytesIO(encaps.get_frame(dicom.PixelData, 0, number_of_frames=1))).size
        elif syntax in (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes):
            frame = encaps.get_frame(dicom.PixelData, 0, number_of_frames=1)
            start = find_height_offset(frame, ANY_JPEG_FRAME)
            stated = int.from_bytes(frame[start + 2 : start + 4]), int.from_bytes(frame[start : start + 2])
        if stated != size:
            raise UnusableImage("its compressed pixels do not have the size that its DICOM header states")
        return size


def dicom_pixels(dicom: "Dataset") -> Pixels:
    """Decode a file that `open_dicom` has parsed, as (height, width, 3) uint8."""
    from pydicom import pixels

    with _as_unusable():
        syntax = dicom.file_meta.TransferSyntaxUID
        try:
            stored = pixels.pixel_array(dicom)
        except RuntimeError:  # Pillow decodes only some kinds of JPEG
            if syntax.is_compressed and "pylibjpeg" not in pixels.get_decoder(syntax).available_plugins:
                raise UnusableImage(f"it is a DICOM in {syntax.name}; run `{INSTALLING_DECODERS}`") from None
            raise
        if stored.shape[:2] != (dicom.Rows, dicom.Columns) or stored.ndim != 2 + (dicom.SamplesPerPixel > 1):
            raise UnusableImage("it is a DICOM with several frames; save the frame that you want as its own file")
        if dicom.PhotometricInterpretation == "PALETTE COLOR":
            colours = pixels.apply_color_lut(stored, dicom)[..., :3]
            brightness = colours / np.float32(np.iinfo(colours.dtype).max if colours.max() > 255 else 255)
        elif stored.ndim == 3:
            brightness = stored / np.float32(2**dicom.BitsStored - 1)
        else:
            brightness = _grey_brightness(stored, dicom)[..., None]
        shown = np.rint(brightness.clip(0, 1) * 255).astype(np.uint8)
        return np.ascontiguousarray(np.broadcast_to(shown, (*stored.shape[:2], 3)))


def _grey_brightness(stored: NDArray[Any], dicom: "Dataset") -> NDArray[Any]:
    """Return the brightness, from 0 for black to 1 for white, of the `stored` values of a grey image."""
    from pydicom import pixels

    values = _rescaled(stored, dicom)
    display = _functional_group("FrameVOILUTSequence", dicom)
    centre, width = (_first_number(display.get(tag)) for tag in ("WindowCenter", "WindowWidth"))
    function = str(display.get("VOILUTFunction") or "LINEAR").upper()
    brightness: NDArray[Any]
    if display.get("VOILUTSequence") and display.VOILUTSequence[0].get("LUTData") is not None:
        white = 2 ** display.VOILUTSequence[0].LUTDescriptor[2] - 1
        brightness = pixels.apply_voi(np.rint(values).astype(np.int32), display) / np.float32(white)
    elif centre is None or width is None or width <= 0:
        darkest, brightest = _range_without_window(stored, dicom)
        brightness = (values.astype(np.float32) - darkest) / (brightest - darkest or 1)
    elif function == "SIGMOID":
        brightness = 0.5 + np.tanh(2 * (values.astype(np.float32) - centre) / width) / 2
    elif function == "LINEAR_EXACT" or width <= 1:
        brightness = (values.astype(np.float32) - centre) / width + 0.5
    else:
        brightness = (values.astype(np.float32) - (centre - 0.5)) / (width - 1) + 0.5
    is_inverted = dicom.PhotometricInterpretation == "MONOCHROME1" or dicom.get("PresentationLUTShape") == "INVERSE"
    return 1 - brightness if is_inverted else brightness


def _rescaled(stored: NDArray[Any], dicom: "Dataset") -> NDArray[Any]:
    """Return the `stored` values in the modality's units, such as Hounsfield units."""
    from pydicom import pixels

    return pixels.apply_modality_lut(stored, _functional_group("PixelValueTransformationSequence", dicom))


def _range_without_window(stored: NDArray[Any], dicom: "Dataset") -> tuple[float, float]:
    """Return the rescaled values that become black and white.

    They are the ends of what the file can store, so that a value is equally bright in every image. If that would leave
    little contrast, as it nearly always does with over 12 bits, they are the image's own darkest and brightest.
    """
    is_padding = stored == dicom.get("PixelPaddingValue")
    shown = stored if is_padding.all() else stored[~is_padding]
    bits = dicom.get("BitsStored", 32)
    if bits <= 8 or (bits <= 12 and int(shown.max()) - int(shown.min()) >= LEAST_SHARE_OF_RANGE * 2**bits):
        shown = np.arange(2**bits) - (2 ** (bits - 1) if dicom.PixelRepresentation else 0)
    values = _rescaled(shown, dicom)
    return float(values.min()), float(values.max())


def _functional_group(sequence: str, dicom: "Dataset") -> Any:
    """Return the item of `sequence` in an enhanced file's functional groups. An ordinary file holds its tags itself."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if dicom.get(groups) and dicom[groups][0].get(sequence):
            return dicom[groups][0][sequence][0]
    return dicom


def _first_number(value: Any) -> float | None:
    """Return the first of a tag's numbers, or None if it has none."""
    return None if value in (None, "") else float(np.atleast_1d(value)[0])


def hashed_patient(content: bytes) -> str | None:
    """Return a hash of the patient's id in the DICOM file `content`, or None if it has no id or cannot be read."""
    import pydicom

    try:
        with _as_unusable():
            patient = str(pydicom.dcmread(io.BytesIO(content), stop_before_pixels=True).get("PatientID") or "").strip()
    except UnusableImage:  # packing reports it when it decodes the file
        return None
    return None if patient.lower() in NO_PATIENT else hashlib.sha256(patient.encode()).hexdigest()[:16]
