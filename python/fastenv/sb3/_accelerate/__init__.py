"""A lean rollout loop for PPO and A2C. Each part stands in only for SB3 code that it recognises."""

from fastenv.sb3._accelerate.rollouts import accelerate

__all__ = ["accelerate"]
