"""Makes sure that a cluster's workers see the folders that its driver sees."""

import socket
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from cbm_core.errors import UserError
from cbm_core.ranks import Worker
from cbm_core.storage.files import Location
from cbm_core.storage.locks import check_lock_is_visible, check_locks_work, locked
from cbm_distributed.launch.resources import is_on_cluster
from cbm_shards.format.manifest import MANIFEST

T = TypeVar("T")
MARK_PREFIX = ".seen-"
SECONDS_TO_APPEAR = 5  # a network file system caches what it has not seen


@contextmanager
def storage_markers(data: Location | None, *written: Location) -> Iterator[list[Path]]:
    """Put a locked marker file in each `written` folder, and yield the paths that every worker must be able to see.

    The paths include the manifest of `data`, since a worker's own copy of the data would do. A folder that is written
    must be the very same one, which only a new file proves. Buckets need no marker.
    """
    for folder in written:
        check_locks_work(folder)
    folders = [folder for folder in written if isinstance(folder, Path) and is_on_cluster()]
    marks = [folder / f"{MARK_PREFIX}{uuid.uuid4().hex[:8]}" for folder in folders]
    with ExitStack() as stack:
        for mark in marks:
            stack.callback(mark.unlink, missing_ok=True)
            stack.enter_context(locked(mark))  # workers must see the lock too
        yield [*marks, *([data / MANIFEST] if isinstance(data, Path) else [])]


def check_markers(marks: Sequence[Path], shown: Path | None = None) -> None:
    """Raise UserError unless this node sees all `marks` and their locks. The message names the folder `shown`."""
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while unseen := [mark for mark in marks if not mark.exists()]:
        if time.monotonic() > deadline:
            raise UserError(
                f"{shown or unseen[0].parent} is local to the node that started the job: "
                f"{socket.gethostname()} cannot see it. "
                "Use an s3:// or gs:// URL, or a folder that every node mounts at that path."
            )
        time.sleep(0.5)
    for mark in marks:
        if mark.name.startswith(MARK_PREFIX):
            check_lock_is_visible(mark)


def run_after_checking_markers(marks: Sequence[Path], job: Callable[[Worker], T], worker: Worker) -> T:
    """Run `job` on `worker` and return its result, once every rank has seen the files `marks`."""
    check_markers(marks)
    worker.ranks.barrier()  # no rank may write anything until all have passed the check
    return job(worker)
