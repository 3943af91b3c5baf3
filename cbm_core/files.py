"""Atomic writes, checksums and version checks, shared by every stored format."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cbm_core.errors import UserError

PathLike = str | os.PathLike[str]


def local_path(path: PathLike, follow_links: bool = True) -> Path:
    if "://" in str(path):
        raise UserError(f"{path} is a URL. Only local and mounted folders are supported.")
    expanded = Path(path).expanduser()
    return expanded.resolve() if follow_links else expanded.absolute()


def listed(names: PathLike | Sequence[PathLike]) -> list[str]:
    """An argument that takes one name or several."""
    return [str(name) for name in (names if isinstance(names, Sequence) and not isinstance(names, str) else [names])]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once it is whole and on disk."""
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


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, document: object) -> None:
    write_text(path, json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None
    if not isinstance(document, dict):
        raise UserError(f"{path} is damaged: it does not hold a JSON object.")
    return document


def check_version(path: Path, document: Mapping[str, Any], newest: int) -> None:
    version = document.get("format_version")
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by cbm-tram: it has no format_version.")
    if version > newest:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {newest}. Upgrade cbm-tram."
        )


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    document = read_json(path)
    check_version(path, document, newest)
    return document


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(document: object) -> str:
    """A short, stable name for any JSON value."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:16]
