"""Run tasks on threads ahead of the caller, and return their results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def run_ahead(
    jobs: Iterable[tuple[T, Sequence[Callable[[], R]]]], threads: int, depth: int
) -> Generator[tuple[T, list[R]], None, None]:
    """Run the tasks of `jobs` on a pool of threads, and yield the results job by job, in order.

    Args:
        jobs: Pairs of a tag, which is passed through unchanged, and that job's tasks. It is read lazily.
        threads: The number of threads.
        depth: How many later jobs may run while the caller uses one job's results.

    Yields:
        A job's tag, and the results of its tasks.
    """
    pool = ThreadPoolExecutor(threads, thread_name_prefix="cbm-images")
    pending: deque[tuple[T, list[Future[R]]]] = deque()

    def wait_for_oldest() -> tuple[T, list[R]]:
        tag, futures = pending.popleft()
        return tag, [future.result() for future in futures]

    try:
        for tag, tasks in jobs:
            pending.append((tag, [pool.submit(task) for task in tasks]))
            if len(pending) > depth:
                yield wait_for_oldest()
        while pending:
            yield wait_for_oldest()
    finally:
        pool.shutdown(cancel_futures=True)
