"""Stopping the clock of ``env_timeout`` while a worker runs what is not an env."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import fastenv._core as _core

UNTIMED_TICKET = 2**32 - 1

channel: _core.Channel | None = None  # Set in a worker.


def untimed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if channel is None:
        return function(*args, **kwargs)
    ticket, env_id, activity = channel.progress()
    channel.set_progress(UNTIMED_TICKET, env_id, activity)
    try:
        return function(*args, **kwargs)
    finally:
        channel.set_progress(ticket, env_id, activity)
