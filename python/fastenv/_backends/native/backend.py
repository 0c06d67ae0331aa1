"""A backend of one shard, in the main process, whose steps a native kernel takes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import fastenv._core as _core
from fastenv._backends.base import Backend, Build, Call, Feature, Rules
from fastenv._backends.native.catalogue import NativeFactory
from fastenv._backends.native.runner import NativeRunner
from fastenv._backends.placement import usable_cpus
from fastenv._common.pickling import copy_if_possible
from fastenv._spaces.layout import Layout

INSTRUCTION_SET_VARIABLE = "FASTENV_INSTRUCTION_SET"


class NativeBackend(Backend):
    supports = Feature(0)
    runs_in_waits = True

    def __init__(self, factory: NativeFactory, count: int, rules: Rules) -> None:
        threads = min(usable_cpus(), rules.max_busy or count)
        kernel = _core.Kernel(factory.model, factory.setting, count, _instruction_set(), threads)
        prototype = factory()
        # The batch's own time limit does the work of the env's TimeLimit as well.
        limits = rules.max_episode_steps, getattr(prototype.spec, "max_episode_steps", None)
        rules = rules._replace(max_episode_steps=min(filter(None, limits), default=0))
        codec = _core.Codec.within_process(copy_if_possible)
        super().__init__(count, rules, codec)
        self._runner = NativeRunner(codec, count, kernel, factory, prototype)
        assert isinstance(self.driver, _core.LockStepDriver)
        self.driver.step_in_bulk(_core.BulkStepper(kernel))

    def start(self) -> None:
        self.driver.connect(0, _core.LocalShard(self._runner.stepper))

    def build_call(self, env_ids: Sequence[int], builds: Sequence[Build]) -> Call:
        return Call("build_row", env_ids, (), "construction")

    def local_envs(self) -> dict[int, Any]:
        return self._runner.envs

    def _share_observations(self, layout: Layout) -> _core.Observations:
        observations = _core.Observations(layout.leaves, self.count, -1)
        self._runner.stepper.attach(observations)
        return observations

    def _close_shards(self, timeout: float | None) -> bool:
        self.driver.close()
        self._runner.close()
        return True


def _instruction_set() -> str:
    available = _core.instruction_sets()
    chosen = os.environ.get(INSTRUCTION_SET_VARIABLE) or available[0]
    if chosen not in available:
        raise ValueError(
            f"{INSTRUCTION_SET_VARIABLE}={chosen!r} is not valid on this CPU: "
            f"give one of {available}, or unset it"
        )
    return chosen
