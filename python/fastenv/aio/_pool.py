"""``fastenv.Pool``, awaited."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from fastenv._api import pool
from fastenv._api.base import Indices, poller_of
from fastenv._api.gymnasium_base import Infos, Seed
from fastenv._backends.base import SLICE_SECONDS
from fastenv._common.batch import Batch
from fastenv._common.errors import WaitTimeoutError
from fastenv._common.pickling import copy_if_possible
from fastenv._engine.polling import PoolPoller, Status
from fastenv.aio._batches import AsyncBatchBase
from fastenv.aio._blocking_thread import Outcome, unpacked


class Pool(AsyncBatchBase[pool.Pool]):
    """``fastenv.Pool``, with the same keywords. Open it with ``await`` or ``async with``.

    Any number of tasks may use it. A cancelled ``recv`` takes nothing. A cancelled ``send`` or
    ``reset`` goes on, and if it fails the next ``recv`` raises its error. Results that have arrived
    wait for their hooks, even past the timeout of a ``recv``.
    """

    def __init__(self, env_fns: Iterable[Callable[[], Any]], **keywords: Any) -> None:
        super().__init__(pool.Pool, env_fns, keywords)
        self._receivers: list[object] = []  # Only the first looks at the envs.
        self._errors: deque[BaseException] = deque()
        self._next_deadline_check = 0.0

    def _poller(self) -> PoolPoller:
        return poller_of(self._blocking)

    async def start(self, seed: Seed = None, options: Infos | None = None) -> None:
        """As ``fastenv.Pool.start``."""
        seed, options = copy_if_possible(seed), copy_if_possible(options)
        await self._post("reset", lambda: self._blocking.start(seed, options))

    async def reset(
        self, env_ids: Indices, seed: Seed = None, options: Infos | None = None
    ) -> None:
        """As ``fastenv.Pool.reset``."""
        env_ids, seed, options = map(copy_if_possible, (env_ids, seed, options))
        await self._post("reset", lambda: self._blocking.reset(env_ids, seed, options))

    async def send(self, actions: Any, env_ids: Indices) -> None:
        """As ``fastenv.Pool.send``."""
        if self._opened is None or self._jobs or self._poller().submit_may_block():
            actions, env_ids = copy_if_possible(actions), copy_if_possible(env_ids)
            await self._post("send", lambda: self._blocking.send(actions, env_ids))
            return
        self._require_open()
        self._watch.wake()
        self._opened.send(actions, env_ids)

    async def _post(self, name: str, function: Callable[[], None]) -> None:
        self._refuse_in_hook(name)
        job = self._begin(partial(self._blocking_thread.run, function))
        try:
            outcome = await asyncio.shield(job)
        except asyncio.CancelledError:
            if job.done():
                self._keep_error(job)
            else:
                job.add_done_callback(self._keep_error)
            raise
        unpacked(outcome)

    def _keep_error(self, job: asyncio.Task[Outcome]) -> None:
        if not job.cancelled() and (error := job.result()[1]) is not None:
            self._errors.append(error)

    async def recv(self, n: int | None = None, timeout: float | None = None) -> Batch:
        """As the blocking form, but it also waits for envs that another task has yet to step."""
        self._refuse_in_hook("recv")
        if self._opened is None:
            await self._post("recv", lambda: None)
        await asyncio.sleep(0)  # A loop that always finds results must still let other tasks run.
        count, poller = pool.checked_recv_count(n, timeout), self._poller()
        if (count or 1) > self._blocking.num_envs:
            poller.require_coming(count or 1)
        loop = asyncio.get_running_loop()
        deadline = math.inf if timeout is None else loop.time() + timeout
        self._receivers.append(ticket := object())
        # It follows these, and then looks between jobs, so that busy tasks cannot starve it.
        ahead = self._jobs[-1:]
        has_arrived = False  # Results that only await their hooks are not late.
        try:
            while True:
                self._require_open()
                descriptors: list[int] | None = []
                until = deadline
                is_behind = self._is_working or (ahead and ahead[0] in self._jobs)
                if self._receivers[0] is ticket and not is_behind:
                    if self._errors:
                        raise self._errors.popleft()
                    asked = len(self._jobs)
                    if self._has_ready(count or 1):
                        return poller.collect(count)
                    ahead = self._jobs[asked:]
                    has_arrived = poller.ready_rows() >= (count or 1)
                    if not self._jobs:
                        descriptors, until = (
                            self._to_await(),
                            min(deadline, self._deadline_check_time()),
                        )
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

    def _has_ready(self, rows: int) -> bool:
        """Takes in what has come. Whatever the engine must attend to becomes a job."""
        status = self._poller().poll_rows(rows)
        is_due = asyncio.get_running_loop().time() >= self._deadline_check_time()
        if status is Status.NEEDS_ATTENTION or is_due:
            job = self._begin(partial(self._attend, rows))
            job.add_done_callback(self._keep_error)
        return status is Status.READY

    async def _attend(self, rows: int) -> None:
        try:
            await self._blocking_thread.run(partial(self._poller().attend, rows))
        finally:
            self._next_deadline_check = asyncio.get_running_loop().time() + SLICE_SECONDS

    def _deadline_check_time(self) -> float:
        poller = self._poller()
        is_watched = poller.has_deadlines and poller.coming_rows() > poller.ready_rows()
        return self._next_deadline_check if is_watched else math.inf

    def _to_await(self) -> list[int] | None:
        """None means that something has come meanwhile."""
        poller = self._poller()
        return [] if poller.coming_rows() == poller.ready_rows() else poller.descriptors() or None
