"""The two ways of playing a pool's envs: a policy in the caller, or an agent beside each."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_space, iterate
from numpy.typing import NDArray

from fastenv._agents import Model
from fastenv._api.base import poller_of
from fastenv._api.pool import Pool
from fastenv._common.batch import Batch
from fastenv._common.episode import Episode
from fastenv._common.errors import WaitTimeoutError, mark
from fastenv._common.signatures import has_parameter
from fastenv._evaluation.agent_env import REPORT_KEY, AgentConfig, AgentEnv, Report
from fastenv._evaluation.seeded_env import MASK_KEY, PolicyEnv, build
from fastenv._evaluation.trajectory import Trajectory
from fastenv._spaces.layout import Layout, is_array_space, walk
from fastenv._worker.recipe import Recipe

Ids = NDArray[np.int64]

# Even the cheapest policy comes with the cost of a round of this loop.
_LEAST_PATIENCE_SECONDS = 0.001


class Player(ABC):
    """The pool is made from ``factory`` and ``options``. ``trajectories`` are by env."""

    factory: Callable[..., Any]  # It takes ``is_alone``.
    options: dict[str, Any]

    def __init__(self) -> None:
        self.trajectories: dict[int, Trajectory] = defaultdict(Trajectory)

    def take_seat(self, pool: Pool) -> None:
        return

    @abstractmethod
    def spaces(self, pool: Pool) -> tuple[Space[Any], Space[Any]]:
        """Those of the observations and the actions that are played."""

    @abstractmethod
    def receive(self, pool: Pool, running: int) -> Batch:
        """Waits for some of the running envs, and notes what they did."""

    @abstractmethod
    def answer(self, pool: Pool, batch: Batch, rows: Ids, seeds: list[int]) -> None:
        """Steps the envs in these rows of the batch. ``seeds`` has each env's."""

    @abstractmethod
    def complete(self, episode: Episode) -> None:
        """Turns the pool's account of an episode into the user's."""


class PolicyPlayer(Player):
    def __init__(
        self, env_fn: Callable[[], Any], policy: Any, options: dict[str, Any], *, records: bool
    ) -> None:
        super().__init__()
        sends_masks = isinstance(policy, Model) and policy.takes_masks
        self.factory = partial(build, partial(PolicyEnv, sends_masks=sends_masks), env_fn)
        self.options = options
        self._policy = policy
        self._wanted = [name for name in ("seeds", "steps", "infos") if has_parameter(policy, name)]
        self._records = records
        self._states: tuple[NDArray[Any], ...] | None = None
        self._patience = _LEAST_PATIENCE_SECONDS

    def take_seat(self, pool: Pool) -> None:
        self._observations, self._actions = map(_Columns, self.spaces(pool))

    def spaces(self, pool: Pool) -> tuple[Space[Any], Space[Any]]:
        return pool.single_observation_space, pool.single_action_space

    def receive(self, pool: Pool, running: int) -> Batch:
        """Stragglers get as long as the policy takes, which a further call would cost anyway."""
        try:
            batch = pool.recv(running, None if _take_turns(pool) else self._patience)
        except WaitTimeoutError:
            batch = pool.recv()
        if self._records:
            env_ids = batch.env_ids.tolist()
            observations = self._observations.rows(batch.obs, len(env_ids))
            for env_id, leaves, reward in zip(env_ids, observations, batch.rewards, strict=True):
                trajectory = self.trajectories[env_id]
                if trajectory.observations:
                    trajectory.rewards.append(reward)
                trajectory.observations.append(leaves)
        return batch

    def answer(self, pool: Pool, batch: Batch, rows: Ids, seeds: list[int]) -> None:
        env_ids, observations = batch.env_ids, batch.obs
        if len(rows) < len(env_ids):
            observations = self._observations.select(observations, len(env_ids), rows)
            env_ids = env_ids[rows]
        keywords: dict[str, Any] = {}
        if "seeds" in self._wanted:
            keywords["seeds"] = np.array([seeds[env_id] for env_id in env_ids])
        if "steps" in self._wanted:
            keywords["steps"] = pool.episode_lengths[env_ids]
        if "infos" in self._wanted:
            keywords["infos"] = _selected(batch.infos, rows)
        began = time.perf_counter()
        try:
            if isinstance(self._policy, Model):
                masks = np.stack(batch.infos[MASK_KEY][rows]) if self._policy.takes_masks else None
                actions = self._predict(pool, observations, env_ids, masks)
            else:
                actions = self._policy(observations, **keywords)
        except Exception as error:
            mark(error, "the policy")
            raise
        self._patience = max(time.perf_counter() - began, _LEAST_PATIENCE_SECONDS)
        pool.send(actions, env_ids)
        if self._records:
            taken = self._actions.rows(actions, len(env_ids))
            for env_id, leaves in zip(env_ids.tolist(), taken, strict=True):
                self.trajectories[env_id].actions.append(leaves)

    def _predict(self, pool: Pool, observations: Any, env_ids: Ids, masks: Any) -> Any:
        """Keeps a recurrent model's state by env, since each batch holds different ones."""
        starts, state = pool.episode_lengths[env_ids] == 0, None
        if self._states is not None:
            for part in self._states:
                part[:, env_ids[starts]] = 0
            state = tuple(part[:, env_ids] for part in self._states)
        actions, state = self._policy.predict(observations, state, starts, masks)
        if state is not None:
            if not isinstance(state, tuple) or any(
                np.shape(part)[1:2] != env_ids.shape for part in state
            ):
                raise TypeError(
                    f"predict() returned the state {state!r:.80}; return None or, as RecurrentPPO "
                    "does, a tuple of arrays with one entry an env along axis 1"
                )
            self._states = self._states or tuple(
                np.zeros((len(part), pool.num_envs, *part.shape[2:]), part.dtype) for part in state
            )
            for kept, part in zip(self._states, state, strict=True):
                kept[:, env_ids] = part
        return actions

    def complete(self, episode: Episode) -> None:
        episode.info.pop(MASK_KEY, None)


