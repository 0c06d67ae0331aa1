"""Faces for asyncio programs. They never block the event loop. See docs/asyncio.md."""

from fastenv.aio.env import Env
from fastenv.aio.pool import Pool
from fastenv.aio.vector import VectorEnv

__all__ = ["Env", "Pool", "VectorEnv"]
