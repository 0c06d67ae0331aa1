"""Classes for asyncio programs. They never block the event loop. See docs/asyncio.md."""

from fastenv._common import packaging as _packaging
from fastenv.aio._env import Env
from fastenv.aio._pool import Pool
from fastenv.aio._vector_env import VectorEnv

__all__ = ["Env", "Pool", "VectorEnv"]

_packaging.publish(__name__, map(globals().get, __all__))
