"""Runs the slow parts of packing as tasks, on one worker or several, and keeps their results for a resume.

How the images are divided into tasks does not depend on the workers. A result is stored under a hash of everything that
determines it, including the size and version of each image's file. So a resume never uses a result that is out of date.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from cbm_core.events import Emit, Notice, Progress, ignore_event
from cbm_core.images.validation import DecodedFile
from cbm_core.machine import usable_cores
from cbm_core.migrations import DATA_VERSION
from cbm_core.storage.files import Location, atomic_write, json_digest
from cbm_core.storage.object_store import REQUESTS_AT_ONCE
from cbm_shards.format.arrow_buffers import read_buffer
from cbm_shards.images.image_checks import IMAGES_PER_TASK, map_images
from cbm_shards.packing.destination import PROGRESS, lock_destination
from cbm_shards.packing.input_images import InputImages

T = TypeVar("T")
Read = Callable[[str], bytes]  # from an image's name to its file's bytes
PROGRESS_VERSION = 1  # part of every task's key
TASK_IMAGES = 2048  # an input that fits into one task is not worth resuming
TASK_BYTES = 128 * 2**20
FAULT = "fault"  # the column of a result that says why an image cannot be used


class Team(Protocol):
    """The workers that pack together, as their leader sees them."""

    @property
    def size(self) -> int:
        """The number of workers, with the leader."""

    def run(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Make up to `size` calls at once, and return their results. The first stays here, and the rest are pickled."""


class TaskContext(NamedTuple):
    """What a task gets from its worker."""

    threads: int
    report: Callable[[int], None] | None = None  # is told how many of the task's items are done

    def map_images(
        self, function: Callable[[DecodedFile], T], names: Sequence[str], read: Read, least_side: int = 0
    ) -> Iterator[T | str]:
        """Yield the result of `function` for each image, or why it cannot be used. See `map_images`."""
        requests = REQUESTS_AT_ONCE if isinstance(read, InputImages) and read.is_in_bucket else 0
        for done, (_, result) in enumerate(map_images(function, names, read, least_side, self.threads, requests), 1):
            if self.report and done % IMAGES_PER_TASK == 0:
                self.report(done)
            yield result


class PackingTask(NamedTuple):
    """A piece of work that any worker can do."""

    compute: Callable[[TaskContext], pa.Table]
    items: int  # such as images, for the progress
    key: str  # from `PackingWork.key`


