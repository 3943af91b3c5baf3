"""Finds the image files that a user names, one by one or as whole folders."""

from cbm_core.errors import UserError
from cbm_core.storage.files import PathLike, to_location
from cbm_shards.format.source import natural_sorted
from cbm_shards.tables.file_trees import file_tree, images_and_other_files


def find_images(path: PathLike) -> tuple[list[str], list[str]]:
    """Return the images at `path`, which is a file or a folder, and the folder's other files.

    A folder is searched to any depth, without its hidden files.
    """
    location = to_location(path)
    if location.is_file():
        return [str(path)], []
    if not (str(path) and location.is_dir()):
        raise UserError(f"{path or 'An empty path'} is neither a file nor a folder.")
    tree = file_tree(location)
    top = str(path).rstrip("/")
    images, others = images_and_other_files(tree, natural_sorted(tree.files()))
    return [f"{top}/{name}" for name in images], [f"{top}/{name}" for name in others]
