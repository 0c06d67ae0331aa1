"""Telling the main process what a worker is running, for ``env_timeout`` and its message."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import fastenv._core as _core

UNTIMED_TICKET = 2**32 - 1
_STARTING_TICKET = 0  # That of a worker that has not served yet, which gets the time for imports.

channel: _core.Channel | None = None  # Set in a worker.
_restarts = itertools.count()


def restart_deadline() -> None:
    """Times what follows by itself, in a call that makes several of an env's."""
    if channel is not None:
        ticket, env_id, activity = channel.progress()
        if ticket != UNTIMED_TICKET:  # Any change of ticket counts as progress.
            channel.set_progress(2**31 + next(_restarts) % 2**30, env_id, activity)


@contextlib.contextmanager
def _showing(ticket: int | None = None, activity: _core.Activity | None = None) -> Iterator[None]:
    if channel is None:
        yield
        return
    own = channel.progress()
    channel.set_progress(own[0] if ticket is None else ticket, own[1], activity or own[2])
    try:
        yield
    finally:
        channel.set_progress(*own)


def importing() -> contextlib.AbstractContextManager[None]:
    return _showing(_STARTING_TICKET)


def untimed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stops the clock for what is not an env."""
    with _showing(UNTIMED_TICKET):
        return function(*args, **kwargs)


def as_reset(function: Callable[..., Any], /, *args: Any) -> Any:
    """For a reset that is made inside a call."""
    with _showing(activity=_core.Activity.RESET):
        return function(*args)
