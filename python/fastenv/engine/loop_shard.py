"""Async envs with no worker: the shard is on the envs' loop, behind a channel as a worker's is."""

from __future__ import annotations

import concurrent.futures
import os
import socket
import weakref
from typing import TYPE_CHECKING

from fastenv import _core, awaiting
from fastenv.awaiting import loop
from fastenv.errors import WorkerError, summary_of
from fastenv.shards import overlap

if TYPE_CHECKING:
    from fastenv.engine.fleet import LocalFleet

_fleets: weakref.WeakSet[LocalFleet] = weakref.WeakSet()


class LoopShard:
    def __init__(self, fleet: LocalFleet) -> None:
        if loop.is_loops_thread() or awaiting.loop_is_on_main_thread:
            raise ValueError(
                "async envs with workers=0 need the event loop of this process, and the env that "
                "creates them is itself using that; give the inner batch workers=1 or more"
            )
        self._host = fleet.host
        near_end, far_end = socket.socketpair()
        with near_end, far_end, open(_core.anonymous_file(), "rb") as file:
            self.channel = _core.Channel(False, file.fileno(), near_end.fileno())
            self._served = loop.start(
                self._serve(_core.Channel(True, file.fileno(), far_end.fileno()))
            )
        _fleets.add(fleet)

    async def _serve(self, channel: _core.Channel) -> None:
        try:
            await overlap.serve(self._host, channel)
        finally:
            channel.hang_up()

    def loss(self, env_ids: range) -> WorkerError:
        concurrent.futures.wait([self._served], 1.0)
        cause = self._served.exception() if self._served.done() else None
        why = f" after {summary_of(cause)}" if cause else ""
        return WorkerError(f"the envs' event loop stopped serving them{why}", env_ids=env_ids)

    def close(self, timeout: float) -> bool:
        """Envs that need longer go on closing, as there is no process to kill."""
        self.channel.hang_up()
        # The garbage collector may close a batch on any thread.
        concurrent.futures.wait([self._served], 0 if loop.is_loops_thread() else timeout)
        if not self._served.done():
            self._served.add_done_callback(lambda _: self._host.close())
            return False
        self._host.close()
        return True


def _disown_all() -> None:
    """A forked child has no loop, and the channel's memory is still its parent's."""
    for fleet in list(_fleets):
        fleet.is_closed = fleet.has_let_go = fleet.is_foreign = True
        fleet.driver.close()


os.register_at_fork(after_in_child=_disown_all)
