"""An env's own state for the process-wide ``random`` and ``np.random`` generators."""

from __future__ import annotations

import random
import secrets
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator


class _State(NamedTuple):
    python: tuple[Any, ...]
    bit_generator: Any
    numpy: dict[str, Any]


class _Calls(threading.local):
    """The calls in progress, outermost first, each with the state that it displaced."""

    def __init__(self) -> None:
        self.stack: list[tuple[PrivateGenerators, list[_State]]] = []


_calls = _Calls()


class PrivateGenerators:
    """Puts its state into the global generators for the length of a call. Picklable."""

    def __init__(self) -> None:
        self._is_installed = False
        self.seed(secrets.randbits(63))

    def seed(self, seed: int) -> None:
        """Gives the streams of ``random.seed(seed)`` and ``np.random.seed(seed)``."""
        bit_generator = np.random.MT19937()
        legacy = np.random.RandomState(bit_generator)
        legacy.seed(seed % 2**32)
        numpy: Any = legacy.get_state(legacy=False)
        self._state = _State(random.Random(seed).getstate(), bit_generator, numpy)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_installed:
            return function(*args, **kwargs)
        outer, stack = [_current()], _calls.stack
        try:
            _calls.stack = [*stack, (self, outer)]
            _install(self._state)
            self._is_installed = True
            return function(*args, **kwargs)
        finally:
            if self._is_installed:
                self._is_installed = False
                self._state = _current()
            _install(outer[0])
            _calls.stack = stack

    def swap_others(self) -> None:
        """For a subclass with more generators, when an async env begins or ends a wait."""


def set_aside() -> list[tuple[PrivateGenerators, list[_State]]]:
    """Gives the process its own state back, while an async env waits and others run."""
    stack = _calls.stack
    if stack:
        _calls.stack = []
        for generators, outer in reversed(stack):
            generators._state = _current()
            _install(outer[0])
            generators.swap_others()
    return stack


def take_up(stack: list[tuple[PrivateGenerators, list[_State]]]) -> None:
    if stack:
        _calls.stack = stack
        for generators, outer in stack:
            outer[0] = _current()
            _install(generators._state)
            generators.swap_others()


def _current() -> _State:
    numpy: Any = np.random.get_state(legacy=False)
    return _State(random.getstate(), get_bit_generator(), numpy)


def _install(state: _State) -> None:
    random.setstate(state.python)
    # Swapping bit generators is far cheaper than set_state, but forgets the spare normal deviate.
    set_bit_generator(state.bit_generator)
    if state.numpy["has_gauss"]:
        np.random.set_state(state.numpy)
