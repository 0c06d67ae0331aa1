"""The main process's handle on one actor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from fastenv._backends.ray.node_actor import FastenvNode
from fastenv._common.errors import EnvTimeoutError, WorkerError, summary_of

# An exchange, a post, and questions to the supervisor must not wait for one another.
_THREADS = 4


@functools.cache
def _actor_class() -> Any:
    return ray.remote(FastenvNode)


def session() -> object:
    """What changes when Ray is shut down, even if it is then connected again."""
    return ray.is_initialized() and ray.get_runtime_context().get_worker_id()


class Actor:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.node = "an unknown node"
        self.loss: str | None = None  # Why it is of no more use.
        self._session = session()
        self._is_killed = False
        self._handle = (
            _actor_class()
            .options(max_concurrency=_THREADS, max_restarts=0, enable_task_events=False, **options)
            .remote()
        )

    def submit(self, method: str, *arguments: Any) -> Any:
        # Unconnected, Ray would start a cluster of its own.
        if session() != self._session:
            raise ConnectionError("Ray was shut down while the batch was open")
        return getattr(self._handle, method).remote(*arguments)

    def ask(self, method: str, *arguments: Any, timeout: float | None) -> Any:
        """Raises ``WorkerError`` if the actor is lost, which includes being too late."""
        if self.loss is None:
            try:
                return self.answer(self.submit(method, *arguments), timeout)
            except ConnectionError as error:
                self.note_loss(error)
        raise self._error()

    def answer(self, reference: Any, timeout: float | None) -> Any:
        try:
            return ray.get(reference, timeout=timeout)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if cause is not error and isinstance(cause, (WorkerError, EnvTimeoutError, OSError)):
                raise cause from None  # As when a worker cannot start on this machine.
            is_late = isinstance(error, GetTimeoutError)
            self.note_loss(TimeoutError(f"no answer in {timeout:g} s") if is_late else error)
            raise self._error() from error

    def _error(self) -> WorkerError:
        return WorkerError(f"the Ray actor on {self.node} failed with {self.loss}")

    def note_loss(self, error: Exception) -> None:
        self.loss = self.loss or summary_of(error)

    def kill(self) -> None:
        """Frees its resources. Its supervisor then ends whatever is left on the node."""
        self.loss = self.loss or "it was ended"
        if not self._is_killed and session() == self._session:
            with contextlib.suppress(RayError):
                ray.kill(self._handle)
        self._is_killed = True
