"""``fastenv.VectorEnv``, awaited."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

from fastenv._api import vector_env
from fastenv._api.base import Indices, poller_of
from fastenv._api.gymnasium_base import Infos, Seed
from fastenv._common.pickling import copy_if_possible
from fastenv._engine.polling import Poller
from fastenv._snapshot.file import Snapshot
from fastenv.aio._batches import AsyncBatchBase


class VectorEnv(AsyncBatchBase[vector_env.VectorEnv]):
    """``fastenv.VectorEnv``, with the same keywords. Open it with ``await`` or ``async with``.

    A cancelled ``step`` or ``reset`` goes on, and ``step_wait`` or ``reset_wait`` has its outcome.
    """

    def __init__(self, env_fns: Iterable[Callable[[], Any]], **keywords: Any) -> None:
        super().__init__(vector_env.VectorEnv, env_fns, keywords)

    def _poller(self) -> Poller:
        return poller_of(self._blocking)

    async def reset(self, *, seed: Seed = None, options: Infos | None = None) -> tuple[Any, Infos]:
        """As ``fastenv.VectorEnv.reset``. It drops the result of a cancelled step."""
        seed, options = copy_if_possible(seed), copy_if_possible(options)

        async def work() -> tuple[Any, Infos]:
            envs = self._blocking
            return await self._round(lambda: envs.reset_async(seed, options), envs.reset_wait)

        return await self._ask("reset", work)  # type: ignore[no-any-return]

    async def step(self, actions: Any) -> vector_env.Step:
        """As ``fastenv.VectorEnv.step``. It is refused while a cancelled one is unclaimed."""
        actions = copy_if_possible(actions)  # After a cancellation the user may reuse them.

        async def work() -> vector_env.Step:
            envs = self._blocking
            return await self._round(lambda: envs.step_async(actions), envs.step_wait)

        return await self._ask("step", work)  # type: ignore[no-any-return]

    async def reset_wait(self) -> tuple[Any, Infos]:
        """The outcome of a ``reset`` whose wait was cancelled."""
        return await self._resume("reset")  # type: ignore[no-any-return]

    async def step_wait(self) -> vector_env.Step:
        """The outcome of a ``step`` whose wait was cancelled."""
        return await self._resume("step")  # type: ignore[no-any-return]

    async def snapshot(self, indices: Indices = None) -> Snapshot:
        """As ``fastenv.VectorEnv.snapshot``."""
        return await self._call(lambda: self._blocking.snapshot(indices))

    async def restore(
        self, snapshot: Snapshot | str | os.PathLike[str], indices: Indices = None
    ) -> Any:
        """As ``fastenv.VectorEnv.restore``."""
        return await self._call(lambda: self._blocking.restore(snapshot, indices))
