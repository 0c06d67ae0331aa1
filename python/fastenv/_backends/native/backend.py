"""A backend of one shard, in the caller, whose steps a native kernel takes."""

from __future__ import annotations

import os
from collections.abc import Sequence

import fastenv._core as _core
from fastenv._backends.base import Backend, Call, Rules
from fastenv._backends.inline import InlineBackend
from fastenv._backends.native.catalogue import NativeFactory, refusal
from fastenv._backends.native.runner import NativeRunner
from fastenv._backends.placement import usable_cpus
from fastenv._common.options import Options
from fastenv._common.pickling import copy_if_possible

INSTRUCTION_SET_VARIABLE = "FASTENV_INSTRUCTION_SET"

# Whatever is not listed is refused, so a new option cannot be silently ignored.
_HONOURED = ("on_episode_end", "record_episodes", "max_episode_steps", "reset_schedule", "fuse")
_HONOURED_VALUES = (("workers", 0), ("on_failure", "raise"))


class NativeBackend(InlineBackend):
    def __init__(
        self,
        factory: NativeFactory,
        count: int,
        rules: Rules,
        options: Options,
        start_method: str | None,
    ) -> None:
        for name, value in {**options, "start_method": start_method}.items():
            if not (value is None or name in _HONOURED or (name, value) in _HONOURED_VALUES):
                raise ValueError(refusal(f"the option {name}={value!r:.80}"))
        threads = min(usable_cpus(), rules.max_busy or count)
        kernel = _core.Kernel(factory.model, factory.setting, count, _instruction_set(), threads)
        prototype = factory()
        # The batch's own time limit does the work of the env's TimeLimit as well.
        limits = rules.max_episode_steps, getattr(prototype.spec, "max_episode_steps", None)
        rules = rules._replace(max_episode_steps=min(filter(None, limits), default=0))
        codec = _core.Codec.within_process(copy_if_possible)
        Backend.__init__(self, count, rules, codec)
        self.runner = NativeRunner(codec, count, kernel, factory, prototype)
        assert isinstance(self.driver, _core.LockStepDriver)
        self.driver.step_in_bulk(_core.BulkStepper(kernel))

    def build_call(self, env_ids: Sequence[int]) -> Call:
        return Call("build_row", env_ids, (), "construction")


def _instruction_set() -> str:
    available = _core.instruction_sets()
    chosen = os.environ.get(INSTRUCTION_SET_VARIABLE) or available[0]
    if chosen not in available:
        raise ValueError(
            f"{INSTRUCTION_SET_VARIABLE}={chosen!r} is not valid on this CPU: "
            f"give one of {available}, or unset it"
        )
    return chosen
