"""Finds the members of tar files, so that they can be read in any order without being unpacked."""

import tarfile
from pathlib import Path
from typing import NamedTuple

from cbm_core.errors import UserError
from cbm_core.images.folders import is_hidden


class FileRange(NamedTuple):
    """A range of bytes in a file: the whole file, or one member of a tar file."""

    path: Path
    offset: int
    size: int

    @classmethod
    def whole(cls, path: Path) -> "FileRange":
        """Return the range of the whole file `path`. It is empty if the file does not exist."""
        return cls(path, 0, path.stat().st_size if path.exists() else 0)

    def read(self) -> bytes:
        """Return the bytes in this range."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


def list_tar(tar: FileRange, name: str) -> dict[str, FileRange]:
    """Return the range of each file in an uncompressed `tar`, which may itself lie inside another tar.

    Raises:
        UserError: If it is damaged, or holds a link or a path that leads outside it. The message calls it `name`.
    """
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
                    found[member.name] = FileRange(tar.path, member.offset_data, member.size)
                end = archive.offset
        except tarfile.TarError as error:
            raise UserError(f"{name} is cut short, or is not a plain tar file: {error}.") from None
        # The tarfile module takes a cut between members, or a damaged header, for the end.
        file.seek(end)
        if end >= tar.offset + tar.size or file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise UserError(f"{name} is cut short or damaged after {len(found):,} files.")
    return found
