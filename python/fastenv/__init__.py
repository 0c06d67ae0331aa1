"""A fast batch stepper for reinforcement-learning envs.

``fastenv.VectorEnv`` stands in for Gymnasium's vector envs, and ``fastenv.sb3.VecEnv`` for SB3's.
"""

import importlib
from typing import TYPE_CHECKING

from fastenv import loggers, remote
from fastenv.adaptation import adapt
from fastenv.batch import Batch
from fastenv.episode import Episode
from fastenv.errors import EnvTimeoutError, SnapshotError, WorkerError
from fastenv.make import make_vec
from fastenv.options import Options
from fastenv.pool import Pool
from fastenv.rollout import run_episodes
from fastenv.snapshot import Snapshot
from fastenv.vector import VectorEnv

if TYPE_CHECKING:
    from fastenv import aio as aio
    from fastenv import games as games
    from fastenv import sb3 as sb3
else:

    def __getattr__(name: str) -> object:
        if name not in ("aio", "games", "sb3"):  # Each is slow to import, or needs an extra.
            raise AttributeError(f"module 'fastenv' has no attribute {name!r}")
        return importlib.import_module(f"fastenv.{name}")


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
