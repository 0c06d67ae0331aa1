"""Async envs with no worker: the shard is on the envs' loop, behind a channel as a worker's is."""

from __future__ import annotations

import concurrent.futures
import os
import socket
import weakref
from typing import TYPE_CHECKING

import fastenv._core as _core
from fastenv._adapters import asyncio as awaiting
from fastenv._adapters.asyncio import loop
from fastenv._common.errors import WorkerError, summary_of
from fastenv._common.limits import CLOSE_SECONDS
from fastenv._worker import async_envs

if TYPE_CHECKING:
    from fastenv._backends.inline import InlineBackend

_backends: weakref.WeakSet[InlineBackend] = weakref.WeakSet()


class LoopShard:
    def __init__(self, backend: InlineBackend) -> None:
        if loop.is_loops_thread() or awaiting.loop_is_on_main_thread:
            raise ValueError(
                "async envs with workers=0 need the event loop of this process, and the env that "
                "creates them is itself using that; give the inner batch workers=1 or more"
            )
        self._runner = backend.runner
        near_end, far_end = socket.socketpair()
        with near_end, far_end, open(_core.anonymous_file(), "rb") as file:
            self.channel = _core.Channel(False, file.fileno(), near_end.fileno())
            self._served = loop.start(
                self._serve(_core.Channel(True, file.fileno(), far_end.fileno()))
            )
        _backends.add(backend)

    async def _serve(self, channel: _core.Channel) -> None:
        try:
            await async_envs.serve(self._runner, channel)
        finally:
            channel.hang_up()

    def death(self, env_ids: range) -> WorkerError:
        concurrent.futures.wait([self._served], 1.0)
        cause = self._served.exception() if self._served.done() else None
        why = f" after {summary_of(cause)}" if cause else ""
        return WorkerError(f"the envs' event loop stopped serving them{why}", env_ids=env_ids)

    def close(self, timeout: float | None) -> bool:
        """Envs that need longer go on closing, as there is no process to kill."""
        self.channel.hang_up()
        # The garbage collector may close a batch on any thread.
        if not loop.is_loops_thread():
            concurrent.futures.wait([self._served], CLOSE_SECONDS if timeout is None else timeout)
            if timeout is None and self.channel.running()[2] is _core.Activity.IDLE:
                concurrent.futures.wait([self._served])  # No step holds the loop: they are closing.
        if not self._served.done():
            self._served.add_done_callback(lambda _: self._runner.close())
            return False
        self._runner.close()
        return True


def _disown_all() -> None:
    """A forked child has no loop, and the channel's memory is still its parent's."""
    for backend in list(_backends):
        backend.is_closed = backend.is_released = backend.is_foreign = True
        backend.driver.close()


os.register_at_fork(after_in_child=_disown_all)
