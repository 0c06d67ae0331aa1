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
    """Sums the seconds inside each layer. The steps that a reset takes count as the reset."""

    def __init__(self, layers: list[Any]) -> None:
        self.in_steps, self.in_resets = [0.0] * len(layers), [0.0] * len(layers)
        self.current = self.in_steps
        for index, layer in enumerate(layers):
            layer.step, layer.reset = (
                self._timed(each, index) for each in (layer.step, layer.reset)
            )

    def _timed(self, method: Callable[..., Any], index: int) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            result = method(*args, **kwargs)
            self.current[index] += time.perf_counter() - began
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
        matter = timers.in_resets[0] * held_up > _SHARE_THAT_MATTERS * timers.in_steps[0]
        if not matter or ended >= _FEWEST_EPISODES or elapsed >= most_seconds:
            break
    names = [type(layer).__name__ for layer in layers]
    own = zip(names, _own(timers.in_steps, steps), _own(timers.in_resets, resets), strict=True)
    return Profile(
        timers.in_steps[0] / steps,
        timers.in_resets[0] / resets,
        steps_of_ended / ended if ended else None,
        matter,
        mostly_waits,
        list(itertools.starmap(Layer, own)),
    )


def _own(totals: list[float], calls: int) -> list[float]:
    return [max(outer - inner, 0) / calls for outer, inner in itertools.pairwise([*totals, 0])]
