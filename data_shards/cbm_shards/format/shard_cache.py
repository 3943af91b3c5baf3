"""A node's copies of shards from an object store. All its processes share them, and they never exceed a size."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cbm_core.errors import UserError
from cbm_core.storage.files import file_checksum
from cbm_core.storage.object_path import ObjectPath
from cbm_shards.format.cache_space import cache_home, free_bytes, gigabytes_in
from cbm_shards.format.manifest import WRONG_CHECKSUM

DEFAULT_GB = 20
IN_USE_SECONDS = 60  # a shard read this lately stays, or a small cache would fetch a shard for every image
DOWNLOADS = 2  # of a shard whose checksum is wrong


class ShardCache:
    def __init__(self) -> None:
        self.folder = cache_home() / "shards"
        self.most_bytes = DEFAULT_GB * 1e9 if (size := gigabytes_in("CBM_CACHE_GB")) is None else size

    def path(self, sha256: str) -> Path:
        return self.folder / f"{sha256}.tar"

    def fetch(self, source: ObjectPath, size: int, sha256: str) -> None:
        """Does nothing if there is no room, or if another process is at it."""
        path = self.path(sha256)
        partial = path.with_suffix(".partial")
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        with suppress(Timeout), FileLock(self.folder / "locks" / sha256).acquire(blocking=False):
            try:
                if path.exists() or not self.reserves(partial, size):
                    return
                for _ in range(DOWNLOADS):
                    source.download(partial)
                    if file_checksum(partial) == sha256:
                        with FileLock(self.folder / "locks" / "room"):  # or a count might miss it under both names
                            partial.replace(path)
                        return
                raise UserError(f"{source} {WRONG_CHECKSUM}")
            finally:
                partial.unlink(missing_ok=True)

    def reserves(self, placeholder: Path, size: int, is_shard: bool = True) -> bool:
        """Make room, and hold it with a file of that size. For anything but a shard, even those in use give way."""
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "locks" / "room"):
            placeholder.unlink(missing_ok=True)
            held: dict[Path, os.stat_result] = {}
            for path in [*self.folder.glob("*.partial"), *self.folder.glob("*.tar")]:
                with suppress(FileNotFoundError):
                    held[path] = path.stat()
            allowed = self.most_bytes - sum(status.st_size for status in held.values()) if is_shard else math.inf
            excess = size - min(allowed, free_bytes())
            idle = [path for path, status in held.items() if time.time() - status.st_mtime > IN_USE_SECONDS]
            spare = idle if is_shard else [path for path in held if path.suffix == ".tar" or path in idle]
            if excess > sum(held[path].st_size for path in spare):
                return False
            for path in sorted(spare, key=lambda path: held[path].st_mtime):
                if excess > 0:
                    path.unlink(missing_ok=True)
                    excess -= held[path].st_size
            with placeholder.open("wb") as file:
                file.truncate(size)
        return True
