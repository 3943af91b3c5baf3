"""Folders and object stores alike: atomic writes, checksums and version checks, shared by every stored format."""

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

Location = Path | ObjectPath
PathLike = str | os.PathLike[str] | ObjectPath
ModelT = TypeVar("ModelT", bound=BaseModel)


def locate(path: PathLike) -> Location:
    scheme = re.match(r"(s3|gs):", str(path).lower())
    if scheme and not str(path).startswith(f"{scheme[0]}//"):  # Path("s3://b") loses a slash
        raise UserError(f"{path} is not quite a URL, which begins with {scheme[0]}//. In Python, pass it as text.")
    return ObjectPath.parse(str(path)) if "://" in str(path) else local_path(path)


def local_path(path: PathLike, follow_links: bool = True) -> Path:
    if not isinstance(path, str | os.PathLike | ObjectPath):
        raise UserError(f"Expected a path, not a {type(path).__name__}.")
    if "://" in str(path):
        raise UserError(f"{path} is a URL, and this has to be a local or mounted path.")
    expanded = Path(str(path) if isinstance(path, ObjectPath) else path).expanduser()
    return expanded.resolve() if follow_links else expanded.absolute()


def listed(names: PathLike | Iterable[PathLike]) -> list[str]:
    """An argument that takes one name or several."""
    return [str(name) for name in (names if isinstance(names, Iterable) and not isinstance(names, str) else [names])]


@contextmanager
def atomic(path: Location) -> Iterator[Path]:
    """Yield a local scratch path that replaces `path` once it is whole and on disk."""
    if isinstance(path, ObjectPath):
        with tempfile.TemporaryDirectory(prefix="cbm-") as folder, _naming(Path(folder)):
            yield Path(folder, path.name)
            path.upload(Path(folder, path.name))
    else:
        with _naming(path), _replacing(path) as scratch:
            yield scratch


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
            text = f"The disk is full, so {path} could not be written. What was saved before is whole."
            raise OSError(f"{text} Make room, and the same command goes on.") from None
        raise


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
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
    """For libraries that want a file. One that is mapped into memory outlasts the block."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="cbm-") as folder:
        with _naming(Path(folder)):
            path.download(Path(folder, path.name))
        yield Path(folder, path.name)


def read_from(path: Location, offset: int, size: int | None = None) -> bytes:
    if isinstance(path, ObjectPath):
        return path.read_bytes(offset, size)
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def append_text(path: Path, text: str) -> None:
    with _naming(path), path.open("a", encoding="utf-8") as file:
        file.write(text)


def files_in(folder: Location, pattern: str) -> list[Location]:
    found: list[Location] = list(folder.glob(pattern))
    return sorted(found, key=str)


def remove_tree(folder: Location) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        for path in list(folder.glob("**/*")):
            path.unlink()


def is_writable(folder: Location) -> bool:
    if isinstance(folder, Path):
        return os.access(folder, os.W_OK)
    try:
        write_text(folder / ".writable", "")
    except UserError:
        return False
    (folder / ".writable").unlink()
    return True


def write_text(path: Location, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Location, document: object) -> None:
    write_text(path, json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Location) -> dict[str, Any]:
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise Damaged(f"{path} is damaged: {error}") from None
    if not isinstance(document, dict):
        raise Damaged(f"{path} is damaged: it does not hold a JSON object.")
    return document


def check_version(path: Location, document: Mapping[str, Any], newest: int) -> None:
    version = document.get("format_version")
    if not isinstance(version, int):
        raise Damaged(f"{path} was not written by cbm-tram: it has no format_version.")
    if version > newest:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {newest}. Upgrade cbm-tram."
        )


def read_versioned(path: Location, newest: int) -> dict[str, Any]:
    document = read_json(path)
    check_version(path, document, newest)
    return document


def read_record(path: Location, kind: type[ModelT], newest: int) -> ModelT:
    try:
        return kind.model_validate(read_versioned(path, newest))
    except ValidationError as error:
        raise Damaged(f"{path} is damaged: {error}") from None


def file_checksum(path: Location) -> str:
    with local_copy(path) as copy, copy.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(document: object) -> str:
    """A short, stable name for any JSON value."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:16]
