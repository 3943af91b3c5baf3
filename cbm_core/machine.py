"""How many cores and how much memory this process may use, which in a container is less than the host has."""

import os
from collections.abc import Iterator, MutableMapping
from pathlib import Path

import psutil

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# A waiting OpenMP thread spins for milliseconds, and on a busy machine keeps the thread that it waits for off the core.
BRIEF_SPINNING = {"GOMP_SPINCOUNT": "1000"}


def configure_openmp(environment: MutableMapping[str, str]) -> None:
    """Before PyTorch is imported, since OpenMP reads these once. The user's own settings stay."""
    if not environment.keys() & {"OMP_WAIT_POLICY", *BRIEF_SPINNING}:
        environment.update(BRIEF_SPINNING)
    if (cores := usable_cores()) < _visible_cores():
        environment.setdefault("OMP_NUM_THREADS", str(cores))


def usable_cores() -> int:
    """Those of the process's affinity, or its CPU quota if that is less."""
    cores = _visible_cores()
    for group in _groups("cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():  # "max" or -1 for no quota
            # Rounded down: threads that use up a quota all stop until its next period.
            cores = min(cores, max(1, int(words[0]) // int(words[1])))
    return cores


def compute_threads(cores: int) -> int:
    """For PyTorch on a CPU, where the user has named no number of cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(asked)) if asked.isdecimal() and int(asked) else cores


def free_memory() -> int:
    """In bytes. Cached files count as free, since the kernel drops them when it needs the room."""
    free = psutil.virtual_memory().available
    for group in _groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        usage = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if usage and limit and limit[0].isdecimal():
            words = _words(group / "memory.stat")
            counts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            cached = sum(counts.get(f"total_{kind}", counts.get(kind, 0)) for kind in ("active_file", "inactive_file"))
            free = min(free, int(limit[0]) - int(usage[0]) + cached)
    return max(0, int(free))


def _visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _groups(controller: str) -> Iterator[Path]:
    """The process's control group and those above it, of version 1 or 2. A container sees only some of them."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.is_file() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / (controllers and controller) / group for group in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
