"""fastenv for Stable-Baselines3. No other package imports SB3 or torch."""

from fastenv._common import packaging as _packaging

with _packaging.needs_extra("fastenv.sb3", "sb3", "stable-baselines3"):
    from fastenv.sb3._accelerate import accelerate
    from fastenv.sb3._runs import load_run, save_run
    from fastenv.sb3._vec_env import VecEnv, make_vec

__all__ = ["VecEnv", "accelerate", "load_run", "make_vec", "save_run"]

_packaging.publish(__name__, map(globals().get, __all__))
