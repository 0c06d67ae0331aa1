"""Finds the layers of an env that can be fused, and steps the env with them in place."""

from __future__ import annotations

import importlib
import sys
from collections import Counter
from typing import Any

import gymnasium as gym

from fastenv._adapters.adapter import Adapter
from fastenv._common.errors import summary_of
from fastenv._common.signatures import layers_of
from fastenv._fusion import compiled
from fastenv._fusion.copying import may_copy_shallowly
from fastenv._fusion.runs import Refusal, Run

# From the innermost env's base class to the module whose `fuse(layers)` yields runs and refusals.
# The class only chooses whom to ask. What is fused is decided by each layer's code.
FAMILIES = {
    "gymnasium.envs.mujoco.mujoco_env.MujocoEnv": "fastenv._fusion.mujoco",
    "ale_py.env.AtariEnv": "fastenv._fusion.atari",
}


class FusedEnv:
    """Has the ``step`` and ``reset`` of an env. The env itself is unchanged between calls."""

    def __init__(self, env: Any, *, is_enabled: bool = True) -> None:
        self._env = env
        self._default_reason = "fastenv has no compiled step for it" if is_enabled else "fuse=False"
        layers = _layers_of(env)
        found = _plan(layers) if is_enabled else []
        # By identity, so that a layer which is replaced can be freed.
        self._refusals: dict[int, list[str]] = {id(layer): [] for layer in layers}
        for each in found:
            if isinstance(each, Refusal):
                self._refusals[id(each.layer)].append(each.reason)
        self._shortcuts = [
            (run, compiled.Shortcut(run.layers[0], run.method, run.fast, run.guard))
            for run in found
            if isinstance(run, Run)
        ]
        replacements = [(run.layers[0], run.method, each) for run, each in self._shortcuts]
        self.step = compiled.Overlay(replacements, env, "step")
        self.reset = compiled.Overlay(replacements, env, "reset")

    @property
    def fastest(self) -> Any:
        """What to step: this object, or the env itself if none of it is fused."""
        return self if self._shortcuts else self._env

    def report(self) -> list[dict[str, Any]]:
        """An entry for each layer, outermost first, as the batch classes' ``fusion`` describes."""
        return [self._describe(layer) for layer in _layers_of(self._env)]

    def _describe(self, layer: Any) -> dict[str, Any]:
        own = [pair for pair in self._shortcuts if any(layer is each for each in pair[0].layers)]
        calls: Counter[str] = Counter()
        for run, shortcut in own:
            calls[run.method] += shortcut.fused_calls
        reasons = [shortcut.reason for _, shortcut in own if shortcut.reason]
        reasons += self._refusals.get(id(layer), ["it was put in place after the env was built"])
        steps = [shortcut for run, shortcut in own if run.method != "reset"]
        return {
            "layer": type(layer).__name__,
            "fused": bool(steps) and not any(shortcut.reason for shortcut in steps),
            "reason": next(iter(reasons), None if own else self._default_reason),
            "calls": dict(calls),
        }


def _layers_of(env: Any) -> list[Any]:
    """Down to the first that is no wrapper. An env that merely holds another may replace it."""
    layers = layers_of(env)
    ends = (n for n, each in enumerate(layers, 1) if not isinstance(each, (gym.Wrapper, Adapter)))
    return layers[: next(ends, None)]


def _plan(layers: list[Any]) -> list[Run | Refusal]:
    try:
        found = _ask_family(layers)
        copiers = [each for each in layers if may_copy_shallowly(each)] if found else []
    except Exception as error:  # The env works without fusing.
        return [Refusal(layers[-1], f"fastenv could not inspect it: {summary_of(error)}")]
    if copiers:
        reason = f"{type(copiers[-1]).__name__} may copy the attributes of a layer"
        return [Refusal(layer, reason) for layer in layers]
    return found


def _ask_family(layers: list[Any]) -> list[Run | Refusal]:
    for base, family in FAMILIES.items():
        module, _, name = base.rpartition(".")
        # An env of this family has imported its base class already.
        if issubclass(type(layers[-1]), getattr(sys.modules.get(module), name, ())):
            return list(importlib.import_module(family).fuse(layers))
    return []
