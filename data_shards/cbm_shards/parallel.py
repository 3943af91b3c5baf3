"""Runs tasks ahead on threads, and returns their results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def run_ahead(
    jobs: Iterable[tuple[T, Sequence[Callable[[], R]]]], threads: int, depth: int
) -> Generator[tuple[T, list[R]], None, None]:
    """Yield each job's tag with its tasks' results, while the next `depth` jobs are under way."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="cbm-images")
    pending: deque[tuple[T, list[Future[R]]]] = deque()

    def oldest() -> tuple[T, list[R]]:
        tag, futures = pending.popleft()
        return tag, [future.result() for future in futures]

    try:
        for tag, tasks in jobs:
            pending.append((tag, [pool.submit(task) for task in tasks]))
            if len(pending) > depth:
                yield oldest()
        while pending:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)
