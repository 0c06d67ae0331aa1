"""fastenv for Stable-Baselines3. No other package imports SB3 or torch."""

from fastenv.sb3._vec_env import VecEnv, make_vec

__all__ = ["VecEnv", "make_vec"]