class PackingWork:
    """The workers and the destination of one `pack`. It is a context manager, which holds the lock once it is taken.

    Args:
        out: The data set's folder. Without it, nothing is stored.
        emit: Receives the progress.
        threads: The cores of each worker. By default, all of this machine's.
        team: The workers, if there are several.
    """

    def __init__(
        self,
        out: Location | None = None,
        emit: Emit = ignore_event,
        threads: int | None = None,
        team: Team | None = None,
    ) -> None:
        self.out = out
        self.emit = emit
        self.threads = threads or usable_cores()
        self.team = team
        self._task_images = TASK_IMAGES
        self._is_locked = False
        self._progress: Location | None = None  # the folder of results, if they are kept
        self._stored: set[str] = set()  # the keys of those that an earlier command has left there
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._exit_stack.__exit__(*error)
        if error[0] and self._progress and self._is_locked:
            self.emit(Notice(f"The finished work is kept in {self.out}. Repeat the command to continue, or delete it."))

    def prepare_for(self, read: Read, images: int, total_bytes: int) -> None:
        """Choose the size of tasks for an input. If it is worth resuming, lock the destination and keep results."""
        self._task_images = max(1, min(TASK_IMAGES, TASK_BYTES * images // max(1, total_bytes)))
        if self.out and isinstance(read, InputImages) and images > self._task_images and not self._is_locked:
            self._progress = self.out / PROGRESS
            self.lock()
            self._stored = {path.name.removesuffix(".parquet") for path in self._progress.glob("*.parquet")}
            if self._stored:
                self.emit(Notice(f"Resuming the work in {self.out}."))

    def lock(self) -> None:
        """Lock the destination until this context ends, unless that is done already."""
        if self.out and not self._is_locked:
            self._exit_stack.enter_context(lock_destination(self.out, resumes=self._progress is not None))
            self._is_locked = True

    def key(self, inputs: object, names: Sequence[str] = (), read: Read | None = None) -> str:
        """Return the key of a task, which the JSON value `inputs` and the images `names` determine."""
        if self._progress is None:
            return ""
        versions = [read.version(name) for name in names] if isinstance(read, InputImages) else None
        return json_digest([PROGRESS_VERSION, DATA_VERSION, inputs, names, versions])

    def forget(self, keys: Iterable[str]) -> None:
        """Delete any stored results with these `keys`."""
        for key in self._stored.intersection(keys):
            self._stored.remove(key)
            if path := self._result_path(key):
                path.unlink(missing_ok=True)

    @property
    def stored_keys(self) -> frozenset[str]:
        """The keys of the results that an earlier command has stored."""
        return frozenset(self._stored)

    def run(self, title: str, tasks: Iterable[PackingTask], total: int) -> Iterator[tuple[int, pa.Table]]:
        """Yield the position and the result of each of `tasks`, in any order. They have `total` items together."""
        done = 0
        waiting: dict[int, PackingTask] = {}

        def report(items: int) -> None:  # the other workers are probably as far as this one
            self.emit(Progress(title, min(done + items * len(waiting), total - 1), total))

        def run_waiting() -> Iterator[tuple[int, pa.Table]]:
            nonlocal done
            report(0)
            calls = [
                partial(
                    _compute, task, TaskContext(self.threads, None if rank else report), self._result_path(task.key)
                )
                for rank, task in enumerate(waiting.values())
            ]
            yield from zip(waiting, self.team.run(calls) if self.team else [calls[0]()], strict=True)
            done += sum(task.items for task in waiting.values())
            waiting.clear()

        for position, task in enumerate(tasks):
            if (result := self.stored_result(task.key)) is not None:
                done += task.items
                yield position, result
            else:
                waiting[position] = task
                if len(waiting) == (self.team.size if self.team else 1):
                    yield from run_waiting()
        if waiting:
            yield from run_waiting()
        self.emit(Progress(title, total, total))

    def run_on_images(
        self, title: str, compute: Callable[[Sequence[str], Read, TaskContext], pa.Table], names: list[str], read: Read
    ) -> Iterator[tuple[int, pa.Table]]:
        """Divide the images `names` among tasks. Yield the position of each task's first image, and its result."""
        size = self._task_images
        parts = (names[start : start + size] for start in range(0, len(names), size))
        tasks = (
            PackingTask(
                partial(compute, part, reader_for(part, read)), len(part), f"read-{self.key(title, part, read)}"
            )
            for part in parts
        )
        return ((position * size, result) for position, result in self.run(title, tasks, len(names)))

    def _result_path(self, key: str) -> Location | None:
        return self._progress and self._progress / f"{key}.parquet"

    def stored_result(self, key: str) -> pa.Table | None:
        """Return the stored result of the task `key`, or None if it is missing or damaged."""
        if key not in self._stored or not (path := self._result_path(key)):
            return None
        try:
            return pq.read_table(pa.BufferReader(read_buffer(path)), page_checksum_verification=True)
        except (pa.ArrowException, OSError):
            return None


def reader_for(names: Sequence[str], read: Read) -> Read:
    """Return `read` for a task on the images `names`, with as little as possible to send to a worker."""
    return read.only(names) if isinstance(read, InputImages) else read


def find_unusable_images(names: list[str], read: Read, work: PackingWork) -> dict[str, str]:
    """Decode the images `names`, whose bytes `read` returns. Return the reason for each one that cannot be used."""
    faults: dict[int, str] = {}
    for start, result in work.run_on_images("checking images", _check_images, names, read):
        faults |= {position: fault for position, fault in enumerate(result[FAULT].to_pylist(), start) if fault}
    return {names[position]: faults[position] for position in sorted(faults)}


def _check_images(names: Sequence[str], read: Read, context: TaskContext) -> pa.Table:
    return pa.table({FAULT: pa.array(context.map_images(lambda _: None, names, read), pa.string())})


def _compute(task: PackingTask, context: TaskContext, path: Location | None) -> pa.Table:
    """Run `task`, and store its result at any `path`. One with a fault is not stored, since a read error may pass."""
    result = task.compute(context)
    if path and (FAULT not in result.column_names or result[FAULT].null_count == len(result)):
        with atomic_write(path) as scratch:
            pq.write_table(result, os.fspath(scratch), write_page_checksum=True, use_dictionary=False)
    return result
