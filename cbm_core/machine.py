"""How many cores and how much memory this process may use, which in a container is less than the host has."""

import os
from collections.abc import Iterator, MutableMapping
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")  # lists the control groups that this process belongs to
# By default a waiting OpenMP thread spins for milliseconds. On a busy machine, it then takes the core away from the
# thread that it waits for.
BRIEF_SPINNING = {"GOMP_SPINCOUNT": "1000"}


def configure_openmp(environment: MutableMapping[str, str]) -> None:
    """Add to `environment` the variables that limit OpenMP's spinning, and its threads to a container's quota.

    Variables that the user has set stay as they are. Call this before PyTorch is imported, since OpenMP reads them only
    once.
    """
    if not environment.keys() & {"OMP_WAIT_POLICY", *BRIEF_SPINNING}:
        environment.update(BRIEF_SPINNING)
    if (cores := usable_cores()) < _visible_cores():
        environment.setdefault("OMP_NUM_THREADS", str(cores))


def usable_cores() -> int:
    """Return the number of cores in this process's CPU affinity, or its container's CPU quota if that is less."""
    cores = _visible_cores()
    for group in _control_groups("cpu"):
        words = _read_words(group / "cpu.max") or _read_words(group / "cpu.cfs_quota_us") + _read_words(
            group / "cpu.cfs_period_us"
        )
        if len(words) == 2 and words[0].isdecimal():  # "max" or -1 for no quota
            # Round down, because all threads are paused for the rest of a period once they have used up the quota.
            cores = min(cores, max(1, int(words[0]) // int(words[1])))
    return cores


def compute_threads(cores: int) -> int:
    """Return how many threads PyTorch should compute with: `cores`, or OMP_NUM_THREADS if that is less."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(asked)) if asked.isdecimal() and int(asked) else cores


def free_memory() -> int:
    """Return how many bytes of memory this process can still use, within any container's limit.

    Cached files count as free, since the kernel drops them when it needs the room.
    """
    free = psutil.virtual_memory().available
    for group in _control_groups("memory"):
        limit = _read_words(group / "memory.max") or _read_words(group / "memory.limit_in_bytes")
        usage = _read_words(group / "memory.current") or _read_words(group / "memory.usage_in_bytes")
        if usage and limit and limit[0].isdecimal():
            words = _read_words(group / "memory.stat")
            counts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            cached = sum(counts.get(f"total_{kind}", counts.get(kind, 0)) for kind in ("active_file", "inactive_file"))
            free = min(free, int(limit[0]) - int(usage[0]) + cached)
    return max(0, int(free))


def _visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and of its ancestors, for `controller` (cpu or memory).

    Both cgroup v1 and v2 work. In a container, some of the folders do not exist.
    """
    if not MEMBERSHIP.is_file():
        return
    for line in MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUPS / controller if controllers else CGROUPS  # v1 has a tree for each controller, v2 only one
            innermost = Path(path.lstrip("/"))
            yield from (root / group for group in (innermost, *innermost.parents))


def _read_words(path: Path) -> list[str]:
    """Return the words in the file `path`, or an empty list if it cannot be read."""
    try:
        return path.read_text().split()
    except OSError:
        return []
