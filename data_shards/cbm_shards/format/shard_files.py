"""The bytes of an image in a shard, wherever that lies, checked against its CRC."""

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

FETCHERS = 4
SECONDS_BETWEEN_FETCHES = 5  # of one shard, while there is no room for it


class ShardFile:
    def __init__(self, path: Location) -> None:
        self.path, self._name = path, str(path)

    def read(self, offset: int, size: int, crc32: int) -> bytes:
        try:
            content = self._read(offset, size, crc32)
        except FileNotFoundError:
            raise UserError(f"{self.path} is missing.") from None
        if len(content) < size or zlib.crc32(content) != crc32:
            fault = "is cut short" if len(content) < size else "differs from what was packed"
            raise UserError(f"{self.path} is damaged: the image at byte {offset:,} {fault}. Pack or copy it again.")
        return content

    def expect(self) -> None:
        """It will be read soon."""

    def _read(self, offset: int, size: int, crc32: int) -> bytes:
        return _pread(self._name, offset, size)


class RemoteShardFile(ShardFile):
    """Until the shard is in the cache, each image is a request of its own, so nothing ever waits for a whole shard."""

    path: ObjectPath

    def __init__(self, path: ObjectPath, stored: StoredFile) -> None:
        super().__init__(path)
        self.stored, self.cache = stored, ShardCache()
        self._copy = self.cache.path(stored.sha256)
        self._next_fetch = 0.0
        self._damage: UserError | None = None

    def expect(self) -> None:
        if time.monotonic() >= self._next_fetch and not self._touched():
            self._next_fetch = math.inf
            _to_fetch(os.getpid()).put(self)

    def fetch(self) -> None:
        try:
            self.cache.fetch(self.path, self.stored.bytes, self.stored.sha256)
        except UserError as error:
            self._damage = error
        except (OSError, CbmError) as error:
            _warn_once(f"Shards are read without the cache in {self.cache.folder}: {getattr(error, 'strerror', error)}")
        self._next_fetch = time.monotonic() + SECONDS_BETWEEN_FETCHES

    def _read(self, offset: int, size: int, crc32: int) -> bytes:
        if self._damage:
            raise self._damage
        if self._touched():
            with suppress(FileNotFoundError):
                if zlib.crc32(content := _pread(self._copy, offset, size)) == crc32:
                    return content
                self._copy.unlink()  # it was whole when it came
        self.expect()
        return self.path.read_bytes(offset, size)

    def _touched(self) -> bool:
        try:
            os.utime(self._copy)
        except OSError:
            return False
        return True


def shard_file(path: Location, stored: StoredFile) -> ShardFile:
    return RemoteShardFile(path, stored) if isinstance(path, ObjectPath) else ShardFile(path)


def _pread(path: str | Path, offset: int, size: int) -> bytes:
    # Opening costs microseconds, and ImageNet has more shards than a process may keep open.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


@functools.cache
def _to_fetch(process: int) -> "queue.SimpleQueue[RemoteShardFile]":
    """On daemon threads, since an executor would finish every download before the program could end."""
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
