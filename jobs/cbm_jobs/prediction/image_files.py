"""Finds the image files that a user names, one by one or as whole folders."""

from collections.abc import Iterator
from pathlib import Path

from cbm_core.errors import UserError
from cbm_core.images.folders import files_below, has_image_extension, is_hidden, may_be_an_image
from cbm_core.storage.files import Location, PathLike, to_location
from cbm_shards.format.source import natural_sorted


def find_images(path: PathLike) -> tuple[list[str], list[str]]:
    """Return the images at `path`, which is a file or a folder, and the folder's other files.

    A folder is searched to any depth, without its hidden files.
    """
    location = to_location(path)
    if location.is_file():
        return [str(path)], []
    if not (str(path) and location.is_dir()):
        raise UserError(f"{path or 'An empty path'} is neither a file nor a folder.")
    images = []
    others = []
    for relative_path in natural_sorted(_relative_paths_below(location)):
        name = f"{str(path).rstrip('/')}/{relative_path}"
        if has_image_extension(relative_path) or may_be_an_image(location / relative_path):
            images.append(name)
        else:
            others.append(name)
    return images, others


def _relative_paths_below(folder: Location) -> Iterator[str]:
    """Return the files that are not hidden in a local folder or in a bucket's folder."""
    if isinstance(folder, Path):
        return files_below(folder)
    return (str(path).removeprefix(f"{folder}/") for path in folder.glob("**/*") if not is_hidden(path.name))
