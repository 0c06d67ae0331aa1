"""One row of a kernel as an env, for all but its steps: resets, attributes and snapshots."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding
from numpy.typing import NDArray

import fastenv._core as _core
from fastenv._backends.native.catalogue import ADVICE, NativeFactory, refusal
from fastenv._common.errors import SnapshotError

_SHARED = frozenset(["spec", "metadata", "render_mode", "observation_space", "action_space"])
_LARGEST_STATE = 1e6
_SAVED = b"fastenv-native-1"


class NativeRow:
    """``prototype`` is the Python env that the kernel stands in for. It is never stepped."""

    __slots__ = ("_factory", "_kernel", "_prototype", "_row", "_seed")

    def __init__(
        self, kernel: _core.Kernel, row: int, factory: NativeFactory, prototype: gym.Env[Any, Any]
    ) -> None:
        self._kernel = kernel
        self._row = row
        self._factory = factory
        self._prototype = prototype
        self._seed: int | None = None

    def __getattr__(self, name: str) -> Any:
        if name in _SHARED:
            return getattr(self._prototype, name)
        raise AttributeError(f"a native env has no attribute {name!r}; {ADVICE}")

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self, name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        if name not in ("state", "np_random"):
            raise AttributeError(
                f"a native env cannot have {name!r} set, only state and np_random; {ADVICE}"
            )
        setattr(self, name, value)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if options:
            raise ValueError(refusal(f"the reset options {options!r:.80}"))
        if seed is not None or self._seed is None:
            self._seed_generator(seed)
        self._kernel.reset(self._row)
        return self._kernel.observe(self._row), {}

    def render(self) -> NoReturn:
        raise ValueError(f"a native env cannot render(); {ADVICE}")

    @property
    def state(self) -> NDArray[np.float64]:
        """A copy, in the order of Gymnasium's ``state``."""
        return np.array(self._kernel.state(self._row))

    @state.setter
    def state(self, values: Any) -> None:
        array, shape = np.asarray(values), self.state.shape
        is_numbers = array.dtype.kind in "iuf" and array.shape == shape
        if not (is_numbers and (np.abs(array.astype(float)) <= _LARGEST_STATE).all()):
            raise ValueError(
                f"state={values!r:.80} is not valid: give {shape[0]} numbers, within 1e6 of 0"
            )
        self._kernel.set_state(self._row, array.tolist())

    @property
    def np_random_seed(self) -> int:
        return self._seed_generator(None) if self._seed is None else self._seed

    @property
    def np_random(self) -> np.random.Generator:
        """A copy: drawing from it does not move the env's own."""
        if self._seed is None:
            self._seed_generator(None)
        high, low, step_high, step_low = self._kernel.generator(self._row)
        bits = np.random.PCG64(0)
        bits.state = {
            "bit_generator": "PCG64",
            "state": {"state": high << 64 | low, "inc": step_high << 64 | step_low},
            "has_uint32": 0,
            "uinteger": 0,
        }
        return np.random.Generator(bits)

    @np_random.setter
    def np_random(self, generator: np.random.Generator) -> None:
        bits = getattr(generator, "bit_generator", None)
        if type(bits) is not np.random.PCG64:
            raise ValueError(
                f"np_random={generator!r:.80} is not valid for a native env: "
                "give a PCG64 generator, as np.random.default_rng does"
            )
        state = bits.state["state"]
        words = [*divmod(state["state"], 2**64), *divmod(state["inc"], 2**64)]
        self._kernel.set_generator(self._row, words)
        self._seed = -1  # As Gymnasium marks a generator of unknown seed.

    def _seed_generator(self, seed: int | None) -> int:
        self.np_random, used = seeding.np_random(seed)
        self._seed = used
        return used

    def _kind(self) -> str:
        return f"{self._factory.model}({self._factory.setting!r})"

    def _capture(self) -> bytes:
        kernel, row = self._kernel, self._row
        saved = [self._kind(), kernel.state(row), kernel.generator(row), self._seed]
        return _SAVED + json.dumps(saved).encode()

    def _prepare(self, captured: bytes) -> Callable[[], None]:
        if not captured.startswith(_SAVED):
            raise SnapshotError(f"the snapshot is not of native envs; {ADVICE}")
        kind, state, generator, seed = json.loads(captured[len(_SAVED) :])
        if kind != self._kind():
            raise SnapshotError(
                f"the snapshot is of the kernel {kind}, and this batch runs {self._kind()}; "
                "restore it into a batch of the same id and keywords"
            )

        def apply() -> None:
            self._kernel.set_state(self._row, state)
            self._kernel.set_generator(self._row, generator)
            self._seed = seed

        return apply
