"""Building a worker's envs, and declining those that may disturb the others."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

import fastenv._core as _core
from fastenv._common.errors import summary_of
from fastenv._common.global_streams import GlobalStreams
from fastenv._common.pickling import dumps_for_main
from fastenv._isolation import Findings, inspect_env, inspect_factory, inspection_key
from fastenv._worker import deadline
from fastenv._worker.env_streams import EnvStreams, StreamSeeds
from fastenv._worker.recipe import FORK_ADVICE, BuildRequest, Outcome, Recipe
from fastenv._worker.report import Report, Status
from fastenv._worker.runner import EnvRunner
from fastenv._worker.script_streams import ScriptSeeds, separate
from fastenv._worker.signals import Handlers


@dataclass
class Preloaded:
    """What a worker has from the process that it was forked from, or loads for itself."""

    seeds: ScriptSeeds
    specs: dict[str, EnvSpec] = field(default_factory=dict)
    recipes: Sequence[Recipe] = ()
    unseeded_generators: list[Any] = field(default_factory=list)
    handlers: Handlers = field(default_factory=dict)
    refusal: str | None = None  # Why no env can be built as the script had it.


class WorkerRunner(EnvRunner):
    def __init__(self, env_ids: range, slots_file: int, preloaded: Preloaded, report: Report):
        codec = _core.Codec.between_processes(dumps_for_main, pickle.loads)
        super().__init__(codec, env_ids, in_worker=True, slots_file=slots_file)
        self.status = Status()
        self.leaving = ""  # What it waits for between envs, once the main process has hung up.
        self._report = report
        self._preloaded = preloaded
        self._is_shared = len(env_ids) > 1
        # For imports, which must give the same in every worker.
        self._import_streams = GlobalStreams(preloaded.seeds.numpy)
        self._findings: dict[Hashable, Findings] = {}
        self._refusal: Outcome | None = None  # Once it takes no more envs.
        self._not_yet_reset: set[int] = set()
        self._closing: set[int] = set()
        self._builds: dict[int, tuple[StreamSeeds, bool]] = {}  # And whether it is a rebuild.
        self._last_seeds: dict[int, int] = {}

    def load_and_build(self, env_id: int, *request: Any) -> Outcome:
        number, pickled, may_defer, rebuilds, script_seeds = BuildRequest(*request)
        if self._preloaded.refusal is not None:
            raise pickle.UnpicklingError(self._preloaded.refusal)
        if self.oversize is not None:
            return Outcome(self.oversize, None)
        self._import_streams.activate()
        with deadline.importing():
            recipe = self._preloaded.recipes[number] if pickled is None else _load(pickled)
            functions = recipe.factory, recipe.transform_obs, recipe.transform_reward
            # Each time, as an import may have replaced what the script registered.
            gym.registry.update(self._preloaded.specs)
            before = self._inspected(functions, lambda: inspect_factory(functions, may_import=True))
            gym.registry.update(self._preloaded.specs)
        if may_defer and before.reasons:
            self._refusal = self._refusal or Outcome(None, None)
            return Outcome(None, before.reasons[0])
        if may_defer and self._refusal is not None:
            return self._refusal
        if number or rebuilds:  # The first env goes on with the script's own streams.
            separate(self._preloaded.unseeded_generators, number + (rebuilds << 32))
        self._preloaded.unseeded_generators = []
        seeds = ScriptSeeds(*script_seeds) if script_seeds else self._preloaded.seeds
        self._builds[env_id] = seeds.for_env(number), rebuilds > 0
        self._last_seeds.pop(env_id, None)
        if before.draws or not before.is_complete or not self._is_shared:
            self._start_streams(env_id)
        description = self.build(env_id, recipe)
        if before.reasons or not before.is_complete:  # Or else it starts no process.
            self._not_yet_reset.add(env_id)
            self.status.mark_ready()
        if not self._is_shared:
            return Outcome(description, None)
        env = self.envs[env_id]
        with deadline.importing():
            after = self._inspected(functions, lambda: inspect_env(env, functions), env)
        if not (after.draws or before.draws):
            self.streams.pop(env_id, None)
            self.stepper.call_before_turns(env_id, None)
        elif env_id not in self.streams:
            self._start_streams(env_id)
        self.may_share_objects |= bool(before.reasons or after.reasons)
        if after.reasons:
            self._refusal = Outcome(None, f"it follows env {env_id}, where {after.reasons[0]}")
        return Outcome(description, next(iter(after.reasons), None))

    def _inspected(
        self, functions: Sequence[Any], inspect: Callable[[], Findings], env: Any = None
    ) -> Findings:
        key = inspection_key(functions, env)
        if key not in self._findings:
            self._findings[key] = inspect()
        return self._findings[key]

    def _start_streams(self, env_id: int) -> None:
        seeds, is_rebuilt = self._builds[env_id]
        streams = EnvStreams(seeds, is_rebuilt=is_rebuilt)
        self.streams[env_id] = streams
        self.stepper.call_before_turns(env_id, streams.activate)

    def _receive(self, env_id: int, value: Any) -> None:
        """An env whose code does not draw may be handed code that does, such as an opponent."""
        if env_id not in self.streams and not _is_plain_data(value):
            self._start_streams_late(env_id)

    def _start_streams_late(self, env_id: int) -> None:
        if env_id not in self.streams:
            self._start_streams(env_id)
            if env_id in self._last_seeds:  # It has drawn nothing since.
                self.streams[env_id].seed_for_reset(self._last_seeds[env_id])

    def set_outer(self, env_id: int, name: str, value: Any) -> None:
        self._receive(env_id, value)
        super().set_outer(env_id, name, value)

    def set_inner(self, env_id: int, name: str, value: Any) -> None:
        self._receive(env_id, value)
        super().set_inner(env_id, name, value)

    def set_innermost(self, env_id: int, name: str, value: Any) -> None:
        self._receive(env_id, value)
        super().set_innermost(env_id, name, value)

    def invoke(self, env_id: int, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args or kwargs:  # MaskablePPO calls every env at every step, with neither.
            self._receive(env_id, (args, kwargs))
        return super().invoke(env_id, name, args, kwargs)

    def get_or_invoke(
        self, env_id: int, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if args or kwargs:
            self._receive(env_id, (args, kwargs))
        return super().get_or_invoke(env_id, name, args, kwargs)

    def prepare_restore(self, env_id: int, captured: bytes | None, *scope: bool) -> None:
        self._start_streams_late(env_id)  # The saved env may have been handed such code.
        super().prepare_restore(env_id, captured, *scope)

    def reset_with(self, env_id: int, keywords: dict[str, Any]) -> Any:
        self._receive(env_id, keywords.get("options"))
        if keywords.get("seed") is not None:
            self._last_seeds[env_id] = keywords["seed"]
        result = super().reset_with(env_id, keywords)
        if env_id in self._not_yet_reset:
            self._not_yet_reset.remove(env_id)
            self.status.mark_ready()
        return result

    def remove(self, env_id: int) -> None:
        if env_id not in self.envs:
            return super().remove(env_id)
        if env_id in self.streams:
            self.streams[env_id].activate()
        self._closing.add(env_id)
        self.report_closing(f"env {min(self._closing)} to close")
        try:
            return super().remove(env_id)
        finally:
            self._closing.remove(env_id)
            self.report_closing(f"env {min(self._closing)} to close" if self._closing else None)

    def report_closing(self, awaited: str | None) -> None:
        """None goes back to serving, unless the worker is leaving."""
        self.status.closing = awaited or self.leaving
        self._report.write_status(self.status)


def _is_plain_data(value: Any, depth: int = 0) -> bool:
    if type(value) in (dict, list, tuple) and depth < 8:
        parts = value.values() if type(value) is dict else value
        return all(_is_plain_data(part, depth + 1) for part in parts)
    if isinstance(value, (np.ndarray, np.generic)):
        return not value.dtype.hasobject
    return type(value) in (type(None), bool, int, float, str, bytes)


def _load(pickled_recipe: bytes) -> Recipe:
    try:
        recipe: Recipe = pickle.loads(pickled_recipe)
    except Exception as error:
        raise pickle.UnpicklingError(
            "the factory, or a transform, cannot be unpickled in its worker "
            f"({summary_of(error)}). {FORK_ADVICE}"
        ) from error
    return recipe
