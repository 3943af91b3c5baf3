"""Lets the server's requests take turns for an amount of memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class MemoryBudget:
    """Bytes that tasks reserve in the order of their arrival, so that a large one does not wait for ever."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._free = total
        self._turn = asyncio.Lock()
        self._was_released = asyncio.Event()

    @asynccontextmanager
    async def reserved(self, size: int) -> AsyncIterator[None]:
        """Wait until `size` bytes are free, and hold them during the block. More than the total runs alone."""
        size = min(size, self._total)
        async with self._turn:
            while size > self._free:
                self._was_released.clear()
                await self._was_released.wait()
            self._free -= size
        try:
            yield
        finally:
            self._free += size
            self._was_released.set()
