"""Envs whose methods are coroutines, and which tests can hold up."""

import asyncio
import os
from functools import partial

from rigs import Clock

WAIT_FOR_EVER, WAIT_FOR_RELEASE, MEET, BE_CANCELLED = 20, 21, 22, 23


class AsyncClock(Clock):
    """A Clock that lets other envs run in each call. Some actions make it wait longer."""

    guests = 0

    async def reset(self, *, seed=None, options=None):
        await asyncio.sleep(0)
        return super().reset(seed=seed, options=options)

    async def step(self, action):
        for _ in range(3 - self.env_id % 3):  # So that envs finish out of order.
            await asyncio.sleep(0)
        if action == WAIT_FOR_EVER:
            await asyncio.Event().wait()
        elif action == WAIT_FOR_RELEASE:
            await until(lambda: os.path.exists(f"{self.log}.release"))
        elif action == MEET:
            AsyncClock.guests += 1
            await until(lambda: AsyncClock.guests % 3 == 0)
        elif action == BE_CANCELLED:
            raise asyncio.CancelledError
        return super().step(action)

    async def double(self, number):
        await asyncio.sleep(0)
        return 2 * number + self.env_id

    async def close(self):
        await asyncio.sleep(0)
        super().close()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def async_clocks(count, **keywords):
    return [
        partial(AsyncClock, env_id, **{"length": 3 + env_id} | keywords) for env_id in range(count)
    ]
