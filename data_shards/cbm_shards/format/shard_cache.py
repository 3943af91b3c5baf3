"""A local cache of shards from a bucket, which all processes on a machine share."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cbm_core.errors import UserError
from cbm_core.storage.files import file_checksum
from cbm_core.storage.object_path import ObjectPath
from cbm_shards.format.cache_space import bytes_from_environment, cache_home, free_bytes
from cbm_shards.format.manifest import WRONG_CHECKSUM

DEFAULT_GB = 20
IN_USE_SECONDS = 60  # a shard read within this time stays, or a small cache would fetch one for every image
DOWNLOADS = 2  # attempts, before a shard with a wrong checksum is reported


class ShardCache:
    """Copies of shards, named by their checksums, of at most CBM_CACHE_GB in total.

    To make room, the shards that were read least recently are deleted, but none that was read in the last minute.
    """

    def __init__(self) -> None:
        self.folder = cache_home() / "shards"
        self.most_bytes = DEFAULT_GB * 1e9 if (size := bytes_from_environment("CBM_CACHE_GB")) is None else size

    def path(self, sha256: str) -> Path:
        """Return where the cache keeps the shard whose checksum is `sha256`."""
        return self.folder / f"{sha256}.tar"

    def fetch(self, source: ObjectPath, size: int, sha256: str) -> None:
        """Download the shard at `source`, which has `size` bytes, and check it against `sha256`.

        Do nothing if it is already cached, if there is no room, or if another process is downloading it.
        """
        path = self.path(sha256)
        partial = path.with_suffix(".partial")
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        with suppress(Timeout), FileLock(self.folder / "locks" / sha256).acquire(blocking=False):
            try:
                if path.exists() or not self.try_reserve(partial, size):
                    return
                for _ in range(DOWNLOADS):
                    source.download(partial)
                    if file_checksum(partial) == sha256:
                        with FileLock(self.folder / "locks" / "room"):  # so that `try_reserve` counts it once
                            partial.replace(path)
                        return
                raise UserError(f"{source} {WRONG_CHECKSUM}")
            finally:
                partial.unlink(missing_ok=True)

    def try_reserve(self, placeholder: Path, size: int, is_shard: bool = True) -> bool:
        """Make room by deleting old shards, and reserve that room with a file. Return False if there is not enough.

        Args:
            placeholder: The file to create.
            size: Its size in bytes.
            is_shard: If false, CBM_CACHE_GB does not apply, and even shards that are in use may be deleted.
        """
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "locks" / "room"):
            placeholder.unlink(missing_ok=True)
            cached: dict[Path, os.stat_result] = {}
            for path in [*self.folder.glob("*.partial"), *self.folder.glob("*.tar")]:
                with suppress(FileNotFoundError):
                    cached[path] = path.stat()
            allowed = self.most_bytes - sum(status.st_size for status in cached.values()) if is_shard else math.inf
            excess = size - min(allowed, free_bytes())
            idle = [path for path, status in cached.items() if time.time() - status.st_mtime > IN_USE_SECONDS]
            removable = idle if is_shard else [path for path in cached if path.suffix == ".tar" or path in idle]
            if excess > sum(cached[path].st_size for path in removable):
                return False
            for path in sorted(removable, key=lambda path: cached[path].st_mtime):
                if excess > 0:
                    path.unlink(missing_ok=True)
                    excess -= cached[path].st_size
            with placeholder.open("wb") as file:
                file.truncate(size)
        return True
