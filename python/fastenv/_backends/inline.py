"""The backend of ``workers=0``, whose envs run in the main process."""

from __future__ import annotations

import weakref
from collections import UserDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import fastenv._core as _core
from fastenv._backends.base import Backend, Build, Call, Fault, Feature, Rules
from fastenv._common.pickling import copy_if_possible
from fastenv._spaces.layout import Layout
from fastenv._worker.block import Block
from fastenv._worker.recipe import Description, Recipe
from fastenv._worker.runner import EnvRunner

if TYPE_CHECKING:
    from fastenv._backends.loop_shard import LoopShard


class InlineBackend(Backend):
    """One shard. If it has async envs, it runs on their event loop."""

    supports = Feature.PYTHON_ENVS | Feature.POOL
    runs_in_waits = True
    _loop_shard: LoopShard | None = None

    def __init__(self, recipes: Sequence[Recipe], rules: Rules) -> None:
        codec = _core.Codec.within_process(copy_if_possible)
        super().__init__(len(recipes), rules, codec)
        self.runner = EnvRunner(codec, range(self.count), in_worker=False)
        self._recipes = recipes
        # A factory may refer to the batch, and the garbage collector cannot free a runner.
        self._factories: UserDict[int, Any] = UserDict()
        self.runner.factories = weakref.proxy(self._factories)

    def start(self) -> None:
        self.driver.connect(0, _core.LocalShard(self.runner.stepper))

    def build_call(self, env_ids: Sequence[int], builds: Sequence[Build]) -> Call:
        return Call("build", env_ids, [(self._recipes[each],) for each in env_ids], "construction")

    def local_envs(self) -> dict[int, Any]:
        envs = self.runner.envs.items()
        return {env_id: env.env if isinstance(env, Block) else env for env_id, env in envs}

    def build_all(self) -> list[Description]:
        descriptions = super().build_all()
        if self.runner.stepper.is_concurrent:
            from fastenv._backends.loop_shard import LoopShard

            self._loop_shard = LoopShard(self)
            self.runs_in_waits, self.runner.is_off_thread = False, True
            self.driver.connect(0, self._loop_shard.channel)
        return descriptions

    def _share_observations(self, layout: Layout) -> _core.Observations:
        observations = _core.Observations(layout.leaves, self.rows.count, -1)
        self.runner.stepper.attach(observations)
        return observations

    def _dead_workers(self) -> list[Fault]:
        if self._loop_shard is None or not self.driver.lost_shards():
            return []
        return [Fault(range(self.count), self._loop_shard.death(range(self.count)))]

    def _close_shards(self, timeout: float | None) -> bool:
        self.driver.close()
        if self._loop_shard is not None:
            return self._loop_shard.close(timeout)
        self.runner.close()
        return True
