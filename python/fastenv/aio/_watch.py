"""Sleeping until a doorbell rings, or another task changes something."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from fastenv.aio._blocking_thread import settle


class Watch:
    def __init__(self) -> None:
        self._sleepers: list[asyncio.Future[None]] = []
        self._watched: list[tuple[asyncio.AbstractEventLoop, int]] = []

    async def sleep(self, descriptors: Sequence[int] = (), until: float | None = None) -> None:
        """``until`` is on the loop's clock. Only one sleeper at a time may have descriptors."""
        loop = asyncio.get_running_loop()
        sleeper = loop.create_future()
        self._sleepers.append(sleeper)
        timer = None if until is None else loop.call_at(until, settle, sleeper)
        try:
            for descriptor in descriptors:
                loop.add_reader(descriptor, settle, sleeper)
                self._watched.append((loop, descriptor))
            await sleeper
        finally:
            self._sleepers.remove(sleeper)
            if timer is not None:
                timer.cancel()
            if descriptors:
                self._remove_readers()

    def wake(self) -> None:
        """Also frees the descriptors, which whoever uses the engine next may close."""
        self._remove_readers()
        for sleeper in self._sleepers:
            settle(sleeper)

    def _remove_readers(self) -> None:
        while self._watched:
            loop, descriptor = self._watched.pop()
            loop.remove_reader(descriptor)
