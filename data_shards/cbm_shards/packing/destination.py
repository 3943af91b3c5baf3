"""The folder that a data set is packed into. Only files that packing wrote are ever deleted from it."""

import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from cbm_core.errors import UserError
from cbm_core.storage.files import Location, read_from
from cbm_core.storage.locks import is_lock, locked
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
SPLIT = f"({'|'.join((*SPLITS, UNLABELLED))})"
FIRST_MEMBER = re.compile(rb"(?=[a-z]+-[0-9]{9}\.(jpg|png)\0).{136}0{11}", re.DOTALL)  # its name, and a time of 0
SCRATCH = re.compile(r"(.*/)?\.(.+\.[0-9a-f]{8}\.partial|conditions-[0-9a-f]{8})")


def check_destination(out: Location) -> None:
    if (out / MANIFEST).exists():
        raise UserError(f"{out} already holds a data set. Remove it, or choose another --out.")
    if not out.exists():
        return
    if out.is_file() or (any(out.iterdir()) and not is_lock(out / UNFINISHED_MARK)):
        raise UserError(f"{out} is not an empty folder. Choose another --out.")
    if strange := next((path for path in _files_in(out) if not _is_ours(path, out)), None):
        raise UserError(f"{out} is not an empty folder, and `cbm pack` did not write {strange}. Choose another --out.")


@contextmanager
def claim(out: Location) -> Iterator[None]:
    """The mark says that what lies in `out` is our unfinished work, and its lock that we are still at it."""
    check_destination(out)  # taking the lock writes the mark
    mark = out / UNFINISHED_MARK
    with locked(mark, refusal=f"Another process is packing {out}."):
        try:
            check_destination(out)  # another process may have finished meanwhile
            _clear(out)
            try:
                yield
            except BaseException:
                (out / MANIFEST).unlink(missing_ok=True)
                _clear(out)
                raise
        finally:
            if isinstance(mark, Path):  # a lease removes itself
                mark.unlink()


def _files_in(out: Location) -> Iterator[Location]:
    """Without the mark."""
    for path in out.glob("**/*"):
        if path != out / UNFINISHED_MARK and not (isinstance(path, Path) and path.is_dir()):
            yield path


def _is_ours(path: Location, out: Location) -> bool:
    name = str(path).removeprefix(f"{out}/")
    with suppress(FileNotFoundError):  # a live packer has renamed or removed it
        if re.fullmatch(rf"(index|annotations)/{SPLIT}\.parquet", name):  # a user's tables may well be named so
            return _has_column(path, "crc32" if name.startswith("index") else "source_row")
        if name in HEADERS:
            return path.read_bytes().startswith(HEADERS[name])
        if re.fullmatch(rf"shards/{SPLIT}-[0-9]{{6}}\.tar", name):
            return bool(FIRST_MEMBER.match(read_from(path, 0, tarfile.BLOCKSIZE)))
        return bool(SCRATCH.fullmatch(name))
    return True


def _has_column(path: Location, name: str) -> bool:
    try:
        return name in pq.read_schema(pa.BufferReader(read_buffer(path))).names
    except pa.ArrowInvalid:
        return False


def _clear(out: Location) -> None:
    for path in [path for path in _files_in(out) if _is_ours(path, out)]:
        path.unlink(missing_ok=True)
    for folder in (out / name for name in FOLDERS):
        if isinstance(folder, Path):
            with suppress(OSError):  # it is absent, or holds a file of the user's
                folder.rmdir()
