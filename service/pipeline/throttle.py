"""A limit on the time that requests other than scoring take of a worker."""

import asyncio
from time import perf_counter

_MAX_TIME_FRACTION = 0.25
_MAX_PAUSE_SECONDS = 0.25


class Throttle:
    """Runs its `async with` blocks one at a time, and pauses after each in proportion to its time."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._started_at = 0.0

    async def __aenter__(self) -> None:
        await self._lock.acquire()
        self._started_at = perf_counter()

    async def __aexit__(self, *_error: object) -> None:
        pause_seconds = (perf_counter() - self._started_at) * (1 / _MAX_TIME_FRACTION - 1)
        loop = asyncio.get_running_loop()
        loop.call_later(min(pause_seconds, _MAX_PAUSE_SECONDS), self._lock.release)
