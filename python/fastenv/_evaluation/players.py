"""The two ways of stepping a pool's envs: a policy in the main process, or an agent beside each."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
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
from fastenv._common.errors import WaitTimeoutError, mark
from fastenv._common.signatures import has_parameter
from fastenv._evaluation.agent_runner import AgentConfig, AgentRunner
from fastenv._evaluation.chunks import ChunkSpace, ChunkSplitter
from fastenv._evaluation.episode_runner import EpisodeConfig, EpisodeRunner
from fastenv._evaluation.policy_env import MASK_KEY, PolicyEnv
from fastenv._evaluation.report import REPORT_KEY
from fastenv._evaluation.tasks import Start
from fastenv._spaces.layout import Layout, is_array_space, walk

Ids = NDArray[np.int64]

# Even the cheapest policy comes with the cost of a round of the scheduler's loop.
_LEAST_WAIT_SECONDS = 0.001
_SLICE_SECONDS = 0.2  # How long an agent plays before its worker answers.
_HALF_BATCHES = 16  # After so many, a whole batch is tried again.
_OWN_KEYS = {prefix + key for key in (REPORT_KEY, MASK_KEY) for prefix in ("", "_")}


class Player(ABC):
    make_runner: Callable[[], EpisodeRunner]

    def attach(self, pool: Pool, starts: list[Start], steps: Ids) -> None:
        """The scheduler keeps ``starts`` up to date. Both add to ``steps``. Each is by env."""
        self._pool, self._starts, self._steps = pool, starts, steps
        self._poller = poller_of(pool)
        self._runs_in_waits = self._poller.runs_in_waits

    @abstractmethod
    def receive(self, expected: int) -> Batch:
        """Waits for at least one env, of which ``expected`` should be ready soon."""

    @abstractmethod
    def send(self, batch: Batch, rows: Ids) -> None:
        """Steps the envs in these rows of the batch."""


class AgentPlayer(Player):
    def __init__(self, config: EpisodeConfig, agent_config: AgentConfig) -> None:
        self.make_runner = partial(AgentRunner, config, agent_config)
        # The pool times the steps of a slice together, so they must be a small part of its limit.
        self._slice_seconds = min(_SLICE_SECONDS, (agent_config.env_timeout or math.inf) / 50)

    def receive(self, expected: int) -> Batch:
        # In the main process envs take turns, and the first to end should not wait for the rest.
        return self._pool.recv(1 if self._runs_in_waits else None)

    def send(self, batch: Batch, rows: Ids) -> None:
        self._pool.send(np.full(len(rows), self._slice_seconds), batch.env_ids[rows])


class PolicyPlayer(Player):
    def __init__(self, config: EpisodeConfig, policy: Any) -> None:
        sends_masks = isinstance(policy, Model) and policy.takes_masks
        self.make_runner = partial(PolicyEnv, config, {}, sends_masks=sends_masks)
        self._policy = policy
        self._task_names = [task.name for task in config.tasks]
        names = "seeds", "steps", "infos", "tasks"
        self._wanted = {name for name in names if has_parameter(policy, name)}
        self._states: tuple[NDArray[Any], ...] | None = None
        self._wait_seconds = _LEAST_WAIT_SECONDS
        self._half_batches_left = self._receives = 0
        self._last_slow_receive = -math.inf
        self._rows_sent = 0  # Since the last receive.

    def attach(self, pool: Pool, starts: list[Start], steps: Ids) -> None:
        super().attach(pool, starts, steps)
        self._observations = _RowSelector(pool.single_observation_space)
        space = pool.single_action_space
        self._chunks = ChunkSplitter(space.single) if isinstance(space, ChunkSpace) else None

    def receive(self, expected: int) -> Batch:
        """Slow envs get as long as the policy takes, which a further call would cost anyway.

        If most need longer, they would all finish together and then idle while the policy runs.
        Half are then taken at a time, so that the other half steps meanwhile.
        """
        count = (expected + 1) // 2 if self._half_batches_left else expected
        self._receives += 1
        # Only steps count: a wait for resets, as at the start, says nothing of later rounds.
        awaits_steps, self._rows_sent = 2 * self._rows_sent >= count, 0
        self._half_batches_left = max(self._half_batches_left - 1, 0)
        try:
            return self._pool.recv(count, None if self._runs_in_waits else self._wait_seconds)
        except WaitTimeoutError:
            if awaits_steps and self._poller.ready_rows() <= expected // 2:
                if self._receives - self._last_slow_receive <= 2 * _HALF_BATCHES:
                    self._half_batches_left = _HALF_BATCHES  # One alone may be a stray stall.
                self._last_slow_receive = self._receives
            return self._pool.recv()

    def send(self, batch: Batch, rows: Ids) -> None:
        env_ids, observations = batch.env_ids, batch.obs
        if len(rows) < len(env_ids):
            observations = self._observations.select(observations, len(env_ids), rows)
            env_ids = env_ids[rows]
        keywords = self._keywords(batch, rows, env_ids)
        began = time.perf_counter()
        try:
            if isinstance(self._policy, Model):
                masks = np.stack(batch.infos[MASK_KEY][rows]) if self._policy.takes_masks else None
                actions = self._predict(observations, env_ids, masks)
            else:
                actions = self._policy(observations, **keywords)
            if self._chunks is not None:
                actions = self._chunks.split_batch(actions, len(env_ids))
        except Exception as error:
            mark(error, self._describe_policy(env_ids))
            raise
        self._wait_seconds = max(time.perf_counter() - began, _LEAST_WAIT_SECONDS)
        try:
            self._pool.send(actions, env_ids)
        except ValueError as error:
            advice = "if it returns several actions for each observation, pass chunks=True"
            mark(error, f"{self._describe_policy(env_ids)}; {advice}")
            raise
        self._rows_sent = len(env_ids)
        self._steps[env_ids] += 1 if self._chunks is None else len(actions[0])

    def _tasks_of(self, env_ids: Ids) -> list[str | None]:
        return [self._task_names[self._starts[env_id].task] for env_id in env_ids]

    def _describe_policy(self, env_ids: Ids) -> str:
        names = [repr(name) for name in dict.fromkeys(self._tasks_of(env_ids)) if name is not None]
        return f"the policy, in task {' and '.join(names)}" if names else "the policy"

    def _keywords(self, batch: Batch, rows: Ids, env_ids: Ids) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        if "seeds" in self._wanted:
            keywords["seeds"] = np.array([self._starts[env_id].seed for env_id in env_ids])
        if "steps" in self._wanted:
            keywords["steps"] = self._steps[env_ids]
        if "tasks" in self._wanted:
            keywords["tasks"] = np.array(self._tasks_of(env_ids), object)
        if "infos" in self._wanted:
            keywords["infos"] = _select_infos(batch.infos, rows)
        return keywords

    def _predict(self, observations: Any, env_ids: Ids, masks: Any) -> Any:
        """Keeps a recurrent model's state by env, since each batch holds different ones."""
        starts, state = self._steps[env_ids] == 0, None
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
                    "does, a tuple of arrays with one entry per env along axis 1"
                )
            count = self._pool.num_envs
            self._states = self._states or tuple(
                np.zeros((len(part), count, *part.shape[2:]), part.dtype) for part in state
            )
            for kept, part in zip(self._states, state, strict=True):
                kept[:, env_ids] = part
        return actions


class _RowSelector:
    """Takes some rows of a batch of a space's values."""

    def __init__(self, space: Space[Any]) -> None:
        self._layout = Layout(space)
        self._parts = [part for _, part in walk(space)]

    def select(self, batch: Any, count: int, rows: Ids) -> Any:
        columns = []
        for leaf, part in zip(self._layout.leaves, self._parts, strict=True):
            column = leaf.find(batch)
            if is_array_space(part):
                columns.append(column[rows])
            else:
                values = list(iterate(batch_space(part, count), column))
                columns.append([values[row] for row in rows])
        return self._layout.batch(columns, dict)


def _select_infos(infos: dict[str, Any], rows: Ids) -> dict[str, Any]:
    return {
        key: _select_infos(column, rows) if isinstance(column, dict) else column[rows]
        for key, column in infos.items()
        if key not in _OWN_KEYS
    }
