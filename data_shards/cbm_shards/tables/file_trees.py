"""The files and folders below the top folder of an input, on a disk or in a bucket.

Names are paths from that top. A bucket's folders are listed once each, many at a time, so no question about a single
file costs a request.
"""

# os.path returns False for a name that no file could have, where pathlib raises.
# ruff: noqa: PTH112, PTH208

import os
import posixpath
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from cbm_core.errors import UserError
from cbm_core.images.folders import begins_like_an_image, files_below, has_image_extension, is_hidden
from cbm_core.storage.files import Location
from cbm_core.storage.object_path import ObjectPath
from cbm_core.storage.object_store import FileStatus, map_requests
from cbm_shards.tables.name_matching import is_relative

NOT_NAMES = ("", ".", "..")  # a key may have these between its slashes, and a path cannot


class FileTree(Protocol):
    """Answers questions about what lies below the folder `top`."""

    @property
    def top(self) -> Location:
        """The folder where names start."""

    def files(self) -> Iterable[str]:
        """Return the name of every file, except those that are hidden or in hidden folders."""

    def entries(self, folder: str) -> list[str]:
        """Return the files and folders directly in `folder`, or none if it is missing. The top's name is empty."""

    def is_folder(self, name: str) -> bool:
        """Return True if `name` is a folder."""

    def status(self, name: str) -> FileStatus | None:
        """Return the size and version of the file `name`, or None if it is not a regular file."""

    def look_up(self, names: Iterable[str]) -> None:
        """Prepare to answer questions about all of `names` quickly."""


def file_tree(top: Location) -> FileTree:
    """Return the right kind of tree for the folder `top`."""
    return DiskTree(top) if isinstance(top, Path) else BucketTree(top)


def images_and_other_files(tree: FileTree, files: Sequence[str]) -> tuple[list[str], list[str]]:
    """Divide `files` into those that have the extension or the header of an image, and the rest."""
    doubtful = [name for name in files if not has_image_extension(name)]
    is_image = map_requests(lambda name: tree.status(name) and begins_like_an_image(tree.top / name), doubtful)
    others = {name: None for name, found in zip(doubtful, is_image, strict=True) if not found}
    return [name for name in files if name not in others], list(others)


class DiskTree:
    """A `FileTree` of the local or mounted folder `top`."""

    def __init__(self, top: Path) -> None:
        self.top = top

    def files(self) -> Iterable[str]:
        """Return the name of every file that is not hidden."""
        return files_below(self.top)

    def entries(self, folder: str) -> list[str]:
        """Return the names in `folder`, or none if it is missing or cannot be read."""
        return os.listdir(self.top / folder) if self.is_folder(folder) and os.access(self.top / folder, os.R_OK) else []

    def is_folder(self, name: str) -> bool:
        """Return True if `name` is a folder."""
        return os.path.isdir(self.top / name)

    def status(self, name: str) -> FileStatus | None:
        """Return the file's size, with the time of its last change as its version."""
        try:
            status = (self.top / name).stat()
        except (OSError, ValueError):
            return None
        return FileStatus(status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None

    def look_up(self, names: Iterable[str]) -> None:
        """Do nothing, since a disk answers quickly."""


class BucketTree:
    """A `FileTree` of the folder `top` in a bucket. No URL or full path names anything in it."""

    def __init__(self, top: ObjectPath) -> None:
        self.top = top
        self._listings: dict[str, dict[str, FileStatus | None]] = {}  # by folder. A subfolder has no status

    def files(self) -> Iterator[str]:
        """Yield the name of every file that is not hidden. The folders of one level are listed together."""
        folders = [""]
        while folders:
            self._list(folders)
            if odd := [self.top / folder for folder in folders if self._listing(folder).keys() & NOT_NAMES]:
                raise UserError(f"Some keys in {odd[0]} have //, /./ or /../ in them. Rename those objects.")
            names = [
                posixpath.join(folder, name)
                for folder in folders
                for name in self.entries(folder)
                if not is_hidden(name)
            ]
            yield from (name for name in names if self.status(name))
            folders = [name for name in names if not self.status(name)]

    def entries(self, folder: str) -> list[str]:
        """Return the names in `folder`."""
        return [name for name in self._listing(folder) if name not in NOT_NAMES]

    def is_folder(self, name: str) -> bool:
        """Return True if the listing of its folder has `name` as a folder."""
        folder, last = posixpath.split(name)
        if last in NOT_NAMES:
            return bool(self._listing(name))
        return last in self._listing(folder) and self.status(name) is None

    def status(self, name: str) -> FileStatus | None:
        """Return the object's size and version, from the listing of its folder."""
        folder, file = posixpath.split(name)
        return self._listing(folder).get(file)

    def look_up(self, names: Iterable[str]) -> None:
        """List the folders of `names`."""
        self._list({posixpath.dirname(name) for name in names})

    def _list(self, folders: Iterable[str]) -> None:
        map_requests(self._listing, folders)

    def _listing(self, folder: str) -> dict[str, FileStatus | None]:
        if folder not in self._listings:
            is_inside = not folder or is_relative(f"{folder}/")
            self._listings[folder] = (self.top / folder).listing() if is_inside else {}
        return self._listings[folder]
