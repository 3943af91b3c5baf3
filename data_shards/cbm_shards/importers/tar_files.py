"""Finds the members of tar files, so that they can be read in any order without being unpacked."""

import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from cbm_core.errors import UserError
from cbm_core.images.folders import is_hidden
from cbm_core.storage.files import Location, read_byte_range
from cbm_shards.packing.input_images import InputImages


class FileRange(NamedTuple):
    """A range of bytes in a file: the whole file, or one member of a tar file."""

    path: Location
    offset: int
    size: int
    version: int = 0  # of the file

    @classmethod
    def whole(cls, path: Path) -> "FileRange":
        """Return the range of the whole file `path`. It is empty if the file does not exist."""
        return cls(path, 0, path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else cls(path, 0, 0)

    def read(self) -> bytes:
        """Return the bytes in this range."""
        return read_byte_range(self.path, self.offset, self.size)


class ImagesInRanges(InputImages):
    """The images that `ranges` locates by name."""

    def __init__(self, ranges: Mapping[str, FileRange]) -> None:
        self.ranges = ranges

    def __call__(self, name: str) -> bytes:
        """Return the file of the image `name`."""
        return self.ranges[name].read()

    @property
    def is_in_bucket(self) -> bool:
        """True if the first image is in a bucket."""
        return not isinstance(next(iter(self.ranges.values())).path, Path)

    def only(self, names: Sequence[str]) -> Self:
        """Return a reader with only the ranges of `names`."""
        return type(self)({name: self.ranges[name] for name in names})

    def version(self, name: str) -> str:
        """Return the image's place, and its file's version."""
        return str(self.ranges[name])


def list_tar(tar: FileRange, name: str) -> dict[str, FileRange]:
    """Return the range of each file in an uncompressed `tar`, which may itself lie inside another tar.

    Raises:
        UserError: If it is damaged, or holds a link or a path that leads outside it. The message calls it `name`.
    """
    if not isinstance(tar.path, Path):  # finding each member would cost a request
        raise UserError(f"{name} is a tar file in a bucket. Unpack it there, or pack a local copy.")
    found: dict[str, FileRange] = {}
    with tar.path.open("rb") as file:
        file.seek(tar.offset)
        try:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                for member in archive:
                    if member.isdir() or is_hidden(member.name):
                        continue
                    if not member.isreg() or member.issparse() or member.name in found:
                        raise UserError(f"In {name}, {member.name} is a link, or occurs twice.")
                    if ".." in member.name.split("/"):
                        raise UserError(f"In {name}, {member.name} points outside the archive's folder.")
                    found[member.name] = FileRange(tar.path, member.offset_data, member.size, tar.version)
                end = archive.offset
        except tarfile.TarError as error:
            raise UserError(f"{name} is cut short, or is not a plain tar file: {error}.") from None
        # The tarfile module takes a cut between members, or a damaged header, for the end.
        file.seek(end)
        if end >= tar.offset + tar.size or file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise UserError(f"{name} is cut short or damaged after {len(found):,} files.")
    return found
