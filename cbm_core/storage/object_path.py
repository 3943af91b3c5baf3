"""An `s3://` or `gs://` URL with the part of `pathlib.Path`'s interface that we use. A folder is a prefix of keys."""

import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from cbm_core.errors import CbmError, UserError
from cbm_core.storage.gcs import Gcs
from cbm_core.storage.object_store import PART_BYTES, ObjectStore, Piece
from cbm_core.storage.s3 import S3

STORES: dict[str, ObjectStore] = {"s3": S3(), "gs": Gcs()}
# Locks, curves and checkpoints are replaced every few seconds, and a versioned bucket would keep every copy.
OFTEN_REPLACED = re.compile(r"/\.[^/]*$|/history\.jsonl$|/unfinished/")
before_writes: list[Callable[[], None]] = []  # each raises if this process has lost a lock
_own_versions: dict["ObjectPath", str] = {}
_left_alone: set["ObjectPath"] = set()  # buckets that keep no versions, or do not let us delete them


class Status(NamedTuple):
    st_size: int


@dataclass(frozen=True)
class ObjectPath:
    scheme: str
    bucket: str
    key: str

    @classmethod
    def parse(cls, url: str) -> "ObjectPath":
        scheme, _, rest = url.partition("://")
        bucket, _, key = rest.partition("/")
        if scheme not in STORES:
            raise UserError(f"A {scheme}:// URL will not do. Name a folder, or an s3:// or gs:// URL.")
        if "@" in bucket:
            raise UserError("A store's URL takes no credentials. They come from the environment.")
        if not bucket:
            raise UserError(f"{url} names no bucket.")
        return cls(scheme, bucket, "") / key

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> "ObjectPath":
        return replace(self, key=posixpath.normpath(posixpath.join("/", self.key, name.lstrip("/"))).lstrip("/"))

    @property
    def store(self) -> ObjectStore:
        return STORES[self.scheme]

    @property
    def root(self) -> "ObjectPath":
        return replace(self, key="")

    @property
    def parts(self) -> tuple[str, ...]:
        return self.bucket, *PurePosixPath(self.key).parts

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def parent(self) -> "ObjectPath":
        return self / ".."

    def with_suffix(self, suffix: str) -> "ObjectPath":
        return replace(self, key=str(PurePosixPath(self.key).with_suffix(suffix)))

    def resolve(self) -> "ObjectPath":
        return self

    def stat(self) -> Status:
        return Status(self.store.size(self))

    def is_file(self) -> bool:
        try:
            return bool(self.key and self.stat())
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        return any(True for _ in self._keys(page_size=2))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator["ObjectPath"]:
        return self.glob("*")

    def glob(self, pattern: str) -> Iterator["ObjectPath"]:
        """`**/` may only come first."""
        wanted = pattern.removeprefix("**/").split("/")
        for name in self._keys(nested="/" in pattern):
            parts = name.split("/")[-len(wanted) :] if pattern.startswith("**/") else name.split("/")
            if len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted)):
                yield self / name

    def read(self, start: int = 0, size: int | None = None) -> Piece:
        return self.store.read(self, start, size)

    def read_bytes(self, start: int = 0, size: int | None = None) -> bytes:
        """As from a file, it is shorter than `size` where the object ends before that."""
        return self.read(start, size).content

    def read_text(self, encoding: str) -> str:
        return self.read_bytes().decode(encoding)

    def download(self, target: Path) -> None:
        """Part by part, so that an error costs only one. One byte more than a part shows whether another follows."""
        with target.open("r+b" if target.exists() else "wb") as file:  # the cache sets room aside beforehand
            first_tag = None
            while True:
                content, tag, _ = self.read(start := file.tell(), PART_BYTES + 1)
                if start and tag != first_tag:  # the object was replaced meanwhile
                    file.seek(0)
                    continue
                first_tag = tag
                file.write(memoryview(content)[:PART_BYTES])
                if len(content) <= PART_BYTES:
                    file.truncate()
                    return

    def upload(self, source: Path) -> None:
        """The object appears whole or not at all."""
        self._supersede(self.store.upload(self, source, _check_locks))

    def write_if(self, content: bytes, replaced_tag: str) -> None:
        """For locks. It raises Conflict unless the object has that tag."""
        self._supersede(self.store.write(self, content, replaced_tag))

    def unlink(self, missing_ok: bool = True, check: Callable[[], None] | None = None) -> None:
        with suppress(FileNotFoundError):  # Amazon answers as if it had been there, and Google does not
            self.store.delete(self, None, check or _check_locks)
        self._supersede(None)

    def _supersede(self, version: str | None) -> None:
        """Only versions that this process wrote are removed, and only where it has the permission."""
        earlier = _own_versions.pop(self, None)
        if version and OFTEN_REPLACED.search(str(self)):
            _own_versions[self] = version
        if earlier and earlier != version and self.root not in _left_alone:
            try:
                self.store.delete(self, earlier, lambda: None)
            except (CbmError, FileNotFoundError):
                _left_alone.add(self.root)

    def _keys(self, nested: bool = True, page_size: int = 1000) -> Iterator[str]:
        """Relative to this prefix."""
        prefix = f"{self.key}/" if self.key else ""
        return (key.removeprefix(prefix) for key in self.store.keys(self, prefix, nested, page_size))


def _check_locks() -> None:
    for check in list(before_writes):
        check()
