"""Writes a step straight into the rollout buffer, without SB3's intermediate copies."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from numpy.typing import NDArray
from stable_baselines3.common.buffers import DictRolloutBuffer
from torch import Tensor

from fastenv.sb3._accelerate.recognition import Checks


def plan_buffer(buffer: Any, checks: Checks) -> Callable[..., None]:
    """A function with the arguments and the effect of ``buffer.add``."""
    with checks.part("the rollout buffer"):
        is_dict = isinstance(buffer, DictRolloutBuffer)
        checks.require(buffer, "DictRolloutBuffer.add" if is_dict else "RolloutBuffer.add")
        return partial(_add, buffer)
    return lambda *step: buffer.add(*step)


def _add(
    buffer: Any,
    observations: Any,
    actions: NDArray[Any],
    rewards: NDArray[Any],
    episode_starts: NDArray[Any],
    values: Tensor,
    log_probs: Tensor,
) -> None:
    step, stored = buffer.pos, buffer.observations
    if isinstance(stored, dict):
        for key, array in stored.items():
            array[step] = observations[key].reshape(array.shape[1:])
    else:
        stored[step] = observations.reshape(stored.shape[1:])
    buffer.actions[step] = actions.reshape(buffer.actions.shape[1:])
    buffer.rewards[step] = rewards
    buffer.episode_starts[step] = episode_starts
    buffer.values[step] = values.cpu().numpy().ravel()
    buffer.log_probs[step] = log_probs.cpu().numpy()
    buffer.pos = step + 1
    buffer.full |= buffer.pos == buffer.buffer_size