class AgentPlayer(Player):
    def __init__(self, recipe: Recipe, config: AgentConfig, options: dict[str, Any]) -> None:
        super().__init__()
        self.factory = partial(build, partial(AgentEnv, recipe, config), recipe.factory)
        self.options = options
        self._total_steps = 0

    def spaces(self, pool: Pool) -> tuple[Space[Any], Space[Any]]:
        spaces: tuple[Space[Any], Space[Any]] = pool.call_on(0, "played_spaces")[0]
        return spaces

    def receive(self, pool: Pool, running: int) -> Batch:
        # In the caller, envs only take turns, and the first to end should not wait for the rest.
        batch = pool.recv(1 if _take_turns(pool) else None)
        self._total_steps += int(batch.rewards.sum())
        for env_id, report in zip(batch.env_ids, batch.infos.get(REPORT_KEY, ()), strict=False):
            if report is not None and report.trajectory is not None:
                self.trajectories[int(env_id)].extend(report.trajectory)
        return batch

    def answer(self, pool: Pool, batch: Batch, rows: Ids, seeds: list[int]) -> None:
        pool.send(np.zeros(len(rows), np.int64), batch.env_ids[rows])

    def complete(self, episode: Episode) -> None:
        report: Report = episode.info.pop(REPORT_KEY)
        episode.reward, episode.length = report.reward, report.length
        episode.total_steps = self._total_steps


class _Columns:
    """Takes apart a batch of a space's values."""

    def __init__(self, space: Space[Any]) -> None:
        self._layout = Layout(space)
        self._parts = [part for _, part in walk(space)]

    def _columns(self, batch: Any, count: int) -> list[Any]:
        return [
            np.asarray(leaf.find(batch))
            if is_array_space(part)
            else list(iterate(batch_space(part, count), leaf.find(batch)))
            for leaf, part in zip(self._layout.leaves, self._parts, strict=True)
        ]

    def rows(self, batch: Any, count: int) -> list[list[Any]]:
        """Each row's leaves, copied."""
        columns = self._columns(batch, count)
        return [
            [each[row].copy() if isinstance(each, np.ndarray) else each[row] for each in columns]
            for row in range(count)
        ]

    def select(self, batch: Any, count: int, rows: Ids) -> Any:
        columns = [
            each[rows] if isinstance(each, np.ndarray) else [each[row] for row in rows]
            for each in self._columns(batch, count)
        ]
        return self._layout.batch(columns, dict)


def _take_turns(pool: Pool) -> bool:
    """Whether the envs run only while the caller waits. Async ones never do."""
    return poller_of(pool).runs_in_waits


def _selected(infos: dict[str, Any], rows: Ids) -> dict[str, Any]:
    return {
        key: _selected(column, rows) if isinstance(column, dict) else column[rows]
        for key, column in infos.items()
    }
