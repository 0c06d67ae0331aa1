"""Ordinary code that is suspended, with its whole stack, while a coroutine that it called waits.

So wrappers and the C++ loop need no async versions.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

import greenlet

from fastenv._common import global_streams


def _nothing() -> None:
    return


class Fiber(greenlet.greenlet):
    """A stack of its own, on which one task can run functions, one after another."""

    _DONE = object()

    def __init__(
        self, on_resume: Callable[[], None] = _nothing, on_pause: Callable[[], None] = _nothing
    ) -> None:
        super().__init__()
        self.gr_context = greenlet.getcurrent().gr_context  # The task's context variables.
        self.awaited: Coroutine[Any, Any, Any] | None = None
        self._on_resume, self._on_pause = on_resume, on_pause
        self._result: Any = None

    def run(self, function: Callable[[], Any] | None) -> None:
        assert self.parent is not None
        while function is not None:
            self._result, function = function(), None
            function = self.parent.switch(self._DONE)

    @types.coroutine
    def call(self, function: Callable[[], Any]) -> Generator[Any, Any, Any]:
        """Passes on to the task whatever the function's coroutines wait for."""
        enter: Callable[[Any], Any] = self.switch
        value: Any = function
        while True:
            self._on_resume()
            signal = enter(value)
            self._on_pause()
            if signal is self._DONE:
                result, self._result = self._result, None
                return result
            try:
                enter, value = self.switch, (yield signal)
            except BaseException as error:
                enter, value = self.throw, error

    def end(self) -> None:
        if self:
            self.switch(None)

    def drive(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Runs a coroutine to its end. Only code on this fiber may ask."""
        assert self.parent is not None
        enter: Callable[[Any], Any] = coroutine.send
        value: Any = None
        while True:
            try:
                signal = enter(value)
            except StopIteration as stop:
                return stop.value
            self.awaited = coroutine
            streams = global_streams.suspend()
            try:
                enter, value = coroutine.send, self.parent.switch(signal)
            except BaseException as error:
                enter, value = coroutine.throw, error
            global_streams.resume(streams)
            self.awaited = None


def current_fiber() -> Fiber | None:
    current = greenlet.getcurrent()
    return current if isinstance(current, Fiber) else None
