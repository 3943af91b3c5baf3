"""`ObjectPath`: an s3:// or gs:// URL that can be used like a `pathlib.Path`."""

import io
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal, NamedTuple

from cbm_core.errors import CbmError, UserError
from cbm_core.storage.gcs import Gcs
from cbm_core.storage.object_store import PART_BYTES, Entry, FileStatus, ObjectStore, ReadResult
from cbm_core.storage.s3 import S3

STORES: dict[str, ObjectStore] = {"s3": S3(), "gs": Gcs()}
# Locks, curves and checkpoints are replaced every few seconds, and a versioned bucket would keep every copy.
OFTEN_REPLACED = re.compile(r"/\.[^/]*$|/history\.jsonl$|/unfinished/")
READ_AHEAD_BYTES = 2**16
lease_checks: list[Callable[[], None]] = []  # run before each write. Each raises if its lease has been lost
_written_versions: dict["ObjectPath", str] = {}  # the last version that this process wrote of such files
_buckets_without_cleanup: set["ObjectPath"] = set()  # they keep no versions, or forbid deleting them


class ObjectStat(NamedTuple):
    """The one field of `os.stat_result` that an object has here: its size in bytes."""

    st_size: int


@dataclass(frozen=True)
class ObjectPath:
    """An object or a folder in a bucket, with the methods of `pathlib.Path` that this project uses.

    A folder is a prefix of keys, so it exists only while it holds a file.
    """

    scheme: str
    bucket: str
    key: str

    @classmethod
    def parse(cls, url: str) -> "ObjectPath":
        """Split `url` into its scheme, bucket and key. Raise a `UserError` unless it is an s3:// or gs:// URL."""
        scheme, _, rest = url.partition("://")
        bucket, _, key = rest.partition("/")
        if scheme not in STORES:
            raise UserError(f"A {scheme}:// URL is not supported. Name a folder, or an s3:// or gs:// URL.")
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
        """The service that holds this object."""
        return STORES[self.scheme]

    @property
    def root(self) -> "ObjectPath":
        """The top of this object's bucket."""
        return replace(self, key="")

    @property
    def parts(self) -> tuple[str, ...]:
        """The bucket's name, followed by the key's folders and file name."""
        return self.bucket, *PurePosixPath(self.key).parts

    @property
    def name(self) -> str:
        """The last part of the path."""
        return self.parts[-1]

    @property
    def parent(self) -> "ObjectPath":
        """The folder that holds this path."""
        return self / ".."

    def with_suffix(self, suffix: str) -> "ObjectPath":
        """Return this path with its extension replaced by `suffix`."""
        return replace(self, key=str(PurePosixPath(self.key).with_suffix(suffix)))

    def resolve(self) -> "ObjectPath":
        """Return this path, since a URL is already absolute and has no links."""
        return self

    def stat(self) -> ObjectStat:
        """Return the object's size as `st_size`. Raise `FileNotFoundError` if there is no such object."""
        return ObjectStat(self.store.size(self))

    def is_file(self) -> bool:
        """Return True if an object has exactly this key."""
        try:
            return bool(self.key and self.stat())
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        """Return True if any object lies below this path."""
        return any(True for _ in self._entries(page_size=2))

    def exists(self) -> bool:
        """Return True if this path is a file or a folder."""
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator["ObjectPath"]:
        """Yield the files and folders directly in this folder."""
        return self.glob("*")

    def glob(self, pattern: str) -> Iterator["ObjectPath"]:
        """Yield the paths below this folder that match `pattern`. `**/` is supported only at its start."""
        wanted = pattern.removeprefix("**/").split("/")
        for name, _ in self._entries(nested="/" in pattern):
            parts = name.split("/")[-len(wanted) :] if pattern.startswith("**/") else name.split("/")
            if len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted)):
                yield self / name

    def listing(self) -> dict[str, FileStatus | None]:
        """Return the names of the files and folders directly in this folder, with the status of each file.

        Some tools write an empty object with a folder's name. The folder then counts, and the object does not.
        """
        found: dict[str, FileStatus | None] = {}
        for name, status in self._entries(nested=False):
            if status is None or name not in found:
                found[name] = status
        return found

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        """Open the object for reading a few places in it. Each is fetched when it is read."""
        return io.BufferedReader(_ObjectReader(self), READ_AHEAD_BYTES)

    def read(self, start: int = 0, size: int | None = None) -> ReadResult:
        """Read like `read_bytes`, and also return the object's tag and age."""
        return self.store.read(self, start, size)

    def read_bytes(self, start: int = 0, size: int | None = None) -> bytes:
        """Return up to `size` bytes from byte `start`, or fewer if the object ends. By default, return them all."""
        return self.read(start, size).content

    def read_text(self, encoding: str) -> str:
        """Return the whole object, decoded with `encoding`."""
        return self.read_bytes().decode(encoding)

    def download(self, target: Path) -> None:
        """Copy the object to the local file `target`, in parts, so that an error repeats only one part.

        If the object is replaced meanwhile, the download starts again, so two versions are never mixed.
        """
        with target.open("r+b" if target.exists() else "wb") as file:  # keep the space that a cache reserved
            first_tag = None
            while True:
                start = file.tell()
                content, tag, _ = self.read(start, PART_BYTES + 1)  # the extra byte shows whether a part follows
                if start and tag != first_tag:  # the object was replaced meanwhile
                    file.seek(0)
                    continue
                first_tag = tag
                file.write(memoryview(content)[:PART_BYTES])
                if len(content) <= PART_BYTES:
                    file.truncate()
                    return

    def upload(self, source: Path) -> None:
        """Copy the local file `source` to this path. The object appears complete or not at all."""
        self._delete_previous_version(self.store.upload(self, source, _check_leases))

    def write_if(self, content: bytes, replaced_tag: str) -> None:
        """Write `content` only if the object's tag is `replaced_tag`, or else raise `Conflict`. Leases use this."""
        self._delete_previous_version(self.store.write(self, content, replaced_tag))

    def unlink(self, missing_ok: bool = True, check: Callable[[], None] | None = None) -> None:
        """Delete the object. A missing object is never an error, whatever `missing_ok` says.

        `check` is called before each attempt, and may raise to stop it. By default it checks this process's leases.
        """
        with suppress(FileNotFoundError):  # Google reports a missing object, and Amazon does not
            self.store.delete(self, None, check or _check_leases)
        self._delete_previous_version(None)

    def _delete_previous_version(self, version: str | None) -> None:
        """Remember the `version` just written of an often replaced file, and delete the version before it.

        Only versions that this process wrote are deleted, and only if it has the permission.
        """
        earlier = _written_versions.pop(self, None)
        if version and OFTEN_REPLACED.search(str(self)):
            _written_versions[self] = version
        if earlier and earlier != version and self.root not in _buckets_without_cleanup:
            try:
                self.store.delete(self, earlier, lambda: None)
            except (CbmError, FileNotFoundError):
                _buckets_without_cleanup.add(self.root)

    def _entries(self, nested: bool = True, page_size: int = 1000) -> Iterator[Entry]:
        """Yield the keys below this folder, relative to it, each with its status."""
        prefix = f"{self.key}/" if self.key else ""
        return ((key[len(prefix) :], status) for key, status in self.store.entries(self, prefix, nested, page_size))


class _ObjectReader(io.RawIOBase):
    """A file whose reads are requests for ranges of the object at `path`."""

    def __init__(self, path: ObjectPath) -> None:
        self._path = path
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET:
            offset += self._position if whence == io.SEEK_CUR else self._path.stat().st_size
        if offset < 0:
            raise OSError(f"Cannot seek before the start of {self._path}.")
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer)
        content = self._path.read_bytes(self._position, len(target))
        target[: len(content)] = content
        self._position += len(content)
        return len(content)


def _check_leases() -> None:
    """Raise if this process has lost any lease that it held."""
    for check in list(lease_checks):
        check()
