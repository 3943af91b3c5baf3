"""A node's copies of shards from S3. All its processes share them, and they never exceed a size."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cbm_core.errors import UserError
from cbm_core.storage.files import file_checksum
from cbm_core.storage.s3_path import S3Path
from cbm_shards.format.manifest import WRONG_CHECKSUM

DEFAULT_GB = 20
IN_USE_SECONDS = 60  # a shard read this lately stays, or a small cache would fetch a shard for every image
SPARE_BYTES = 2**28
DOWNLOADS = 2  # of a shard whose checksum is wrong


def cache_home() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cbm-tram")
    return Path(os.environ.get("CBM_CACHE_DIR") or usual).expanduser()


class ShardCache:
    def __init__(self) -> None:
        self.folder = cache_home() / "shards"
        size = os.environ.get("CBM_CACHE_GB") or str(DEFAULT_GB)
        if not size.replace(".", "", 1).isdecimal():
            raise UserError(f"CBM_CACHE_GB must be a number of gigabytes, not {size!r}.")
        self.most_bytes = float(size) * 1e9

    def path(self, sha256: str) -> Path:
        return self.folder / f"{sha256}.tar"

    def fetch(self, source: S3Path, size: int, sha256: str) -> None:
        """Does nothing if there is no room, or if another process is at it."""
        path = self.path(sha256)
        partial = path.with_suffix(".partial")
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        with suppress(Timeout), FileLock(self.folder / "locks" / sha256).acquire(blocking=False):
            try:
                if path.exists() or not self._reserves(partial, size):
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

    def _reserves(self, partial: Path, size: int) -> bool:
        with FileLock(self.folder / "locks" / "room"):
            partial.unlink(missing_ok=True)
            held = {}
            for path in [*self.folder.glob("*.partial"), *self.folder.glob("*.tar")]:
                with suppress(FileNotFoundError):
                    held[path] = path.stat()
            used = sum(status.st_size for status in held.values())
            excess = size - min(self.most_bytes - used, shutil.disk_usage(self.folder).free - SPARE_BYTES)
            idle = [path for path, status in held.items() if time.time() - status.st_mtime > IN_USE_SECONDS]
            if excess > sum(held[path].st_size for path in idle):
                return False
            for path in sorted(idle, key=lambda path: held[path].st_mtime):
                if excess > 0:
                    path.unlink(missing_ok=True)
                    excess -= held[path].st_size
            with partial.open("wb") as file:
                file.truncate(size)
        return True
