"""Work that a ``Pool`` schedules, restarts and recycles, and that is not an env."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any

from gymnasium import spaces

from fastenv._worker.recipe import Description

# A job's row holds no observation, and what it is sent is how long it may work.
JOB = Description(spaces.Tuple(()), spaces.Box(0, math.inf, (), float), {}, None)


class Job(ABC):
    """A pool's ``reset`` calls ``begin``, and its ``send`` calls ``advance``.

    Between two calls the pool sees that the worker is alive, and can close it.
    """

    @abstractmethod
    def begin(self, seed: int, options: Any) -> object: ...

    @abstractmethod
    def advance(self, seconds: float) -> tuple[bool, bool, dict[str, Any]]:
        """Works for about that long. Returns its row's ``terminated``, ``truncated`` and info."""

    # As the stepping loop calls them

    def reset(self, *, seed: int, options: Any = None) -> Any:
        self.begin(seed, options)
        return (), {}

    def step(self, seconds: Any) -> Any:
        return (), 0.0, *self.advance(float(seconds))
