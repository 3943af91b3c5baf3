"""Read an image's bytes from a shard, on disk or in a bucket, and check them against their CRC."""

import functools
import logging
import math
import os
import queue
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path

from cbm_core.errors import CbmError, UserError
from cbm_core.storage.files import Location
from cbm_core.storage.object_path import ObjectPath
from cbm_shards.format.manifest import StoredFile
from cbm_shards.format.shard_cache import ShardCache

FETCHERS = 4  # threads that download shards
SECONDS_BETWEEN_FETCHES = 5  # of one shard, while there is no room for it


class ShardFile:
    """A shard on a local or mounted disk."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self._name = str(path)

    def read(self, offset: int, size: int, crc32: int) -> bytes:
        """Return the `size` bytes at `offset`. Raise a `UserError` if they are missing or do not match `crc32`."""
        try:
            content = self._read(offset, size, crc32)
        except FileNotFoundError:
            raise UserError(f"{self.path} is missing.") from None
        if len(content) < size or zlib.crc32(content) != crc32:
            fault = "is cut short" if len(content) < size else "differs from what was packed"
            raise UserError(f"{self.path} is damaged: the image at byte {offset:,} {fault}. Pack or copy it again.")
        return content

    def prefetch(self) -> None:
        """Prepare for reading this shard soon. A local shard needs no preparation."""

    def _read(self, offset: int, size: int, crc32: int) -> bytes:
        return _pread(self._name, offset, size)


class RemoteShardFile(ShardFile):
    """A shard in a bucket, which is downloaded into the cache in the background.

    Until the download ends, each image is read with a request of its own, so no read waits for a whole shard.
    """

    path: ObjectPath

    def __init__(self, path: ObjectPath, stored: StoredFile) -> None:
        super().__init__(path)
        self.stored = stored
        self.cache = ShardCache()
        self._copy = self.cache.path(stored.sha256)
        self._next_fetch = 0.0
        self._damage: UserError | None = None

    def prefetch(self) -> None:
        """Queue this shard for download, unless it is cached, is already queued, or was tried a moment ago."""
        if time.monotonic() >= self._next_fetch and not self._touch_copy():
            self._next_fetch = math.inf
            _download_queue(os.getpid()).put(self)

    def fetch(self) -> None:
        """Download this shard into the cache. Damage is raised by the next read, and other errors give a warning."""
        try:
            self.cache.fetch(self.path, self.stored.bytes, self.stored.sha256)
        except UserError as error:
            self._damage = error
        except (OSError, CbmError) as error:
            _warn_once(f"Shards are read without the cache in {self.cache.folder}: {getattr(error, 'strerror', error)}")
        self._next_fetch = time.monotonic() + SECONDS_BETWEEN_FETCHES

    def _read(self, offset: int, size: int, crc32: int) -> bytes:
        """Read from the cached copy if that is present and intact, and otherwise from the bucket."""
        if self._damage:
            raise self._damage
        if self._touch_copy():
            with suppress(FileNotFoundError):
                if zlib.crc32(content := _pread(self._copy, offset, size)) == crc32:
                    return content
                self._copy.unlink()  # the copy was damaged after its download
        self.prefetch()
        return self.path.read_bytes(offset, size)

    def _touch_copy(self) -> bool:
        """Mark the cached copy as just used. Return False if there is no copy."""
        try:
            os.utime(self._copy)
        except OSError:
            return False
        return True


def shard_file(path: Location, stored: StoredFile) -> ShardFile:
    """Return the right kind of reader for the shard at `path`, whose manifest entry is `stored`."""
    return RemoteShardFile(path, stored) if isinstance(path, ObjectPath) else ShardFile(path)


def _pread(path: str | Path, offset: int, size: int) -> bytes:
    """Return `size` bytes from `offset` of a local file, which is opened only for this read."""
    # Opening costs microseconds, and ImageNet has more shards than a process may keep open.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


@functools.cache
def _download_queue(process: int) -> "queue.SimpleQueue[RemoteShardFile]":
    """Start the download threads of this `process`, and return their queue.

    They are daemon threads, since an executor would finish every download before the program could end.
    """
    shards: queue.SimpleQueue[RemoteShardFile] = queue.SimpleQueue()

    def work() -> None:
        while True:
            shards.get().fetch()

    for _ in range(FETCHERS):
        threading.Thread(target=work, daemon=True, name="cbm-shards").start()
    return shards


@functools.cache
def _warn_once(text: str) -> None:
    logging.getLogger(__name__).warning("Warning: %s", text)
