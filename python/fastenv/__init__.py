"""A fast batch stepper for reinforcement-learning envs.

``fastenv.VectorEnv`` stands in for Gymnasium's vector envs, and ``fastenv.sb3.VecEnv`` for SB3's.
"""

import importlib
from typing import TYPE_CHECKING

from fastenv import remote
from fastenv.adaptation import adapt
from fastenv.batch import Batch
from fastenv.episode import Episode
from fastenv.errors import EnvTimeoutError, SnapshotError, WorkerError
from fastenv.make import make_vec
from fastenv.options import Options
from fastenv.pool import Pool
from fastenv.snapshot import Snapshot
from fastenv.vector import VectorEnv

if TYPE_CHECKING:
    from fastenv import aio as aio
    from fastenv import games as games
    from fastenv import loggers
    from fastenv import sb3 as sb3
    from fastenv.rollout import run_episodes
else:

    def __getattr__(name: str) -> object:
        """These wait until they are used, as each is slow to import or needs an extra."""
        if name == "run_episodes":
            return importlib.import_module("fastenv.rollout").run_episodes
        if name in ("aio", "games", "loggers", "sb3"):
            return importlib.import_module(f"fastenv.{name}")
        raise AttributeError(f"module 'fastenv' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Batch",
    "EnvTimeoutError",
    "Episode",
    "Options",
    "Pool",
    "Snapshot",
    "SnapshotError",
    "VectorEnv",
    "WorkerError",
    "adapt",
    "loggers",
    "make_vec",
    "remote",
    "run_episodes",
]
