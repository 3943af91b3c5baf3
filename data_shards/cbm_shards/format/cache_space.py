"""Where this machine's cache folder is, and how much more it can hold."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from cbm_core.errors import UserError

SPARE_BYTES = 2**28  # always left free
SPARE_SHARE_IN_A_POD = 0.17  # by default, Kubernetes evicts pods when under 15% of a node's disk is free
VOLUME_GB = "CBM_CACHE_VOLUME_GB"


def cache_home() -> Path:
    """Return the cache folder: CBM_CACHE_DIR if it is set, and otherwise cbm-tram in the user's cache folder."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cbm-tram")
    return Path(os.environ.get("CBM_CACHE_DIR") or usual).expanduser()


def free_bytes() -> float:
    """Return how many more bytes the cache folder may take. The result is negative if it is over its limit.

    On Kubernetes, an emptyDir volume shows the whole disk as free, but its pod is evicted at the volume's size limit.
    CBM_CACHE_VOLUME_GB states that limit. In such a pod, 17% of the node's disk is also left free.
    """
    disk = shutil.disk_usage(cache_home())
    if (volume := bytes_from_environment(VOLUME_GB)) is None:
        return disk.free - SPARE_BYTES
    for_the_node = SPARE_SHARE_IN_A_POD * disk.total if "KUBERNETES_SERVICE_HOST" in os.environ else 0
    return min(disk.free - for_the_node, volume - _used_bytes()) - SPARE_BYTES


def bytes_from_environment(variable: str) -> float | None:
    """Read a number of gigabytes from the environment `variable`, and return it in bytes. None if it is not set."""
    if not (size := os.environ.get(variable)):
        return None
    if not size.replace(".", "", 1).isdecimal():
        raise UserError(f"{variable} must be a number of gigabytes, not {size!r}.")
    return float(size) * 1e9


def _used_bytes() -> int:
    """Return the total size of the files in the cache folder."""
    used = 0
    for folder, _, names in os.walk(cache_home()):
        for name in names:
            with suppress(FileNotFoundError):
                used += Path(folder, name).lstat().st_size
    return used
