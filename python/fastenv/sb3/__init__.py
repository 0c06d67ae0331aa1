"""fastenv for Stable-Baselines3. No other package imports SB3 or torch."""

from fastenv._common import packaging as _packaging
from fastenv.sb3._vec_env import VecEnv, make_vec

__all__ = ["VecEnv", "make_vec"]

_packaging.publish(__name__, map(globals().get, __all__))
