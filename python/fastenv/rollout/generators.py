"""The global random generators, kept apart for each episode."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from fastenv.private_generators import PrivateGenerators


class EpisodeGenerators(PrivateGenerators):
    """Also covers torch's generator for the CPU, once something else has imported torch."""

    _torch_state: Any = None

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        generator = getattr(sys.modules.get("torch"), "default_generator", None)
        if generator is None:
            return super().run(function, *args, **kwargs)
        outer = generator.get_state()
        try:
            if self._torch_state is not None:
                generator.set_state(self._torch_state)
            return super().run(function, *args, **kwargs)
        finally:
            self._torch_state = generator.get_state()
            generator.set_state(outer)

    def position(self) -> tuple[Any, ...]:
        """Differs after any ``run`` that has drawn."""
        python, _, numpy = self._state
        stream = numpy["state"]
        torch = None if self._torch_state is None else self._torch_state.numpy().tobytes()
        return python, stream["key"].tobytes(), stream["pos"], numpy["has_gauss"], torch
