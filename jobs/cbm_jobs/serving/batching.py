"""Gathers the requests that are waiting into one batch. None waits for company, so a lone one is answered at once."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

Job = TypeVar("Job")
Answer = TypeVar("Answer")


class Batcher(Generic[Job, Answer]):
    def __init__(self, work: Callable[[Sequence[Job]], Sequence[Answer]], size: int) -> None:
        """`work` runs on one thread of its own, so that the server goes on accepting and answering."""
        self._work, self._size, self._thread = work, size, ThreadPoolExecutor(1, "model")
        self._waiting: deque[tuple[Job, asyncio.Future[Answer]]] = deque()
        self._running: asyncio.Task[None] | None = None

    async def run(self, jobs: Sequence[Job]) -> list[Answer]:
        futures: list[asyncio.Future[Answer]] = [asyncio.get_running_loop().create_future() for _ in jobs]
        self._waiting += zip(jobs, futures, strict=True)
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._drain())
        return await asyncio.gather(*futures)

    async def _drain(self) -> None:
        while self._waiting:
            batch = [self._waiting.popleft() for _ in range(min(self._size, len(self._waiting)))]
            done = asyncio.get_running_loop().run_in_executor(self._thread, self._work, [job for job, _ in batch])
            await asyncio.wait([done])
            for n, (_, future) in enumerate(batch):
                if future.cancelled():
                    continue
                if error := done.exception():  # such as for want of memory. Later batches may well work
                    future.set_exception(error)
                else:
                    future.set_result(done.result()[n])
