"""The global random generators, kept apart for each episode."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from fastenv._common.private_generators import PrivateGenerators


class EpisodeGenerators(PrivateGenerators):
    """Also covers torch's generator for the CPU, once something else has imported torch."""

    _torch_state: Any = None  # Whichever is not installed: the episode's, or the process's.

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.swap_others()
        try:
            return super().run(function, *args, **kwargs)
        finally:
            self.swap_others()

    def swap_others(self) -> None:
        if generator := getattr(sys.modules.get("torch"), "default_generator", None):
            waiting, self._torch_state = self._torch_state, generator.get_state()
            if waiting is not None:
                generator.set_state(waiting)

    def position(self) -> tuple[Any, ...]:
        """Differs after any ``run`` that has drawn."""
        python, _, numpy = self._state
        stream = numpy["state"]
        torch = None if self._torch_state is None else self._torch_state.numpy().tobytes()
        return python, stream["key"].tobytes(), stream["pos"], numpy["has_gauss"], torch
