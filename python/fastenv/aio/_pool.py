"""The first-ready face, awaited."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from fastenv._api import pool
from fastenv._api.base import Indices
from fastenv._api.gymnasium_base import Infos, Seed
from fastenv._backends.base import SLICE_SECONDS
from fastenv._common.batch import Batch
from fastenv._common.errors import WaitTimeoutError
from fastenv._common.pickling import copy_if_possible
from fastenv.aio._batches import AsyncBatchBase
from fastenv.aio._blocking_thread import Outcome, unpacked


class Pool(AsyncBatchBase[pool.Pool]):
    """``fastenv.Pool``, with the same keywords. Open it with ``await`` or ``async with``.

    Any number of tasks may use it. A cancelled ``recv`` takes nothing. A cancelled ``send`` or
    ``reset`` goes on, and if it fails the next ``recv`` raises its error.
    """

    def __init__(self, env_fns: Iterable[Callable[[], Any]], **keywords: Any) -> None:
        super().__init__(pool.Pool, env_fns, keywords)
        self._receivers: list[object] = []  # Only the first looks at the envs.
        self._errors: deque[BaseException] = deque()
        self._next_checkup = 0.0

    async def start(self, seed: Seed = None, options: Infos | None = None) -> None:
        seed, options = copy_if_possible(seed), copy_if_possible(options)
        await self._post("reset", lambda: self._blocking.start(seed, options))

    async def reset(
        self, env_ids: Indices, seed: Seed = None, options: Infos | None = None
    ) -> None:
        env_ids, seed, options = map(copy_if_possible, (env_ids, seed, options))
        await self._post("reset", lambda: self._blocking.reset(env_ids, seed, options))

    async def send(self, actions: Any, env_ids: Indices) -> None:
        if self._opened is None or self._errands or not self._is_plain():
            actions, env_ids = copy_if_possible(actions), copy_if_possible(env_ids)
            await self._post("send", lambda: self._blocking.send(actions, env_ids))
            return
        self._require_open()
        self._watch.wake()
        self._opened.send(actions, env_ids)

    async def _post(self, name: str, function: Callable[[], None]) -> None:
        self._refuse_in_hook(name)
        errand = self._begin(partial(self._blocking_thread.run, function))
        try:
            outcome = await asyncio.shield(errand)
        except asyncio.CancelledError:
            if errand.done():
                self._keep_error(errand)
            else:
                errand.add_done_callback(self._keep_error)
            raise
        unpacked(outcome)

    def _keep_error(self, errand: asyncio.Task[Outcome]) -> None:
        if not errand.cancelled() and (error := errand.result()[1]) is not None:
            self._errors.append(error)

    async def recv(self, n: int | None = None, timeout: float | None = None) -> Batch:
        """As the blocking form, but it also waits for envs that another task has yet to step."""
        self._refuse_in_hook("recv")
        if self._opened is None:
            await self._post("recv", lambda: None)
        await asyncio.sleep(0)  # A loop that always finds results must still let other tasks run.
        count = self._blocking._checked_count(n, timeout)
        loop = asyncio.get_running_loop()
        deadline = math.inf if timeout is None else loop.time() + timeout
        self._receivers.append(ticket := object())
        # It follows these, and then looks between errands, so that busy tasks cannot starve it.
        ahead = self._errands[-1:]
        has_arrived = False  # Results that only await their hooks are not late.
        try:
            while True:
                self._require_open()
                descriptors: list[int] | None = []
                until = deadline
                is_behind = self._is_working or (ahead and ahead[0] in self._errands)
                if self._receivers[0] is ticket and not is_behind:
                    if self._errors:
                        raise self._errors.popleft()
                    asked = len(self._errands)
                    if self._has_ready(count or 1, is_timed=timeout is not None):
                        return self._blocking._take(count)
                    ahead = self._errands[asked:]
                    has_arrived = self._blocking._engine.stream.ready_rows() >= (count or 1)
                    if not self._errands:
                        descriptors, until = self._to_await(), min(deadline, self._checkup_time())
                if has_arrived:
                    until = math.inf
                elif loop.time() >= deadline:
                    raise WaitTimeoutError(
                        f"fewer than {count or 1} envs were ready within {timeout} s; "
                        "nothing is lost, so call recv() again"
                    )
                if descriptors is None:
                    await asyncio.sleep(0)
                else:
                    await self._watch.sleep(descriptors, None if until == math.inf else until)
        finally:
            self._receivers.remove(ticket)
            if self._receivers:
                self._watch.wake()

    def _has_ready(self, rows: int, *, is_timed: bool) -> bool:
        """Takes in what has come. Whatever the engine must attend to becomes an errand."""
        engine, now = self._blocking._engine, asyncio.get_running_loop().time()
        stream, backend = engine.stream, engine.backend
        if backend.fatal_error is None and stream.coming_rows() < rows:
            is_alone = not is_timed and len(asyncio.all_tasks()) == 1
            if is_alone or rows > self._blocking.num_envs:
                engine.require_coming(rows)
        is_short = stream.ready_rows() < rows
        has_work = is_short and backend.works_in_waits and stream.busy_lanes()
        if is_short and not has_work:
            stream.wait_for(rows, 0)
        is_due = now >= self._checkup_time()
        has_error = backend.fatal_error or stream.has_events() or stream.held_envs()
        if has_work or is_due or has_error:
            errand = self._begin(partial(self._attend, rows))
            errand.add_done_callback(self._keep_error)
        return not has_error and stream.ready_rows() >= rows

    async def _attend(self, rows: int) -> None:
        engine = self._blocking._engine

        def attend() -> None:
            with engine.turn("recv"):
                engine.ensure_idle("recv")
                engine.stream.wait_for(rows, 0)
                engine.attend()

        try:
            await self._blocking_thread.run(attend)
        finally:
            self._next_checkup = asyncio.get_running_loop().time() + SLICE_SECONDS

    def _checkup_time(self) -> float:
        engine = self._blocking._engine
        is_watched = engine.has_deadlines and engine.driver.busy_lanes()
        return self._next_checkup if is_watched else math.inf

    def _to_await(self) -> list[int] | None:
        """None means that something has come meanwhile."""
        stream = self._blocking._engine.stream
        if stream.coming_rows() == stream.ready_rows():
            return []
        return stream.descriptors_to_await() or None
