"""The images that a user names, as files or as whole folders."""

from collections.abc import Iterator
from pathlib import Path

from cbm_core.errors import UserError
from cbm_core.images.folders import files_below, is_hidden, may_be_an_image
from cbm_core.storage.files import Location, PathLike, locate
from cbm_shards.format.source import natural_sorted


def find_images(source: PathLike) -> tuple[list[str], list[str]]:
    """The images in a file or a folder, and the other files that the folder holds."""
    if (top := locate(source)).is_file():
        return [str(source)], []
    if not (str(source) and top.is_dir()):
        raise UserError(f"{source or 'An empty path'} is neither a file nor a folder.")
    images: list[str] = []
    others: list[str] = []
    for inside in natural_sorted(_files_below(top)):
        (images if may_be_an_image(top / inside) else others).append(f"{str(source).rstrip('/')}/{inside}")
    return images, others


def _files_below(top: Location) -> Iterator[str]:
    if isinstance(top, Path):
        return files_below(top)
    return (str(path).removeprefix(f"{top}/") for path in top.glob("**/*") if not is_hidden(path.name))
