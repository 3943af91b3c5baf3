"""Checks and locks the folder that a data set is written to. Only files that packing wrote are ever deleted from it."""

import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from cbm_core.errors import CbmError, UserError
from cbm_core.storage.files import Location, read_byte_range
from cbm_core.storage.locks import is_lock_file, locked
from cbm_core.storage.object_store import ABSENT, Conflict, map_requests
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
PROGRESS = "progress"  # the folder with the results of finished tasks, until the data set is complete
RESUMABLE = re.compile(rf"shards/{ANY_SPLIT}-[0-9]{{6}}\.tar|{PROGRESS}/[a-z]+-[0-9a-f]{{16}}\.parquet")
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
    if foreign := next((path for path, is_ours in _classify_files(out).items() if not is_ours), None):
        raise UserError(f"{out} is not an empty folder, and `cbm pack` did not write {foreign}. Choose another --out.")


@contextmanager
def lock_destination(out: Location, resumes: bool = False) -> Iterator[None]:
    """Lock the folder `out` while a data set is written to it, and remove what was written if that fails.

    The lock file also marks the folder as unfinished. If the process is killed, the next one may therefore clear it.
    With `resumes`, the shards and the results of tasks are neither cleared at the start nor removed after a failure.
    """
    check_destination(out)  # taking the lock writes the mark
    mark = out / UNFINISHED_MARK
    stays_unfinished = False
    try:
        with locked(mark, refusal=f"Another process is packing {out}."):
            try:
                check_destination(out)  # another process may have finished meanwhile
                stays_unfinished = resumes
                _remove_unfinished_files(out, resumes)
                try:
                    yield
                except BaseException:
                    (out / MANIFEST).unlink(missing_ok=True)
                    _remove_unfinished_files(out, resumes)
                    raise
                stays_unfinished = False
                if resumes:
                    _remove_files(out, [path for path in (out / PROGRESS).glob("*") if _was_written_by_pack(path, out)])
            finally:
                if isinstance(mark, Path) and not stays_unfinished:  # a lease removes itself
                    mark.unlink()
    finally:
        if stays_unfinished:
            _leave_mark(mark)


def _leave_mark(mark: Location) -> None:
    """Write the `mark` of unfinished work again after its lock is released, unless another process has done so."""
    with suppress(Conflict, CbmError, OSError):  # the error that ended the packing says more
        if isinstance(mark, Path):
            mark.touch()
        else:
            mark.write_if(b"", ABSENT)


def _classify_files(out: Location) -> dict[Location, bool]:
    """Return for each file below `out` whether packing wrote it."""
    files = list(_files_in(out))
    return dict(zip(files, map_requests(partial(_was_written_by_pack, out=out), files), strict=True))


def _files_in(out: Location) -> Iterator[Location]:
    """Yield all files below `out`, except the mark of unfinished work."""
    for path in out.glob("**/*"):
        if path != out / UNFINISHED_MARK and not (isinstance(path, Path) and path.is_dir()):
            yield path


def _was_written_by_pack(path: Location, out: Location) -> bool:
    """Return True if the file `path` in `out` has both the name and the content of a file that packing writes."""
    name = _name_in(out, path)
    with suppress(FileNotFoundError):  # a running `pack` has renamed or removed it
        if re.fullmatch(rf"(index|annotations)/{ANY_SPLIT}\.parquet", name):  # a user's tables may have these names too
            return _has_column(path, "crc32" if name.startswith("index") else "source_row")
        if name in HEADERS:
            return path.read_bytes().startswith(HEADERS[name])
        if re.fullmatch(rf"shards/{ANY_SPLIT}-[0-9]{{6}}\.tar", name):
            return bool(FIRST_TAR_HEADER.match(read_byte_range(path, 0, tarfile.BLOCKSIZE)))
        return bool(TEMPORARY_FILE.fullmatch(name) or RESUMABLE.fullmatch(name))
    return True


def _has_column(path: Location, name: str) -> bool:
    """Return True if `path` is a Parquet file with the column `name`."""
    try:
        return name in pq.read_schema(pa.BufferReader(read_buffer(path))).names
    except pa.ArrowInvalid:
        return False


def _remove_unfinished_files(out: Location, resumes: bool) -> None:
    """Delete the files that packing wrote in `out`. With `resumes`, keep those that a resume can use."""
    ours = [path for path, is_ours in _classify_files(out).items() if is_ours]
    _remove_files(out, [path for path in ours if not (resumes and RESUMABLE.fullmatch(_name_in(out, path)))])


def _name_in(out: Location, path: Location) -> str:
    return str(path).removeprefix(f"{out}/")


def _remove_files(out: Location, files: list[Location]) -> None:
    """Delete `files`, and the folders that packing makes in `out` if they are then empty."""
    map_requests(lambda path: path.unlink(missing_ok=True), files)
    for folder in (out / name for name in (*FOLDERS, PROGRESS)):
        if isinstance(folder, Path):
            with suppress(OSError):  # it is absent, or holds a file of the user's
                folder.rmdir()
