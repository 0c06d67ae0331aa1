"""The global random generators, kept apart for each episode."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastenv.private_generators import PrivateGenerators


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


class EpisodeGenerators(PrivateGenerators):
    """Also covers torch's generator for the CPU, once something else has imported torch."""

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._torch_seed = seed % 2**63
        self._torch_state: Any = None

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        generator = _torch_generator()
        if generator is None:
            return super().run(function, *args, **kwargs)
        outer = generator.get_state()
        try:
            if self._torch_state is None:
                generator.manual_seed(self._torch_seed)
            else:
                generator.set_state(self._torch_state)
            return super().run(function, *args, **kwargs)
        finally:
            self._torch_state = generator.get_state()
            generator.set_state(outer)


def positions() -> tuple[Any, ...]:
    """A value that changes with every draw from a global generator."""
    numpy: Any = np.random.get_state(legacy=False)
    parts = [np.asarray(each).tobytes() for each in numpy["state"].values()]
    generator = _torch_generator()
    torch = None if generator is None else generator.get_state().numpy().tobytes()
    return random.getstate(), parts, numpy["has_gauss"], torch
