"""An env that gets its actions from a policy in the main process."""

from __future__ import annotations

from typing import Any

import gymnasium as gym

from fastenv._evaluation.chunks import ChunkSpace
from fastenv._evaluation.episode_runner import EpisodeConfig, EpisodeRunner, Info, Spaces
from fastenv._evaluation.tasks import Start, Task
from fastenv._isolation import inspect_env, inspection_key
from fastenv._worker.deadline import untimed

# A call for the masks would be a second round trip, so they go in the info.
MASK_KEY = "fastenv: mask"


class PolicyEnv(EpisodeRunner, gym.Env[Any, Any]):
    """``step`` plays one action or one chunk. The envs of a run share the cache ``may_draw``."""

    def __init__(
        self, config: EpisodeConfig, may_draw: dict[int, bool], *, sends_masks: bool
    ) -> None:
        super().__init__(config)
        self._may_draw = may_draw
        self._sends_masks = sends_masks
        self._play = self._play_chunk if config.chunks else self._play_step

    def set_spaces(self, spaces: Spaces) -> None:
        super().set_spaces(spaces)
        self.observation_space = spaces[0]
        self.action_space = ChunkSpace(spaces[1]) if self._config.chunks else spaces[1]

    def _prepare(self, task: Task) -> None:
        """Swapping streams costs as much as a fast step, so an env that never draws is spared."""
        config = self._config
        self._needs_streams = True
        if not (config.chunks or task.takes_seed):
            given = task.env_fn, config.transform_obs, config.transform_reward, config.success
            functions = [each for each in given if callable(each)]
            # Only a hash, as placement would take the key's objects for state that envs share.
            key = hash(inspection_key(functions, self.env))
            if key not in self._may_draw:
                self._may_draw[key] = untimed(inspect_env, self.env, functions).draws
            self._needs_streams = self._may_draw[key]

    def _begin(self, start: Start) -> tuple[Any, Info]:
        observation, info = super()._begin(start)
        return observation, {**info, MASK_KEY: self._action_mask()} if self._sends_masks else info

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Info]:
        return self.begin(seed, options)

    def step(self, action: Any) -> Any:
        return self._streams.run(self._step, action) if self._needs_streams else self._step(action)

    def _step(self, action: Any) -> Any:
        terminated, truncated = self._play(action)
        info, is_last = self._info, terminated or truncated
        if is_last or self._config.records:
            info = self._with_report(info, is_last=is_last)
        if self._sends_masks and not is_last:
            info = {**info, MASK_KEY: self._action_mask()}
        return self._observation, 0.0, terminated, truncated, info
