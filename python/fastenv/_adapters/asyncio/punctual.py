"""An event loop whose timers are on time. epoll rounds every wait up to a whole millisecond."""

from __future__ import annotations

import asyncio
import select
import selectors

_SELECTABLE_DESCRIPTORS = 1024


class _Selector(selectors.DefaultSelector):
    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is not None and timeout > 0 and self.fileno() < _SELECTABLE_DESCRIPTORS:
            select.select([self], [], [], timeout)  # It is readable when any that it watches is.
            timeout = 0
        return super().select(timeout)


def punctual_loop() -> asyncio.AbstractEventLoop:
    """A loop that the user's policy has chosen, such as uvloop's, is kept."""
    loop = asyncio.new_event_loop()
    if type(loop) is not asyncio.SelectorEventLoop or not hasattr(select, "epoll"):
        return loop
    loop.close()
    return asyncio.SelectorEventLoop(_Selector())
