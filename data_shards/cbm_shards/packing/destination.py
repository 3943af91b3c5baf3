"""Checks and locks the folder that a data set is written to. Only files that packing wrote are ever deleted from it."""

import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from cbm_core.errors import UserError
from cbm_core.storage.files import Location, read_byte_range
from cbm_core.storage.locks import is_lock_file, locked
from cbm_shards.format.arrow_buffers import read_buffer
from cbm_shards.format.manifest import MANIFEST, SPLITS, UNFINISHED_MARK, UNLABELLED

SKIPPED = "skipped.csv"
# How the tables of `cbm pack` and `cbm clean` begin.
HEADERS = {
    SKIPPED: b"image,reason",
    "changes.csv": b"image,split,annotator,column,",
    "second-labels.csv": b"image,suggested,worth,",
}
FOLDERS = ("shards", "index", "annotations")
ANY_SPLIT = f"({'|'.join((*SPLITS, UNLABELLED))})"
FIRST_TAR_HEADER = re.compile(rb"(?=[a-z]+-[0-9]{9}\.(jpg|png)\0).{136}0{11}", re.DOTALL)  # a key, and a time of 0
TEMPORARY_FILE = re.compile(r"(.*/)?\.(.+\.[0-9a-f]{8}\.partial|conditions-[0-9a-f]{8})")


def check_destination(out: Location) -> None:
    """Raise a UserError unless `out` is new, is empty, or holds only what an interrupted `pack` left behind."""
    if (out / MANIFEST).exists():
        raise UserError(f"{out} already holds a data set. Remove it, or choose another --out.")
    if not out.exists():
        return
    if out.is_file() or (any(out.iterdir()) and not is_lock_file(out / UNFINISHED_MARK)):
        raise UserError(f"{out} is not an empty folder. Choose another --out.")
    if foreign := next((path for path in _files_in(out) if not _was_written_by_pack(path, out)), None):
        raise UserError(f"{out} is not an empty folder, and `cbm pack` did not write {foreign}. Choose another --out.")


@contextmanager
def lock_destination(out: Location) -> Iterator[None]:
    """Lock the folder `out` while a data set is written to it, and remove what was written if that fails.

    The lock file also marks the folder as unfinished. If the process is killed, the next one may therefore clear it.
    """
    check_destination(out)  # taking the lock writes the mark
    mark = out / UNFINISHED_MARK
    with locked(mark, refusal=f"Another process is packing {out}."):
        try:
            check_destination(out)  # another process may have finished meanwhile
            _remove_unfinished_files(out)
            try:
                yield
            except BaseException:
                (out / MANIFEST).unlink(missing_ok=True)
                _remove_unfinished_files(out)
                raise
        finally:
            if isinstance(mark, Path):  # a lease removes itself
                mark.unlink()


def _files_in(out: Location) -> Iterator[Location]:
    """Yield all files below `out`, except the mark of unfinished work."""
    for path in out.glob("**/*"):
        if path != out / UNFINISHED_MARK and not (isinstance(path, Path) and path.is_dir()):
            yield path


def _was_written_by_pack(path: Location, out: Location) -> bool:
    """Return True if the file `path` in `out` has both the name and the content of a file that packing writes."""
    name = str(path).removeprefix(f"{out}/")
    with suppress(FileNotFoundError):  # a running `pack` has renamed or removed it
        if re.fullmatch(rf"(index|annotations)/{ANY_SPLIT}\.parquet", name):  # a user's tables may have these names too
            return _has_column(path, "crc32" if name.startswith("index") else "source_row")
        if name in HEADERS:
            return path.read_bytes().startswith(HEADERS[name])
        if re.fullmatch(rf"shards/{ANY_SPLIT}-[0-9]{{6}}\.tar", name):
            return bool(FIRST_TAR_HEADER.match(read_byte_range(path, 0, tarfile.BLOCKSIZE)))
        return bool(TEMPORARY_FILE.fullmatch(name))
    return True


def _has_column(path: Location, name: str) -> bool:
    """Return True if `path` is a Parquet file with the column `name`."""
    try:
        return name in pq.read_schema(pa.BufferReader(read_buffer(path))).names
    except pa.ArrowInvalid:
        return False


def _remove_unfinished_files(out: Location) -> None:
    """Delete the files that packing wrote in `out`, and its folders if they are then empty."""
    for path in [path for path in _files_in(out) if _was_written_by_pack(path, out)]:
        path.unlink(missing_ok=True)
    for folder in (out / name for name in FOLDERS):
        if isinstance(folder, Path):
            with suppress(OSError):  # it is absent, or holds a file of the user's
                folder.rmdir()
