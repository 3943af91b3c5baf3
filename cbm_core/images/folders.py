"""The files below a folder, and which of them are named like images."""

import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from cbm_core.storage.files import Location

# Pillow knows these endings, though such files are no photographs. It lacks those that phones and cameras give.
NOT_IMAGES = {".pdf", ".ps", ".eps", ".h5", ".hdf", ".mpg", ".mpeg", ".bufr", ".grib"}
OTHER_IMAGES = {".heic", ".heif", ".dcm", ".dng", ".cr2", ".nef", ".arw", ".jxl"}
DICOM_MARK = slice(128, 132)


def has_image_ending(name: str) -> bool:
    ending = os.path.splitext(name)[1].lower()  # noqa: PTH122
    return ending in OTHER_IMAGES or (ending in Image.registered_extensions() and ending not in NOT_IMAGES)


def may_be_an_image(path: Location) -> bool:
    """By its ending, so that a damaged image is reported, or else by its content."""
    if has_image_ending(path.name):
        return True
    if Path(path.name).suffix.lower() in NOT_IMAGES or not (isinstance(path, Path) and path.is_file()):
        return False
    try:
        Image.open(path).close()
    except UnidentifiedImageError:
        with path.open("rb") as file:
            return is_dicom(file.read(DICOM_MARK.stop))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        return isinstance(error, Image.DecompressionBombError)
    return True


def is_dicom(content: bytes) -> bool:
    return content[DICOM_MARK] == b"DICM"


def files_below(top: Path) -> Iterator[str]:
    seen = set()
    for folder, folders, files in os.walk(top, followlinks=True):
        seen.add(Path(folder).resolve())
        folders[:] = [name for name in folders if not is_hidden(name) and Path(folder, name).resolve() not in seen]
        inside = "".join(f"{part}/" for part in Path(folder).relative_to(top).parts)
        yield from (inside + name for name in files if not is_hidden(name))


def is_hidden(name: str) -> bool:
    """Such as .DS_Store, and the `._` twins that macOS adds to archives. A Synology keeps thumbnails in @eaDir."""
    return Path(name).name.startswith(".") or Path(name).name in ("Thumbs.db", "@eaDir")
