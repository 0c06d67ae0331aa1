"""A thread for whatever would block the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from fastenv._common.errors import closed_error

Result = TypeVar("Result")
Function = Callable[[], None]
Outcome = tuple[Any, BaseException | None]

# How often a thread that waits for a hook makes sure that the loop still exists.
_LOOP_CHECK_SECONDS = 1.0

_hook: contextvars.ContextVar[list[Outcome] | None] = contextvars.ContextVar("hook", default=None)


class BlockingThread:
    """Runs functions in order. An executor's stuck thread would keep Python from exiting."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Function | None] = queue.SimpleQueue()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._hook: list[Outcome] | None = None  # Empty until the hook has ended.
        self._due: set[asyncio.Future[Outcome]] = set()
        self._thread = threading.Thread(
            target=_work, args=(self._queue,), name="fastenv.aio", daemon=True
        )
        self.end = weakref.finalize(self, self._queue.put, None)

    async def run(self, function: Callable[[], Result]) -> Result:
        """The function runs to its end even if this is cancelled."""
        return unpacked(await self.start(function))  # type: ignore[no-any-return]

    def start(self, function: Callable[[], Any]) -> asyncio.Future[Outcome]:
        if not self.end.alive:
            raise closed_error()
        loop = self._loop = asyncio.get_running_loop()
        done: asyncio.Future[Outcome] = loop.create_future()

        def work() -> None:
            outcome = outcome_of(function)
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(settle, done, outcome)

        if self._thread.ident is None:
            self._thread.start()
        self._queue.put(work)
        self._due.add(done)
        done.add_done_callback(self._due.discard)
        return done

    def end_waits(self) -> None:
        """The functions themselves cannot be stopped."""
        for done in list(self._due):
            settle(done, (None, closed_error()))

    def is_in_hook(self) -> bool:
        """Whether the current task works for a hook that the thread is waiting for."""
        return self._hook == [] and _hook.get() is self._hook

    def on_loop(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a user's function that the thread calls. It runs on the loop, and may be async."""

        def relay(*args: Any) -> Any:
            return self._ask_loop(function, args)

        relay.__qualname__ = getattr(function, "__qualname__", type(function).__qualname__)
        return relay

    def _ask_loop(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        loop = self._loop
        assert loop is not None
        outcomes: list[Outcome] = []

        async def call() -> None:
            _hook.set(outcomes)
            try:
                result = function(*args)
                outcomes.append((await result if inspect.iscoroutine(result) else result, None))
            except BaseException as error:
                outcomes.append((None, error))
            self._queue.put(lambda: None)

        self._hook = outcomes
        loop.call_soon_threadsafe(lambda: asyncio.run_coroutine_threadsafe(call(), loop))
        # The hook may await calls on the batch, which go into the same queue.
        while not outcomes:
            if loop.is_closed():
                raise RuntimeError("the event loop was closed before a hook had run")
            with contextlib.suppress(queue.Empty):
                if (work := self._queue.get(timeout=_LOOP_CHECK_SECONDS)) is None:
                    self._queue.put(None)
                    raise closed_error()
                work()
        return unpacked(outcomes[0])


def _work(functions: queue.SimpleQueue[Function | None]) -> None:
    while (work := functions.get()) is not None:
        work()
        del work  # It would keep a dropped batch alive.


def settle(future: asyncio.Future[Any], value: Any = None) -> None:
    if not future.done():
        future.set_result(value)


def outcome_of(function: Callable[[], Any]) -> Outcome:
    try:
        return function(), None
    except asyncio.CancelledError as error:  # It would be mistaken for the cancellation of a wait.
        replacement = RuntimeError(f"an env or a hook raised {error!r}")
        replacement.__cause__ = error
        return None, replacement
    except BaseException as error:
        return None, error


def unpacked(outcome: Outcome) -> Any:
    """Errors travel as values, since futures change some kinds and stop the loop at others."""
    result, error = outcome
    if error is not None:
        raise error
    return result
