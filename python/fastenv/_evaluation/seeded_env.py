"""The user's env, made to depend on its episode's seed and not on where it runs."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym

from fastenv._adapters import conventions
from fastenv._adapters.adapt import as_gymnasium_env
from fastenv._adapters.asyncio import resolved, then
from fastenv._adapters.pettingzoo import padding
from fastenv._adapters.pettingzoo.protocol import game_name, has_several_rows, mask_in, tell_index
from fastenv._common.seeds import derived_seed
from fastenv._evaluation.generators import EpisodeGenerators
from fastenv._worker.randomness import seed_globals

MASK_KEY = "fastenv: mask"

# Private generators cost many times a fast env's step, so an env gets them for its first steps
# and for a sample of the rest, and for all once it has been seen to draw.
_TRIAL_STEPS = 100
_SAMPLE_PERIOD = 251


def side_seed(seed: int) -> int:
    """For agents and action spaces, which the env's own seed would let guess what it draws."""
    return derived_seed(seed, 0, 0)


def mask_of(env: gym.Env[Any, Any], observation: Any, info: dict[str, Any]) -> Any:
    if env.has_wrapper_attr("action_masks"):
        mask = resolved(env.get_wrapper_attr("action_masks")())
    else:
        mask = mask_in(observation, info)
    if mask is None:
        raise TypeError(
            "the model takes action masks, and the env has none; give it an action_masks() method, "
            'or put "action_mask" in its observation or its info'
        )
    space = env.action_space
    return padding.flat_mask(mask, space, space) if padding.has_choices(space) else mask


def build(wrap: Callable[..., SeededEnv], env_fn: Callable[[], Any], *, is_alone: bool) -> Any:
    """It is async if ``env_fn`` is, which tells the shard to await its envs together."""
    return then(partial(wrap, is_alone=is_alone), env_fn())


class SeededEnv(gym.Wrapper[Any, Any, Any, Any]):
    """One that ``is_alone`` in its process has the global generators to itself as they are."""

    def __init__(self, made: Any, *, is_alone: bool) -> None:
        if has_several_rows(made):
            made.close()
            raise TypeError(
                f"{game_name(made)} has several seats to play, and run_episodes plays one; compare "
                "agents with fastenv.games.tournament, or fill all seats but one with "
                "fastenv.games.with_opponents"
            )
        super().__init__(as_gymnasium_env(made))
        self._generators = None if is_alone else EpisodeGenerators()

    def _privately(self, function: Callable[[Any], Any], argument: Any) -> Any:
        generators = self._generators
        return function(argument) if generators is None else generators.run(function, argument)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        result: tuple[Any, dict[str, Any]] = self._privately(self._begin, seed)
        return result

    def _begin(self, seed: int) -> tuple[Any, dict[str, Any]]:
        seed_globals(seed)
        self.env.action_space.seed(side_seed(seed))
        tell_index(self.env, seed)  # A seat that rotates by env must rotate by episode here.
        result = resolved(self.env.reset(seed=seed, options=None))
        return conventions.read_reset(result, self.env.observation_space)

    def _step(self, action: Any) -> Any:
        return resolved(self.env.step(action))

    def spec_as_json(self) -> str | None:
        with contextlib.suppress(TypeError, ValueError):  # Its keywords need not be plain data.
            if self.env.spec is not None:
                return self.env.spec.to_json()
        return None


class PolicyEnv(SeededEnv):
    """An env that takes its actions from the caller, a step at a time."""

    def __init__(self, made: Any, *, sends_masks: bool, is_alone: bool) -> None:
        super().__init__(made, is_alone=is_alone)
        self._sends_masks = sends_masks
        self._steps = 0
        self._draws = False

    def _begin(self, seed: int) -> tuple[Any, dict[str, Any]]:
        observation, info = super()._begin(seed)
        return observation, self._with_mask(observation, info) if self._sends_masks else info

    def step(self, action: Any) -> Any:
        self._steps += 1
        if self._draws or self._generators is None:
            result = self._privately(self._step, action)
        elif self._steps <= _TRIAL_STEPS or self._steps % _SAMPLE_PERIOD == 0:
            result = self._watched_step(self._generators, action)
        else:
            result = self._step(action)
        if self._sends_masks:
            observation, reward, terminated, truncated, info = conventions.read_step(result)
            if not (terminated or truncated):
                info = self._with_mask(observation, info)
            return observation, reward, terminated, truncated, info
        return result

    def _watched_step(self, generators: EpisodeGenerators, action: Any) -> Any:
        before = generators.position()
        result = generators.run(self._step, action)
        self._draws = generators.position() != before
        if self._draws and self._steps > _TRIAL_STEPS:
            warnings.warn(
                "the env draws from a global random generator in only some steps, so its episodes "
                "may depend on num_envs; have env_fn return "
                "fastenv.adapt(env, own_global_rng=True)",
                RuntimeWarning,
                stacklevel=1,
            )
        return result

    def _with_mask(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        """A call for the masks would be a second round trip, and wait for the slowest env."""
        return {**info, MASK_KEY: mask_of(self.env, observation, info)}
