"""fastenv for Tianshou."""

from fastenv._common import packaging as _packaging

with _packaging.needs_extra("fastenv.tianshou", "tianshou", "tianshou"):
    from fastenv.tianshou._vector_env import VectorEnv

__all__ = ["VectorEnv"]

_packaging.publish(__name__, [VectorEnv])
