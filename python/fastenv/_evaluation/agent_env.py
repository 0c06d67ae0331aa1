"""An env with its agent inside, so that one step of the pool plays many."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from fastenv._adapters import conventions
from fastenv._adapters.asyncio import resolved
from fastenv._agents import Agent, as_model, is_agent
from fastenv._common.errors import mark
from fastenv._common.signatures import has_parameter, mismatch
from fastenv._evaluation.seeded_env import SeededEnv, mask_of, side_seed
from fastenv._evaluation.trajectory import Trajectory
from fastenv._spaces.layout import Layout, Leaf
from fastenv._worker.deadline import untimed
from fastenv._worker.recipe import Recipe, transformed_space

REPORT_KEY = "fastenv: report"

_STINT_SECONDS = 0.2


class AgentConfig(NamedTuple):
    """How an agent plays."""

    agent_fn: Callable[..., Any]
    deterministic: bool
    max_episode_steps: int | None
    records: bool
    env_timeout: float | None


@dataclass
class Report:
    """The episode's return and length so far, and the steps since the last report."""

    reward: Any
    length: int
    trajectory: Trajectory | None


def _make_agent(config: AgentConfig, env: Any) -> Agent:
    agent_fn = config.agent_fn
    takes_env = mismatch(agent_fn, 0, {}) is not None or has_parameter(agent_fn, "env")
    made = agent_fn(env) if takes_env else agent_fn()
    if not (is_agent(made) or as_model(made, deterministic=True)):
        raise TypeError(
            f"agent_fn returned {made!r:.80}; return a function of an observation, an object "
            "with act(), or an SB3 model"
        )
    return Agent(made, env.action_space, deterministic=config.deterministic)


class AgentEnv(SeededEnv):
    """A step plays until the episode ends or a stint is over, and its info has a ``Report``.

    Stints let the pool see that the worker is alive, and close it in the middle of an episode.
    """

    def __init__(self, recipe: Recipe, config: AgentConfig, made: Any, *, is_alone: bool) -> None:
        super().__init__(made, is_alone=is_alone)
        self._recipe, self._config = recipe, config
        # The pool times the steps of a stint together, so they must be a small part of its limit.
        self._stint_seconds = min(_STINT_SECONDS, (config.env_timeout or math.inf) / 50)
        self.observation_space = self.action_space = spaces.Discrete(1)
        try:
            if config.records:
                self._leaves = [Layout(space).leaves for space in self.played_spaces()]
            self._agent = untimed(_make_agent, config, self.env)
        except BaseException:
            resolved(self.env.close())  # type: ignore[func-returns-value]
            raise

    def played_spaces(self) -> tuple[Space[Any], Space[Any]]:
        recipe, space = self._recipe, self.env.observation_space
        if recipe.observation_space is not None:
            space = recipe.observation_space
        elif recipe.transform_obs is not None:
            space = transformed_space(space, recipe.transform_obs)
        return space, self.env.action_space

    def _begin(self, seed: int) -> tuple[Any, dict[str, Any]]:
        self._report = Report(0.0, 0, Trajectory() if self._config.records else None)
        self._see(*super()._begin(seed))
        untimed(self._agent.reset, side_seed(seed))
        return 0, {}

    def step(self, action: Any) -> Any:
        report, before = self._report, self._report.length
        terminated, truncated = self._privately(self._play, report)
        self._report = Report(report.reward, report.length, report.trajectory and Trajectory())
        info = self._info if terminated or truncated else {}
        return 0, report.length - before, terminated, truncated, {**info, REPORT_KEY: report}

    def _play(self, report: Report) -> tuple[bool, bool]:
        trajectory, transform_reward = report.trajectory, self._recipe.transform_reward
        act = partial(untimed, self._agent.act) if self._config.env_timeout else self._agent.act
        deadline = time.monotonic() + self._stint_seconds
        while True:
            try:
                seen = self._observation, self._info
                action = act(*seen, mask_of(self.env, *seen) if self._agent.takes_masks else None)
            except Exception as error:
                mark(error, "the agent")
                raise
            if trajectory is not None:
                trajectory.actions.append([_own(leaf.find(action)) for leaf in self._leaves[1]])
            result = conventions.read_step(self._step(action))
            observation, reward, terminated, truncated, info = result
            report.reward = report.reward + _as_numbers(reward)
            report.length += 1
            if transform_reward is not None:
                reward = transform_reward(reward)
            if trajectory is not None:
                trajectory.rewards.append(_as_numbers(reward))
            self._see(observation, info)
            truncated = truncated or report.length == self._config.max_episode_steps
            if terminated or truncated or time.monotonic() >= deadline:
                return terminated, truncated

    def _see(self, observation: Any, info: dict[str, Any]) -> None:
        if self._recipe.transform_obs is not None:
            observation = self._recipe.transform_obs(observation)
        self._observation, self._info = observation, info
        if (trajectory := self._report.trajectory) is not None:
            trajectory.observations.append([_fitted(leaf, observation) for leaf in self._leaves[0]])


def _own(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else copy.deepcopy(value)


def _fitted(leaf: Leaf, observation: Any) -> Any:
    if leaf.dtype is None:
        return _own(leaf.find(observation))
    array, lost_value = leaf.cast(leaf.find(observation))
    if lost_value:
        raise TypeError(
            f"{leaf.name} cannot be recorded as its space's {leaf.dtype} without changing it; "
            "correct the env or the space"
        )
    return array


def _as_numbers(reward: Any) -> Any:
    """A float, or a new array of them."""
    if isinstance(reward, (float, int)) or not hasattr(reward, "__len__"):
        if hasattr(reward, "__float__"):
            return float(reward)
    elif (array := np.asarray(reward)).dtype.kind in "biuf":
        if array.size == 1:
            return float(array.item())
        if array.ndim == 1 and array.size:
            return array.astype(np.float64)
    raise TypeError(f"the reward is {reward!r:.80}; return a number, or a vector of them")
