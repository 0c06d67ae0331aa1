"""Telling the main process what a worker is running, for ``env_timeout`` and its message."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import fastenv._core as _core

UNTIMED_TICKET = 2**32 - 1

channel: _core.Channel | None = None  # Set in a worker.
_restarts = itertools.count()


def restart_deadline() -> None:
    """Times what follows by itself, in a call that makes several of an env's."""
    if channel is not None:
        ticket, env_id, activity = channel.progress()
        if ticket != UNTIMED_TICKET:  # Any change of ticket counts as progress.
            channel.set_progress(2**31 + next(_restarts) % 2**30, env_id, activity)


def untimed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stops the clock for what is not an env."""
    if channel is None:
        return function(*args, **kwargs)
    ticket, env_id, activity = channel.progress()
    channel.set_progress(UNTIMED_TICKET, env_id, activity)
    try:
        return function(*args, **kwargs)
    finally:
        channel.set_progress(ticket, env_id, activity)


def as_reset(function: Callable[..., Any], /, *args: Any) -> Any:
    """For a reset that is made inside a call."""
    if channel is None:
        return function(*args)
    ticket, env_id, activity = channel.progress()
    channel.set_progress(ticket, env_id, _core.Activity.RESET)
    try:
        return function(*args)
    finally:
        channel.set_progress(ticket, env_id, activity)
