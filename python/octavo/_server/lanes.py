"""Threads for work that would pause the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")


class Lane:
    """Work waits in its caller, and not in the pool's queue, which would keep it after a cancel."""

    def __init__(self, name: str, threads: int, queued: int = 0) -> None:
        """Up to `queued` pieces do wait in the pool, so that quick ones run back to back."""
        self._pool = ThreadPoolExecutor(threads, f"octavo-{name}")
        self._room = asyncio.Semaphore(threads + queued)

    async def run(self, work: Callable[[], _T]) -> _T:
        loop = asyncio.get_running_loop()
        await self._room.acquire()
        future = self._pool.submit(work)
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(self._room.release))
        return await asyncio.wrap_future(future)
