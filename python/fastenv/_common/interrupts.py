"""Keeping Ctrl-C out of work that must not be left half done."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class _Deferral:
    """A SIGINT handler that holds back the first signal."""

    def __init__(self, handler: Callable[..., object]) -> None:
        self.handler = handler
        self.caught: list[tuple[Any, ...]] = []
        # Another signal's handler may raise just before this one would be removed.
        self.is_over = False

    def __call__(self, *arguments: Any) -> None:
        if self.is_over:
            self.handler(*arguments)
        elif self.caught:
            self.handler(*self.caught.pop())
        else:
            self.caught.append(arguments)


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Ctrl-C takes effect as the outermost block ends, or at once if it is pressed again."""
    handler = signal.getsignal(signal.SIGINT)
    if isinstance(handler, _Deferral) and handler.is_over:
        handler = handler.handler
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and callable(handler)) or isinstance(handler, _Deferral):
        yield
        return
    deferral = _Deferral(handler)
    try:
        signal.signal(signal.SIGINT, deferral)
        yield
    finally:
        deferral.is_over = True
        signal.signal(signal.SIGINT, handler)
        if deferral.caught:
            handler(*deferral.caught[0])
