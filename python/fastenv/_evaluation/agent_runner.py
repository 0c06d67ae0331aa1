"""An agent beside its env, so that no step needs a round trip."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from fastenv._agents import Agent, as_model, is_agent
from fastenv._common.errors import mark
from fastenv._common.signatures import has_parameter, mismatch
from fastenv._evaluation.chunks import ChunkSplitter
from fastenv._evaluation.episode_runner import (
    EpisodeConfig,
    EpisodeRunner,
    Info,
    agent_seed,
)
from fastenv._evaluation.tasks import Start, Task
from fastenv._worker.deadline import untimed
from fastenv._worker.job import Job


class AgentConfig(NamedTuple):
    agent_fn: Callable[..., Any]
    deterministic: bool
    env_timeout: float | None


class AgentRunner(EpisodeRunner, Job):
    def __init__(self, config: EpisodeConfig, agent_config: AgentConfig) -> None:
        super().__init__(config)
        self._agent_config = agent_config
        self._agent_task: Task | None = None

    def _prepare(self, task: Task) -> None:
        agent_fn, deterministic, _ = self._agent_config
        keywords = {"task": task.name} if has_parameter(agent_fn, "task") else {}
        takes_env = has_parameter(agent_fn, "env") or mismatch(agent_fn, 0, keywords) is not None
        # An agent may be costly to make, and a factory that takes the seed builds often.
        if takes_env or task is not self._agent_task:
            self._made = untimed(agent_fn, *([self.env] if takes_env else []), **keywords)
            self._agent_task = task
        if not (is_agent(self._made) or as_model(self._made, deterministic=deterministic)):
            raise TypeError(
                f"agent_fn returned {self._made!r:.80}; return a function of an observation, an "
                "object with act(), or an SB3 model"
            )
        self._agent = Agent(self._made, self.env.action_space, deterministic=deterministic)
        self._chunks = ChunkSplitter(self.env.action_space) if self._config.chunks else None

    def _begin(self, start: Start) -> tuple[Any, Info]:
        begun = super()._begin(start)
        untimed(self._agent.reset, agent_seed(start.seed))
        return begun

    def advance(self, seconds: float) -> tuple[bool, bool, Info]:
        terminated, truncated = self._streams.run(self._play_for, seconds)
        is_last = terminated or truncated
        info = self._with_report(self._info if is_last else {}, is_last=is_last)
        return terminated, truncated, info

    def _play_for(self, seconds: float) -> tuple[bool, bool]:
        agent, chunks = self._agent, self._chunks
        act = partial(untimed, agent.act) if self._agent_config.env_timeout else agent.act
        deadline = time.monotonic() + seconds
        while True:
            mask = self._action_mask() if agent.takes_masks else None
            try:
                action = act(self._observation, self._info, mask)
                if chunks is not None:
                    action = chunks.split(action)
            except Exception as error:
                task = self._config.tasks[self._start.task]
                mark(error, "the agent" if task.name is None else f"the agent, in {task}")
                raise
            ends = self._play_step(action) if chunks is None else self._play_chunk(action)
            if ends[0] or ends[1] or time.monotonic() >= deadline:
                return ends
