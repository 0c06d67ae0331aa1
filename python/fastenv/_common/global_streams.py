"""Private state for the global generators of ``random``, ``np.random`` and torch's CPU."""

from __future__ import annotations

import ctypes
import functools
import random
import secrets
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

# The objects behind the functions of the two modules.
PYTHON_GENERATOR: Any = random.random.__self__  # type: ignore[attr-defined]
NUMPY_GENERATOR: Any = np.random.rand.__self__  # type: ignore[attr-defined]


def torch_generator() -> Any:
    """None until something else has imported torch."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _memory_of(value: object, start: int, stop: int) -> memoryview:
    return memoryview((ctypes.c_char * (stop - start)).from_address(id(value) + start)).cast("B")


@functools.cache
def _state_memory() -> tuple[memoryview, memoryview]:
    """Python's Mersenne Twister, and NumPy's spare normal deviate with its flag.

    Copying these bytes is a hundred times faster than the modules' getters and setters.
    """
    twister = _memory_of(
        PYTHON_GENERATOR, object.__basicsize__, random.Random.__mro__[1].__basicsize__
    )
    probe, deviate = np.random.RandomState(0), 0.123456789
    probe.set_state(("MT19937", np.ones(624, np.uint32), 0, 1, deviate))
    at = bytes(_memory_of(probe, 0, type(probe).__basicsize__)).index(struct.pack("d", deviate))
    return twister, _memory_of(NUMPY_GENERATOR, at - 8, at + 8)  # The flag comes just before.


class GlobalStreams:
    """While it is active, the global generators draw from its state and from no other.

    With no seed, its streams start from fresh entropy.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._python: tuple[bytes, float | None] | None = None
        self._bit_generator: Any = None
        self._spare_normal = bytes(16)
        self._torch: Any = None
        self._seed = secrets.randbits(63) if seed is None else seed  # For what has no state yet.

    def activate(self) -> None:
        """Stays active until another is activated. For a process that only runs envs."""
        _thread.base = _thread.current = self
        _install(self)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Is active for the length of one call."""
        outer = _thread.current
        try:
            _thread.current = self
            _install(self)
            return function(*args, **kwargs)
        finally:
            _thread.current = outer
            _install(outer)

    def seed(self, seed: int) -> None:
        """Gives the streams that seeding each of the three libraries with ``seed`` gives."""
        self._seed = seed
        self.run(_seed_globals, seed)

    def get_state(self) -> dict[str, Any]:
        """Plain data, under the keys "random", "numpy" and "torch"."""
        state: dict[str, Any] = self.run(_read_globals)
        state.setdefault("torch", self._seed)
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        if isinstance(state.get("torch"), int):
            self._seed = state["torch"]
        self.run(_write_globals, state)

    def __getstate__(self) -> dict[str, Any]:
        return self.get_state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        GlobalStreams.__init__(self)
        self.set_state(state)

    @staticmethod
    def upgrade_stored(stored: dict[str, Any]) -> dict[str, Any]:
        """Format 1 of snapshots held a tuple, with no state for torch."""
        if old := stored.get("_state"):
            return {"random": old.python, "numpy": old.numpy, "torch": 0}
        return stored

    def _save(self) -> None:
        twister, spare_normal = _state_memory()
        self._python = twister.tobytes(), PYTHON_GENERATOR.gauss_next
        self._bit_generator = get_bit_generator()
        self._spare_normal = spare_normal.tobytes()
        if (torch := torch_generator()) is not None:
            self._torch = torch.get_state()

    def _load(self) -> None:
        twister, spare_normal = _state_memory()
        if self._python is None:
            set_bit_generator(np.random.MT19937(0))
            _seed_globals(self._seed)
            return
        twister[:], PYTHON_GENERATOR.gauss_next = self._python
        set_bit_generator(self._bit_generator)
        spare_normal[:] = self._spare_normal
        if self._torch is not None:
            torch_generator().set_state(self._torch)
        elif (torch := torch_generator()) is not None:
            torch.manual_seed(self._seed % 2**63)


_process_streams = GlobalStreams()
_installed: GlobalStreams | None = _process_streams


class _ThreadState(threading.local):
    base = current = _process_streams


_thread = _ThreadState()


def _install(streams: GlobalStreams) -> None:
    global _installed
    if _installed is not streams:
        if _installed is not None:
            _installed._save()  # noqa: SLF001
        _installed = None  # So that Ctrl-C cannot make a half-loaded state anyone's.
        streams._load()  # noqa: SLF001
        _installed = streams


def suspend() -> tuple[GlobalStreams, GlobalStreams]:
    """Steps out of every ``run``, while an async env waits. ``resume`` takes the result."""
    active = _thread.base, _thread.current
    _thread.base.activate()
    return active


def resume(active: tuple[GlobalStreams, GlobalStreams]) -> None:
    _thread.base, _thread.current = active
    _install(_thread.current)


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if (torch := torch_generator()) is not None:
        torch.manual_seed(seed % 2**63)


def _read_globals() -> dict[str, Any]:
    state: dict[str, Any] = {"random": random.getstate()}
    state["numpy"] = np.random.get_state(legacy=False)
    if (torch := torch_generator()) is not None:
        state["torch"] = torch.get_state().numpy().tobytes()
    return state


def _write_globals(state: dict[str, Any]) -> None:
    random.setstate(state["random"])
    np.random.set_state(state["numpy"])
    saved, torch = state.get("torch"), torch_generator()
    if torch is not None and isinstance(saved, int):
        torch.manual_seed(saved % 2**63)
    elif torch is not None and saved is not None:
        torch.set_state(sys.modules["torch"].from_numpy(np.frombuffer(saved, np.uint8).copy()))
