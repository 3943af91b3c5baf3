"""Gathers the requests that are waiting into batches. It never waits for more, so a lone request starts at once."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

import torch

Job = TypeVar("Job")
Result = TypeVar("Result")
# How many batches run at once. With two, the Python code of one overlaps the forward pass of the other. And on a CPU, a
# thread that loses its core to the server stalls only half of the other threads.
LANES = 2


class Batcher(Generic[Job, Result]):
    """Runs the jobs of concurrent callers in shared batches, on threads outside the event loop."""

    def __init__(self, work: Callable[[Sequence[Job]], Sequence[Result]], size: int, threads: int) -> None:
        """Create a batcher.

        Args:
            work: Returns a result for each job of a batch.
            size: The most jobs in a batch.
            threads: How many threads PyTorch may use. Batches that run at the same time share them.
        """
        self._work = work
        self._size = size
        self._threads = threads
        self._pool = ThreadPoolExecutor(LANES, "model")
        self._waiting: deque[tuple[Job, asyncio.Future[Result]]] = deque()
        self._lanes: set[asyncio.Task[None]] = set()

    async def run(self, jobs: Sequence[Job]) -> list[Result]:
        """Queue the `jobs`, and return their results in order. Raises the error of a batch that fails."""
        futures: list[asyncio.Future[Result]] = [asyncio.get_running_loop().create_future() for _ in jobs]
        self._waiting += zip(jobs, futures, strict=True)
        while len(self._lanes) < LANES:
            self._lanes.add(asyncio.create_task(self._run_lane()))
        return await asyncio.gather(*futures)

    async def _run_lane(self) -> None:
        """Run one batch after another, until no job is waiting."""
        while self._waiting:
            batch = [self._waiting.popleft() for _ in range(min(self._size, len(self._waiting)))]
            await asyncio.sleep(0)  # lets a lane with nothing to do end, so that this one gets its threads
            threads = max(1, self._threads // len(self._lanes))
            jobs = [job for job, _ in batch]
            done = asyncio.get_running_loop().run_in_executor(self._pool, self._run_batch, threads, jobs)
            await asyncio.wait([done])
            for position, (_, future) in enumerate(batch):
                if future.cancelled():
                    continue
                if error := done.exception():  # such as running out of memory. Later batches may still work
                    future.set_exception(error)
                else:
                    future.set_result(done.result()[position])
        self._lanes.discard(asyncio.current_task())

    def _run_batch(self, threads: int, jobs: Sequence[Job]) -> Sequence[Result]:
        """Do the work for one batch, with this many of PyTorch's threads."""
        if torch.get_num_threads() != threads:  # the number is set for each calling thread, and empties a cache
            torch.set_num_threads(threads)
        return self._work(jobs)
