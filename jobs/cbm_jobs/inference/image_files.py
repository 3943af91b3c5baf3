"""The images that a user names, as files or as whole folders."""

import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from cbm_core.errors import UserError
from cbm_core.storage.files import Location, PathLike, locate
from cbm_shards.format.source import natural_sorted
from cbm_shards.importers.tar_files import is_hidden

# Pillow knows these endings, though such files are no photographs. It lacks those that phones and cameras give.
NOT_IMAGES = {".pdf", ".ps", ".eps", ".h5", ".hdf", ".mpg", ".mpeg", ".bufr", ".grib"}
UNREADABLE_IMAGES = {".heic", ".heif", ".dcm", ".dng", ".cr2", ".nef", ".arw", ".jxl"}


def find_images(source: PathLike) -> tuple[list[str], list[str]]:
    """The images in a file or a folder, and the other files that the folder holds."""
    if (top := locate(source)).is_file():
        return [str(source)], []
    if not (str(source) and top.is_dir()):
        raise UserError(f"{source or 'An empty path'} is neither a file nor a folder.")
    images: list[str] = []
    others: list[str] = []
    for inside in natural_sorted(_files_below(top)):
        (images if _may_be_an_image(top / inside) else others).append(f"{str(source).rstrip('/')}/{inside}")
    return images, others


def _files_below(top: Location) -> Iterator[str]:
    if not isinstance(top, Path):
        yield from (str(path).removeprefix(f"{top}/") for path in top.glob("**/*") if not is_hidden(path.name))
        return
    seen = set()
    for folder, folders, files in os.walk(top, followlinks=True):
        seen.add(Path(folder).resolve())
        folders[:] = [name for name in folders if not is_hidden(name) and Path(folder, name).resolve() not in seen]
        yield from (Path(folder, name).relative_to(top).as_posix() for name in files if not is_hidden(name))


def _may_be_an_image(path: Location) -> bool:
    """By its ending, so that a damaged image is reported, or else by its content."""
    ending = Path(path.name).suffix.lower()
    if ending in NOT_IMAGES:
        return False
    if ending in Image.registered_extensions() or ending in UNREADABLE_IMAGES:
        return True
    if not (isinstance(path, Path) and path.is_file()):
        return False
    try:
        Image.open(path).close()
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        return isinstance(error, Image.DecompressionBombError)
    return True
