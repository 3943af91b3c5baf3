"""Where a node's cache lies, and how much more it can take."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from cbm_core.errors import UserError

SPARE_BYTES = 2**28
SPARE_SHARE_IN_A_POD = 0.17  # by default, Kubernetes evicts pods when under 15% of a node's disk is free
VOLUME_GB = "CBM_CACHE_VOLUME_GB"


def cache_home() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cbm-tram")
    return Path(os.environ.get("CBM_CACHE_DIR") or usual).expanduser()


def free_bytes() -> float:
    """An emptyDir shows the whole disk as free, and its pod is evicted at a limit that only the manifest states."""
    disk = shutil.disk_usage(cache_home())
    if (volume := gigabytes_in(VOLUME_GB)) is None:
        return disk.free - SPARE_BYTES
    for_the_node = SPARE_SHARE_IN_A_POD * disk.total if "KUBERNETES_SERVICE_HOST" in os.environ else 0
    return min(disk.free - for_the_node, volume - _used_bytes()) - SPARE_BYTES


def gigabytes_in(variable: str) -> float | None:
    """In bytes."""
    if not (size := os.environ.get(variable)):
        return None
    if not size.replace(".", "", 1).isdecimal():
        raise UserError(f"{variable} must be a number of gigabytes, not {size!r}.")
    return float(size) * 1e9


def _used_bytes() -> int:
    used = 0
    for folder, _, names in os.walk(cache_home()):
        for name in names:
            with suppress(FileNotFoundError):
                used += Path(folder, name).lstat().st_size
    return used
