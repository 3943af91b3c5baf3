"""File operations that work on both local paths and bucket URLs: atomic writes, JSON, checksums and versions."""

import errno
import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from cbm_core.errors import Damaged, UserError
from cbm_core.storage.object_path import ObjectPath
from cbm_core.storage.object_store import map_requests

Location = Path | ObjectPath  # a local path, or an s3:// or gs:// URL
PathLike = str | os.PathLike[str] | ObjectPath  # what a user may pass for a location
ModelT = TypeVar("ModelT", bound=BaseModel)


def to_location(path: PathLike) -> Location:
    """Convert `path` to an `ObjectPath` if it is an s3:// or gs:// URL, and otherwise to an absolute `Path`."""
    scheme = re.match(r"(s3|gs):", str(path).lower())
    if scheme and not str(path).startswith(f"{scheme[0]}//"):  # Path("s3://b") loses a slash
        raise UserError(f"{path} is not quite a URL, which begins with {scheme[0]}//. In Python, pass it as text.")
    return ObjectPath.parse(str(path)) if "://" in str(path) else local_path(path)


def local_path(path: PathLike, follow_links: bool = True) -> Path:
    """Convert `path` to an absolute `Path`, with `~` expanded. Raise a `UserError` if it is a URL.

    Symbolic links are resolved, unless `follow_links` is false.
    """
    if not isinstance(path, str | os.PathLike | ObjectPath):
        raise UserError(f"Expected a path, not a {type(path).__name__}.")
    if "://" in str(path):
        raise UserError(f"{path} is a URL, and this has to be a local or mounted path.")
    expanded = Path(str(path) if isinstance(path, ObjectPath) else path).expanduser()
    return expanded.resolve() if follow_links else expanded.absolute()


def input_location(path: PathLike) -> Location:
    """Convert `path` like `to_location`, but keep symbolic links, on which the paths in a user's table may rely."""
    location = to_location(path) if isinstance(path, str | os.PathLike | ObjectPath) else None
    return location if isinstance(location, ObjectPath) else local_path(path, follow_links=False)


def as_name_list(names: PathLike | Iterable[PathLike]) -> list[str]:
    """Return `names` as a list of strings, whether the user passed one name or several."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        return [str(names)]
    return [str(name) for name in names]


@contextmanager
def atomic_write(path: Location) -> Iterator[Path]:
    """Yield a temporary local path to write to. When the block ends without an error, that file replaces `path`.

    A reader therefore sees the old file or the complete new one, even after a crash. Missing folders are created.
    """
    if isinstance(path, ObjectPath):
        with temporary_file(path.name) as scratch:
            yield scratch
            path.upload(scratch)
    else:
        with _explain_full_disk(path), _replace_local_file(path) as scratch:
            yield scratch


@contextmanager
def temporary_file(name: str) -> Iterator[Path]:
    """Yield a local path that ends in `name`, in a new folder that is deleted after the block."""
    with tempfile.TemporaryDirectory(prefix="cbm-") as folder, _explain_full_disk(Path(folder)):
        yield Path(folder, name)


@contextmanager
def _explain_full_disk(path: Path) -> Iterator[None]:
    """Turn a "no space left" error inside the block into a message that names `path`."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
            text = f"The disk is full, so {path} could not be written. What was saved before is intact."
            raise OSError(f"{text} Free some space, and run the same command again to resume.") from None
        raise


@contextmanager
def _replace_local_file(path: Path) -> Iterator[Path]:
    """Yield a hidden file beside `path`. After the block, flush that file to disk and rename it to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        scratch.touch()
        mode = scratch.stat().st_mode
        yield scratch
        scratch.chmod(mode)  # safetensors makes private files, which colleagues could not open
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def local_copy(path: Location) -> Iterator[Path]:
    """Yield `path` itself if it is local, or else a temporary download of it, for libraries that need a real file.

    The download is deleted after the block, but a memory map of it stays valid.
    """
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="cbm-") as folder:
        with _explain_full_disk(Path(folder)):
            path.download(Path(folder, path.name))
        yield Path(folder, path.name)


def read_byte_range(path: Location, offset: int, size: int | None = None) -> bytes:
    """Return up to `size` bytes of the file at `path`, starting at byte `offset`. Without `size`, read to the end."""
    if isinstance(path, ObjectPath):
        return path.read_bytes(offset, size)
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def append_text(path: Path, text: str) -> None:
    """Append `text` to the local file at `path`, in UTF-8."""
    with _explain_full_disk(path), path.open("a", encoding="utf-8") as file:
        file.write(text)


def sorted_glob(folder: Location, pattern: str) -> list[Location]:
    """Return the paths in `folder` that match the glob `pattern`, sorted by name."""
    found: list[Location] = list(folder.glob(pattern))
    return sorted(found, key=str)


def remove_tree(folder: Location) -> None:
    """Delete `folder` and everything in it. A missing folder is not an error."""
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        map_requests(ObjectPath.unlink, list(folder.glob("**/*")))


def is_writable(folder: Location) -> bool:
    """Return True if this process may create files in `folder`. In a bucket, test that with an empty object."""
    if isinstance(folder, Path):
        return os.access(folder, os.W_OK)
    try:
        write_text(folder / ".writable", "")
    except UserError:
        return False
    (folder / ".writable").unlink()
    return True


def write_text(path: Location, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with atomic_write(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Location, document: object) -> None:
    """Write `document` to `path` atomically, as indented JSON. NaN and infinity raise a `ValueError`."""
    write_text(path, json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Location) -> dict[str, Any]:
    """Return the JSON object in the file at `path`. Raise `Damaged` if the file holds anything else."""
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise Damaged(f"{path} is damaged: {error}") from None
    if not isinstance(document, dict):
        raise Damaged(f"{path} is damaged: it does not hold a JSON object.")
    return document


def check_format_version(path: Location, document: Mapping[str, Any], newest: int) -> None:
    """Raise unless `document`, which was read from `path`, has a `format_version` of at most `newest`."""
    version = document.get("format_version")
    if not isinstance(version, int):
        raise Damaged(f"{path} was not written by cbm-tram: it has no format_version.")
    if version > newest:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {newest}. Upgrade cbm-tram."
        )


def read_versioned_json(path: Location, newest: int) -> dict[str, Any]:
    """Return the JSON object at `path`, after checking that its `format_version` is at most `newest`."""
    document = read_json(path)
    check_format_version(path, document, newest)
    return document


def read_record(path: Location, kind: type[ModelT], newest: int) -> ModelT:
    """Read the JSON file at `path` into the pydantic model `kind`.

    Raises:
        UserError: The file's `format_version` is above `newest`.
        Damaged: The file does not fit the model.
    """
    try:
        return kind.model_validate(read_versioned_json(path, newest))
    except ValidationError as error:
        raise Damaged(f"{path} is damaged: {error}") from None


def file_checksum(path: Location) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with local_copy(path) as copy, copy.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_digest(document: object) -> str:
    """Return a hash of the JSON value `document`, as 16 hexadecimal digits. The order of keys does not matter."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:16]
