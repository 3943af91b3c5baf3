"""The images that a user names, as files or as whole folders."""

from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from cbm_core.errors import UserError
from cbm_core.storage.files import Location, PathLike, locate
from cbm_shards.format.source import natural_sorted
from cbm_shards.images.image_folders import NOT_IMAGES, files_below, has_image_ending, is_hidden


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
    if isinstance(top, Path):
        return files_below(top)
    return (str(path).removeprefix(f"{top}/") for path in top.glob("**/*") if not is_hidden(path.name))


def _may_be_an_image(path: Location) -> bool:
    """By its ending, so that a damaged image is reported, or else by its content."""
    if has_image_ending(path.name):
        return True
    if Path(path.name).suffix.lower() in NOT_IMAGES or not (isinstance(path, Path) and path.is_file()):
        return False
    try:
        Image.open(path).close()
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        return isinstance(error, Image.DecompressionBombError)
    return True
