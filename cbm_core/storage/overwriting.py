"""The check before a command writes to a path that the user chose: it must never replace a person's work.

The rule is the same for every kind of file. Only the test of whether cbm wrote the file differs, so the caller gives
that test. It is usually `has_checksum` or `has_mark`.
"""

from collections.abc import Callable, Collection

from cbm_core.errors import UserError
from cbm_core.storage.files import Location, file_checksum, read_byte_range

MARKED_BYTES = 1000  # a mark must be within this many bytes of the file's start


def is_replaceable(path: Location, was_written_by_cbm: Callable[[Location], bool]) -> bool:
    """Return True if `path` is absent, is an empty file, or passes `was_written_by_cbm`. Raise if it is a folder."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. --out names the file to write.")
    if not path.is_file() or path.stat().st_size == 0:
        return True
    return was_written_by_cbm(path)


def check_replaceable(path: Location, kind: str, was_written_by_cbm: Callable[[Location], bool]) -> None:
    """Raise a `UserError` if writing to `path` could destroy a person's work.

    Args:
        path: The file that is about to be written.
        kind: What the file is, for the message, such as "an audit" or "a report".
        was_written_by_cbm: Says whether an existing, non-empty file is an earlier output of the same command.
    """
    if not is_replaceable(path, was_written_by_cbm):
        raise UserError(
            f"{path} exists, and is not {kind} as it was written, so it may hold a person's work. "
            "Choose another --out, or remove it."
        )


def has_checksum(path: Location, checksums: Collection[object]) -> bool:
    """Return True if the SHA-256 of the file at `path`, in hexadecimal, is one of `checksums`."""
    return bool(checksums) and file_checksum(path) in checksums


def has_mark(path: Location, mark: bytes) -> bool:
    """Return True if the bytes `mark` occur near the start of the file at `path`."""
    return mark in read_byte_range(path, 0, MARKED_BYTES)
