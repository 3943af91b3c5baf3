"""Gathers the requests that are waiting into batches. None waits for company, so a lone one is answered at once."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

import torch

Job = TypeVar("Job")
Answer = TypeVar("Answer")
# Batches at once. One's Python then overlaps the other's forward pass, and on a CPU a thread that loses its core to
# the server stalls only half of the others.
LANES = 2


class Batcher(Generic[Job, Answer]):
    def __init__(self, work: Callable[[Sequence[Job]], Sequence[Answer]], size: int, threads: int) -> None:
        """`work` runs off the event loop, with all of PyTorch's `threads` while it is alone and else its share."""
        self._work, self._size, self._threads, self._pool = work, size, threads, ThreadPoolExecutor(LANES, "model")
        self._waiting: deque[tuple[Job, asyncio.Future[Answer]]] = deque()
        self._lanes: set[asyncio.Task[None]] = set()

    async def run(self, jobs: Sequence[Job]) -> list[Answer]:
        futures: list[asyncio.Future[Answer]] = [asyncio.get_running_loop().create_future() for _ in jobs]
        self._waiting += zip(jobs, futures, strict=True)
        while len(self._lanes) < LANES:
            self._lanes.add(asyncio.create_task(self._drain()))
        return await asyncio.gather(*futures)

    async def _drain(self) -> None:
        while self._waiting:
            batch = [self._waiting.popleft() for _ in range(min(self._size, len(self._waiting)))]
            await asyncio.sleep(0)  # a lane that finds nothing to do ends meanwhile
            threads = max(1, self._threads // len(self._lanes))
            done = asyncio.get_running_loop().run_in_executor(self._pool, self._on, threads, [job for job, _ in batch])
            await asyncio.wait([done])
            for n, (_, future) in enumerate(batch):
                if future.cancelled():
                    continue
                if error := done.exception():  # such as for want of memory. Later batches may well work
                    future.set_exception(error)
                else:
                    future.set_result(done.result()[n])
        self._lanes.discard(asyncio.current_task())

    def _on(self, threads: int, jobs: Sequence[Job]) -> Sequence[Answer]:
        if torch.get_num_threads() != threads:  # each thread has its own number, and setting it empties a cache
            torch.set_num_threads(threads)
        return self._work(jobs)
