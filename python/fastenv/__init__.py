"""A fast batch stepper for reinforcement-learning envs.

``fastenv.VectorEnv`` stands in for Gymnasium's vector envs, and ``fastenv.sb3.VecEnv`` for SB3's.
"""

import importlib
from typing import TYPE_CHECKING

from fastenv import remote
from fastenv._adapters.adapt import adapt
from fastenv._api.make_vec import make_vec
from fastenv._api.pool import Pool
from fastenv._api.vector_env import VectorEnv
from fastenv._api.wrapped import restore, snapshot
from fastenv._common import packaging as _packaging
from fastenv._common.batch import Batch
from fastenv._common.episode import Episode
from fastenv._common.errors import EnvTimeoutError, SnapshotError, WorkerError
from fastenv._common.options import Options
from fastenv._snapshot.file import Snapshot

if TYPE_CHECKING:
    from fastenv import aio as aio
    from fastenv import games as games
    from fastenv import loggers
    from fastenv import sb3 as sb3
    from fastenv import tianshou as tianshou
    from fastenv._evaluation import run_episodes
else:

    def __getattr__(name: str) -> object:
        """These wait until they are used, as each is slow to import or needs an extra."""
        if name == "run_episodes":
            return importlib.import_module("fastenv._evaluation").run_episodes
        if name in ("aio", "games", "loggers", "sb3", "tianshou"):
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
    "restore",
    "run_episodes",
    "snapshot",
]

_packaging.publish(__name__, map(globals().get, __all__))
