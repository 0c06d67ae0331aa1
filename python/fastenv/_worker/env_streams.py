"""The global random streams of one env in a worker."""

from __future__ import annotations

import _random
import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from fastenv._common.global_streams import PYTHON_GENERATOR, GlobalStreams, torch_generator


class StreamSeeds(NamedTuple):
    python: int
    numpy: int
    torch: int


_FRESH_BITS, _INITIALIZE = vars(np.random.bit_generator)["randbits"], random.Random.__init__


@contextlib.contextmanager
def entropy_from(source: random.Random) -> Iterator[None]:
    """Seeds the generators that are made with no seed, as by ``np.random.default_rng()``."""

    def initialize(self: random.Random, x: Any = None) -> None:
        caller = sys._getframe(1).f_globals.get("__name__")  # noqa: SLF001
        is_given = x is not None or caller in sys.stdlib_module_names  # As for temporary names.
        _INITIALIZE(self, x if is_given else source.getrandbits(128))

    vars(np.random.bit_generator)["randbits"] = source.getrandbits
    random.Random.__init__ = initialize  # type: ignore[method-assign]
    try:
        yield
    finally:
        vars(np.random.bit_generator)["randbits"] = _FRESH_BITS
        random.Random.__init__ = _INITIALIZE  # type: ignore[method-assign]


class _SeedCounter(_random.Random):
    """``random.seed`` reaches this through ``super()``, however the function was imported."""

    calls = 0

    def seed(self, *arguments: Any) -> None:
        _SeedCounter.calls += 1
        super().seed(*arguments)


class _CountingRandom(random.Random, _SeedCounter):
    pass


class EnvStreams(GlobalStreams):
    """A seeded reset seeds them, except one that the env or its factory had seeded first.

    A rebuilt env's are always seeded, or it would repeat the episodes of the env before it.
    """

    def __init__(self, seeds: StreamSeeds, *, is_rebuilt: bool) -> None:
        super().__init__(seeds.torch)
        PYTHON_GENERATOR.__class__ = _CountingRandom
        self.activate()
        random.seed(seeds.python)
        # np.random.seed() removes its seed sequence, which shows that the env has called it.
        set_bit_generator(np.random.MT19937(seeds.numpy))
        self._torch_seed = seeds.torch if torch_generator() is not None else None
        self._python_seed_calls = _SeedCounter.calls
        self._python_was_seeded = False
        self._seeded_by_env: list[str] | None = [] if is_rebuilt else None

    def seed_for_reset(self, seed: int) -> None:
        """Call it while active."""
        if self._seeded_by_env is None:
            self._seeded_by_env = self._find_seeded()
        self._seed = seed
        if "random" not in self._seeded_by_env:
            random.seed(seed)
        if "numpy" not in self._seeded_by_env:
            np.random.seed(seed % 2**32)
        if "torch" not in self._seeded_by_env and (torch := torch_generator()) is not None:
            torch.manual_seed(seed % 2**63)

    def _find_seeded(self) -> list[str]:
        torch = torch_generator()
        if torch is not None and self._torch_seed is None:
            # The env imported it. An unseeded one starts from 64 random bits.
            is_torch_seeded = torch.initial_seed() < 2**32
        else:
            is_torch_seeded = torch is not None and torch.initial_seed() != self._torch_seed
        found = {
            "random": self._python_was_seeded or _SeedCounter.calls != self._python_seed_calls,
            "numpy": get_bit_generator().seed_seq is None,
            "torch": is_torch_seeded,
        }
        return [name for name, is_seeded in found.items() if is_seeded]

    def _save(self) -> None:
        self._python_was_seeded |= _SeedCounter.calls != self._python_seed_calls
        super()._save()

    def _load(self) -> None:
        super()._load()
        self._python_seed_calls = _SeedCounter.calls

    def get_state(self) -> dict[str, Any]:
        seeded = self._seeded_by_env
        seeded = self.run(self._find_seeded) if seeded is None else seeded
        return super().get_state() | {"seeded by env": seeded}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._seeded_by_env = state.get("seeded by env", [])
