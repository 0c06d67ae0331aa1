"""Cheaper steps for SB3's vector wrappers. They read and write the wrappers' own state.

No wrapper is patched, so each can still be pickled, or stepped by other code, at any time.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations

from fastenv.sb3._accelerate.recognition import Checks

Infos = list[dict[str, Any]]
Step = tuple[Any, NDArray[Any], NDArray[np.bool_], Infos]
# From a wrapper and the step of the envs inside it, to the wrapper's step.
LeanStep = Callable[[Any, Any, NDArray[Any], NDArray[np.bool_], Infos], Step]

_TERMINAL = "terminal_observation"


def plan_wrapper(wrapper: Any, checks: Checks) -> LeanStep | None:
    """None if the wrapper's own ``step_wait`` must run."""
    with checks.part(type(wrapper).__name__):
        if isinstance(wrapper, vec_env.VecNormalize):
            checks.require(wrapper, "VecNormalize.step_wait", "VecNormalize.normalize_obs")
            checks.require(wrapper, "VecNormalize._normalize_obs", "VecNormalize._update_reward")
            for statistics in _statistics_of(wrapper, checks):
                checks.require(statistics, "RunningMeanStd.update")
            return _normalize
        if isinstance(wrapper, vec_env.VecFrameStack):
            checks.require(wrapper, "VecFrameStack.step_wait")
            checks.watch(wrapper, "stacked_obs")
            parts = getattr(wrapper.stacked_obs, "sub_stacked_observations", {})
            for stack in wrapper.stacked_obs, *parts.values():
                checks.require(stack, "StackedObservations.update")
            return _stack_frames
        if isinstance(wrapper, vec_env.VecTransposeImage):
            checks.require(wrapper, "VecTransposeImage.step_wait")
            checks.require(wrapper, "VecTransposeImage.transpose_observations")
            return _transpose
    return None


def _copy_dict(observations: dict[str, Any]) -> dict[str, Any]:
    """Keeps each array's memory order, by which torch chooses its convolution."""
    copied = copy(observations)
    for key, array in observations.items():
        copied[key] = copy(array)
    return copied


def _statistics_of(wrapper: Any, checks: Checks) -> list[Any]:
    checks.watch(wrapper, "ret_rms", "obs_rms")
    found = vars(wrapper).get("obs_rms", {})
    return [wrapper.ret_rms, *(found.values() if isinstance(found, dict) else [found])]


def _update(statistics: Any, batch: NDArray[Any]) -> None:
    """Takes the mean once for both moments. The sums are those of ``np.mean`` and ``np.var``."""
    # Other types are summed in a wider one, and NumPy 1 widens a float32 scalar when dividing.
    if not (batch.dtype == np.float64 or (batch.dtype == np.float32 and batch.ndim > 1)):
        statistics.update(batch)
        return
    count = len(batch)
    mean = np.add.reduce(batch) / count
    deviations = batch - mean
    statistics.update_from_moments(mean, np.add.reduce(deviations * deviations) / count, count)


def _standardize(wrapper: Any, statistics: Any, batch: NDArray[Any]) -> NDArray[np.float32]:
    scores = (batch - statistics.mean) / np.sqrt(statistics.var + wrapper.epsilon)
    clipped: NDArray[Any] = scores.clip(-wrapper.clip_obs, wrapper.clip_obs)
    return clipped.astype(np.float32)


def _normalize(
    wrapper: Any, observations: Any, rewards: NDArray[Any], dones: NDArray[np.bool_], infos: Infos
) -> Step:
    wrapper.old_obs, wrapper.old_reward = observations, rewards
    if not wrapper.norm_obs:
        scaled = _copy_dict(observations) if isinstance(observations, dict) else copy(observations)
    elif isinstance(observations, dict):
        for key in wrapper.obs_rms if wrapper.training else ():
            _update(wrapper.obs_rms[key], observations[key])
        scaled = _copy_dict(observations)
        for key in wrapper.norm_obs_keys:
            scaled[key] = _standardize(wrapper, wrapper.obs_rms[key], observations[key])
    else:
        if wrapper.training:
            _update(wrapper.obs_rms, observations)
        scaled = _standardize(wrapper, wrapper.obs_rms, observations)
    if wrapper.training:
        wrapper.returns = wrapper.returns * wrapper.gamma + rewards
        _update(wrapper.ret_rms, wrapper.returns)
    rewards = wrapper.normalize_reward(rewards)
    wrapper.returns[dones] = 0
    for row in dones.nonzero()[0]:
        if _TERMINAL in infos[row]:
            infos[row][_TERMINAL] = wrapper.normalize_obs(infos[row][_TERMINAL])
    return scaled, rewards, dones, infos


def _stack_frames(
    wrapper: Any, observations: Any, rewards: NDArray[Any], dones: NDArray[np.bool_], infos: Infos
) -> Step:
    stack, ended = wrapper.stacked_obs, dones.nonzero()[0]
    if any(_TERMINAL not in infos[row] for row in ended):  # SB3 has a warning for this.
        observations, infos = stack.update(observations, dones, infos)
    elif isinstance(observations, dict):
        finals = {row: infos[row][_TERMINAL] for row in ended}
        observations = {
            key: _push(stack.sub_stacked_observations[key], frames, finals, key)
            for key, frames in observations.items()
        }
    else:
        observations = _push(stack, observations, {row: infos[row] for row in ended}, _TERMINAL)
    return observations, rewards, dones, infos


def _push(
    stack: StackedObservations[Any], frames: NDArray[Any], finals: dict[Any, Any], key: str
) -> NDArray[Any]:
    """Adds a frame for each env. ``finals[row][key]`` is a last frame, and becomes a last stack."""
    old = stack.stacked_obs
    axis = 1 if stack.channels_first else old.ndim - 1
    depth = frames.shape[axis]
    before_axis = (slice(None),) * axis
    # One flat copy moves every frame back. What spills over lands where the new frames go.
    new = np.empty(old.shape, old.dtype)
    offset = depth * math.prod(old.shape[axis + 1 :])
    new.reshape(-1)[:-offset] = old.reshape(-1)[offset:]
    history = new[(*before_axis, slice(None, -depth))]
    for row, final in finals.items():
        final[key] = np.concatenate([history[row], final[key]], axis - 1)
        new[row] = 0
    new[(*before_axis, slice(-depth, None))] = frames
    stack.stacked_obs = new
    return new


def _transpose(
    wrapper: Any, observations: Any, rewards: NDArray[Any], dones: NDArray[np.bool_], infos: Infos
) -> Step:
    for row in dones.nonzero()[0]:
        if _TERMINAL in infos[row]:
            infos[row][_TERMINAL] = wrapper.transpose_observations(infos[row][_TERMINAL])
    if isinstance(observations, dict) and not wrapper.skip:
        observations = _copy_dict(observations)
        for key in wrapper.image_space_keys:
            observations[key] = wrapper.transpose_image(observations[key])
    else:
        observations = wrapper.transpose_observations(observations)
    return observations, rewards, dones, infos
