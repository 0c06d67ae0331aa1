"""The main process's handle on a worker that runs beside an actor."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import fastenv._core as _core
from fastenv._backends.process.supervisor_client import Ending
from fastenv._backends.ray.actors import Actor
from fastenv._backends.ray.node_actor import Culprit
from fastenv._backends.ray.relay_thread import RelayThread
from fastenv._common.errors import WorkerError

# More than an actor itself waits for its supervisor.
_ANSWER_SECONDS = 15.0


@dataclass
class RemoteWorker:
    pid: int
    channel: _core.Channel
    actor: Actor
    relay: RelayThread

    @property
    def name(self) -> str:
        return f"pid {self.pid} on {self.actor.node}"

    def end(self, *, is_stuck: bool) -> Ending:
        self.relay.disconnect(self.actor, self.pid)
        if (answer := self._ask("end", is_stuck)) is None:
            return Ending(None, f"Ray says: {self.actor.loss}", "was lost with its Ray actor")
        ending: Ending = answer[0]
        self._blame(answer[1])
        return ending

    def is_stuck_at(self, ticket: int) -> bool:
        culprit = self._ask("find_stall", ticket)
        self._blame(culprit)
        return culprit is not None

    def _blame(self, culprit: Culprit | None) -> None:
        if culprit is not None:
            self.relay.disconnect(self.actor, self.pid)  # Or a late report could undo it.
            self.channel.set_progress(0, culprit[0], _core.Activity(culprit[1]))

    def retire(self, grace: float) -> None:
        self.relay.disconnect(self.actor, self.pid)
        self._ask("retire", grace)

    def resident_bytes(self) -> int:
        return self._ask("resident_bytes") or 0

    def _ask(self, method: str, *arguments: Any) -> Any:
        with contextlib.suppress(WorkerError):
            return self.actor.ask(method, self.pid, *arguments, timeout=_ANSWER_SECONDS)
        self.relay.drop(self.actor)
        self.actor.kill()
        return None
