"""Readers of the image files that are to be packed, in a form that can be sent to other workers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Self

import pyarrow as pa

from cbm_core.storage.object_path import ObjectPath
from cbm_shards.tables.file_trees import FileTree, file_tree


class InputImages(ABC):
    """A function from an image's name to its file's bytes. With one of these, packing can be shared and resumed."""

    @abstractmethod
    def __call__(self, name: str) -> bytes:
        """Return the file of the image `name`. Raise FileNotFoundError if there is none."""

    @property
    @abstractmethod
    def is_in_bucket(self) -> bool:
        """True if each image costs a request."""

    @abstractmethod
    def only(self, names: Sequence[str]) -> Self:
        """Return a reader for `names` that holds nothing about other images."""

    @abstractmethod
    def version(self, name: str) -> str:
        """Return a text that changes whenever the file of the image `name` does."""


class ImagesInFolder(InputImages):
    """The images in a `tree` of files, and any that are `embedded` in a table."""

    def __init__(self, tree: FileTree, embedded: Mapping[str, pa.Buffer] | None = None) -> None:
        self.tree = tree
        self.embedded = embedded or {}

    def __call__(self, name: str) -> bytes:
        """Return the file of the image `name`."""
        if name in self.embedded:
            return bytes(self.embedded[name])
        return (self.tree.top / name).read_bytes()

    @property
    def is_in_bucket(self) -> bool:
        """True if the folder is in a bucket."""
        return isinstance(self.tree.top, ObjectPath)

    def only(self, names: Sequence[str]) -> Self:
        """Return a reader without the listings of folders, and with only those embedded images that are in `names`."""
        embedded = {name: self.embedded[name] for name in names if name in self.embedded}
        return type(self)(file_tree(self.tree.top), embedded)

    def version(self, name: str) -> str:
        """Return a hash of an embedded image, or else the file's place, size and version."""
        if name in self.embedded:
            return sha256(self.embedded[name]).hexdigest()
        return f"{self.tree.top} {self.tree.status(name)}"
