"""Each way of stepping envs behind one interface, so that all are driven and counted alike."""

from __future__ import annotations

import abc
import copy
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from fastenv._spaces.layout import is_array_space

SEED = 0
_DISTINCT_ACTIONS = 1024
_ACTIONS_IN_A_CYCLE = 16_384
_FEWEST_BATCHES = 16
_SECONDS_BETWEEN_CLOCK_READS = 0.0005


class Sample(NamedTuple):
    """What one turn measured."""

    steps_per_second: float
    seconds: float
    details: Mapping[str, float] = {}  # From the stepper's `details()`, if it has that.


class Timed(Protocol):
    def steps_per_second(self, start_at: float, stop_at: float) -> float:
        """Steps untimed until ``start_at``, then timed until ``stop_at``, on ``perf_counter``."""

    def close(self) -> None: ...


def sample_actions(space: Any, num_envs: int) -> list[list[Any]]:
    """Batches of one action per env. They are seeded, so every process draws the same."""
    space = copy.deepcopy(space)
    space.seed(SEED)
    pool = [space.sample() for _ in range(_DISTINCT_ACTIONS)]
    shape = (max(_ACTIONS_IN_A_CYCLE // num_envs, _FEWEST_BATCHES), num_envs)
    picks = np.random.default_rng(SEED).integers(len(pool), size=shape)
    return [[pool[pick] for pick in batch] for batch in picks]


def _as_columns(space: gym.Space[Any], rows: list[Any]) -> Any:
    columns: Any = create_empty_array(space, len(rows))
    return concatenate(space, rows, columns)


def _each_after(seconds: float, items: Iterator[Any]) -> Iterator[Any]:
    for item in items:
        until = time.perf_counter() + seconds
        while time.perf_counter() < until:
            pass
        yield item


class Stepper(abc.ABC):
    """Takes over an env or a batch, resets it, and steps it through pre-sampled actions."""

    calls_per_reset = 0

    def __init__(self, envs: Any, actions: list[Any]) -> None:
        self.envs = envs
        self.pause_seconds = 0.0
        self._actions: Iterator[Any] = itertools.cycle(actions)
        self._calls_made = 0

    def add_pause(self, seconds: float) -> None:
        """Before each step, computes for that long, as a policy does."""
        self.pause_seconds += seconds
        self._actions = _each_after(seconds, self._actions)

    @abc.abstractmethod
    def advance(self, calls: int) -> None:
        """Calls ``step`` that many times."""

    @abc.abstractmethod
    def count_steps(self, calls: int) -> int:
        """The env steps made by the ``calls`` since the last count. A reset is not a step."""

    def steps_per_second(self, start_at: float, stop_at: float) -> float:
        self.count_steps(self._advance_until(start_at, 1))
        began = time.perf_counter()
        # Of two calls in a row, at least one is not an autoreset.
        calls = self._advance_until(stop_at, 2)
        seconds = time.perf_counter() - began
        return self.count_steps(calls) / seconds

    def skip_to_mid_episode(self, length: float) -> tuple[float, int]:
        """Returns the calls of ``step`` that an episode takes, and the number of envs.

        Timing begins half an episode from where the first ones end. Then a whole number of
        episodes holds its share of resets, even if their lengths vary a little.
        """
        period = length + self.calls_per_reset
        self.run_calls(max(round((period / 2 - self._calls_made) % period), 1))
        return period, getattr(self.envs, "num_envs", 1)

    def run_calls(self, calls: int) -> Sample:
        began = time.perf_counter()
        self.advance(calls)
        seconds = time.perf_counter() - began
        self._calls_made += calls
        return Sample(self.count_steps(calls) / seconds, seconds)

    def _advance_until(self, deadline: float, chunk: int) -> int:
        calls = 0
        now = time.perf_counter()
        while not calls or now < deadline:
            self.advance(chunk)
            calls += chunk
            before, now = now, time.perf_counter()
            if now - before < _SECONDS_BETWEEN_CLOCK_READS:
                chunk *= 2
        self._calls_made += calls
        return calls

    def close(self) -> None:
        self.envs.close()


class GymnasiumStepper(Stepper):
    """For Gymnasium's default mode, in which the call after a done resets instead of stepping."""

    calls_per_reset = 1

    def __init__(self, envs: Any) -> None:
        space = envs.single_action_space
        batches = sample_actions(space, envs.num_envs)
        super().__init__(envs, [_as_columns(space, rows) for rows in batches])
        self._flags = bytearray()
        self._resets_due = 0
        envs.reset(seed=SEED)

    def advance(self, calls: int) -> None:
        step, flags = self.envs.step, self._flags
        for actions in itertools.islice(self._actions, calls):
            _, _, terminated, truncated, _ = step(actions)
            # Only noted here: NumPy arithmetic would be timed as part of the step.
            flags += terminated.tobytes()
            flags += truncated.tobytes()

    def count_steps(self, calls: int) -> int:
        flags, self._flags = self._flags, bytearray()
        both = np.frombuffer(flags, np.bool_).reshape(calls, 2, -1)
        done = both[:, 0] | both[:, 1]
        resets = self._resets_due + int(done[:-1].sum())
        self._resets_due = int(done[-1].sum())
        return int(done.size) - resets


class SB3Stepper(Stepper):
    """SB3 resets within the call that ends an episode, so every row of every call is a step."""

    def __init__(self, envs: Any) -> None:
        space = envs.action_space
        batches = sample_actions(space, envs.num_envs)
        if is_array_space(space):
            batches = [_as_columns(space, rows) for rows in batches]
        super().__init__(envs, batches)
        envs.seed(SEED)
        envs.reset()

    def advance(self, calls: int) -> None:
        step = self.envs.step
        for actions in itertools.islice(self._actions, calls):
            step(actions)

    def count_steps(self, calls: int) -> int:
        return calls * int(self.envs.num_envs)


class BareStepper(Stepper):
    """One env in a plain loop, with no batch to fill."""

    def __init__(self, env: Any, env_id: int) -> None:
        super().__init__(env, [action for (action,) in sample_actions(env.action_space, 1)])
        env.reset(**({"seed": SEED + env_id} if isinstance(env, gym.Env) else {}))

    def advance(self, calls: int) -> None:
        step, reset = self.envs.step, self.envs.reset
        for action in itertools.islice(self._actions, calls):
            result = step(action)
            # Under the old convention, with four values, both of these are `done`.
            if result[2] or result[-2]:
                reset()

    def count_steps(self, calls: int) -> int:
        return calls
