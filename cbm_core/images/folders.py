"""List the files below a folder, and tell which of them are images."""

import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from cbm_core.storage.files import Location

# Pillow knows these extensions, but such files are not pictures.
NOT_IMAGES = {".pdf", ".ps", ".eps", ".h5", ".hdf", ".mpg", ".mpeg", ".bufr", ".grib"}
# Pictures from phones, cameras and scanners, whose extensions Pillow does not know.
OTHER_IMAGES = {".heic", ".heif", ".dcm", ".dicom", ".dng", ".cr2", ".nef", ".arw", ".jxl"}
DICOM_MARK = slice(128, 132)


def has_image_extension(name: str) -> bool:
    """Return True if the file name `name` has the extension of an image format, in any case."""
    extension = os.path.splitext(name)[1].lower()  # noqa: PTH122
    return extension in OTHER_IMAGES or (extension in Image.registered_extensions() and extension not in NOT_IMAGES)


def begins_like_an_image(path: Location) -> bool:
    """Return True if the file `path` has the header of an image, and not the extension of another kind of file."""
    if Path(path.name).suffix.lower() in NOT_IMAGES or path.name == "DICOMDIR":  # the index of a disc
        return False
    try:
        with path.open("rb") as file:
            if not is_dicom(file.read(DICOM_MARK.stop)):
                Image.open(file)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        return isinstance(error, Image.DecompressionBombError)
    return True


def is_dicom(content: bytes) -> bool:
    """Return True if `content`, the start of a file, has the mark of a DICOM file."""
    return content[DICOM_MARK] == b"DICM"


def files_below(top: Path) -> Iterator[str]:
    """Yield the path of every file below `top`, relative to it. Follow links, and skip hidden files and folders."""
    seen = set()
    for folder, folders, files in os.walk(top, followlinks=True):
        seen.add(Path(folder).resolve())
        folders[:] = [name for name in folders if not is_hidden(name) and Path(folder, name).resolve() not in seen]
        inside = "".join(f"{part}/" for part in Path(folder).relative_to(top).parts)
        yield from (inside + name for name in files if not is_hidden(name))


def is_hidden(name: str) -> bool:
    """Return True if the last part of `name` begins with a dot, or is a thumbnail store of Windows or Synology."""
    return Path(name).name.startswith(".") or Path(name).name in ("Thumbs.db", "@eaDir")
