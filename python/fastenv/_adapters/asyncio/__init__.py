"""Waiting for an env's coroutines in ordinary code. asyncio and greenlet load at the first one."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any

import numpy as np

# Set in a worker, whose main thread runs the loop: that is where its envs were built.
loop_is_on_main_thread = False

# Asking an abstract class about these would be a good part of a fast call.
_PLAIN = frozenset({tuple, list, dict, np.ndarray, type(None), bool, int, float, str})


def is_async(layer: Any) -> bool:
    """Whether this env or wrapper itself says so. A plain method may still return a coroutine."""
    return any(
        inspect.iscoroutinefunction(getattr(layer, name, None))
        for name in ("reset", "step", "close")
    )


def then(function: Callable[[Any], Any], result: Any) -> Any:
    """``function(result)``, or a coroutine of that if the result is still to be awaited."""

    async def later() -> Any:
        return function(await result)

    return later() if isinstance(result, Coroutine) else function(result)


def resolved(result: Any) -> Any:
    """What a coroutine returns. Anything else is returned as it is."""
    kind = type(result)
    if kind is CoroutineType or (kind not in _PLAIN and isinstance(result, Coroutine)):
        return _waiter()(result)
    return result


@functools.cache
def _waiter() -> Callable[[Coroutine[Any, Any, Any]], Any]:
    from fastenv._adapters.asyncio.loop import wait

    return wait
