"""One env on its own: what a step and a reset cost in each layer, and how long episodes are."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym

from fastenv._common.signatures import wrapper_chain
from fastenv.cli.bench.steppers import SEED, sample_actions

# Resets that could take this share of a batch's time are not left to chance.
_SHARE_THAT_MATTERS = 0.03
_FEWEST_EPISODES = 3


class Layer(NamedTuple):
    """Its own seconds in one step and in one reset, without those of the layers inside it."""

    name: str
    step_seconds: float
    reset_seconds: float


class Profile(NamedTuple):
    """``episode_length`` is the mean, in steps, or None if no episode ended."""

    step_seconds: float
    reset_seconds: float
    episode_length: float | None
    resets_matter: bool
    mostly_waits: bool
    layers: list[Layer]

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"layers": [layer._asdict() for layer in self.layers]}


class _LayerTimers:
    """Sums each layer's own seconds. The steps that a reset takes count as the reset.

    A layer may call any other, or itself, as LunarLander's ``reset`` calls its ``step``.
    """

    def __init__(self, layers: list[Any]) -> None:
        self.in_steps, self.in_resets = [0.0] * len(layers), [0.0] * len(layers)
        self.current = self.in_steps
        self._counted = 0.0
        for index, layer in enumerate(layers):
            layer.step, layer.reset = (
                self._timed(each, index) for each in (layer.step, layer.reset)
            )

    def _timed(self, method: Callable[..., Any], index: int) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            counted, began = self._counted, time.perf_counter()
            result = method(*args, **kwargs)
            own = time.perf_counter() - began - (self._counted - counted)
            self.current[index] += own
            self._counted += own
            return result

        return call


def profile_env(
    env: gym.Env[Any, Any], num_envs: int, cpus: int, least_seconds: float, most_seconds: float
) -> Profile:
    """Plays until a few episodes have ended, or resets have proved too rare or quick to matter."""
    actions = itertools.cycle(action for (action,) in sample_actions(env.action_space, 1))
    env.reset(seed=SEED)  # A first reset may load what later ones reuse.
    layers = wrapper_chain(env)
    timers = _LayerTimers(layers)
    began, cpu_began = time.perf_counter(), time.process_time()
    steps = resets = steps_of_ended = 0
    is_over = True
    while True:
        if is_over:
            timers.current, resets = timers.in_resets, resets + 1
            env.reset()
            timers.current = timers.in_steps
        result = env.step(next(actions))
        steps += 1
        if is_over := bool(result[2] or result[3]):
            steps_of_ended = steps
        if (elapsed := time.perf_counter() - began) < least_seconds:
            continue
        ended = resets - 1 + is_over
        # In lock step, one env's reset holds up all the envs that would be stepping beside it.
        mostly_waits = time.process_time() - cpu_began < elapsed / 2
        held_up = num_envs if mostly_waits else min(cpus, num_envs)
        matter = sum(timers.in_resets) * held_up > _SHARE_THAT_MATTERS * sum(timers.in_steps)
        if not matter or ended >= _FEWEST_EPISODES or elapsed >= most_seconds:
            break
    own = zip(layers, timers.in_steps, timers.in_resets, strict=True)
    return Profile(
        sum(timers.in_steps) / steps,
        sum(timers.in_resets) / resets,
        steps_of_ended / ended if ended else None,
        matter,
        mostly_waits,
        [Layer(type(layer).__name__, step / steps, reset / resets) for layer, step, reset in own],
    )
