"""Where a step's time goes. It is measured on a second batch, whose envs read the clock."""

from __future__ import annotations

import collections
import os
import statistics
import time
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from fastenv._adapters.adapt import as_gymnasium_env
from fastenv.cli.bench.contenders import Contender
from fastenv.cli.bench.naming import Factory
from fastenv.cli.bench.results import Result
from fastenv.cli.bench.steppers import Stepper

PARTS = ("env", "waiting", "overhead")
MOST_ROUNDS = 7
# Every reading is kept until the turn ends.
_LONGEST_TURN = 2.0
_CALIBRATION_CALLS = 1000
_CALIBRATION_ROUNDS = 5


class Readings(NamedTuple):
    """The clock on the way into and out of each call of one env."""

    pid: int
    times: Sequence[float]


class TimerCost(NamedTuple):
    """The seconds that timing adds to a call: between its two readings, and around them."""

    inside: float
    outside: float


class Stopwatch(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._times = array("d")

    def step(self, action: Any) -> Any:
        self._times.append(time.perf_counter())
        result = self.env.step(action)
        self._times.append(time.perf_counter())
        return result

    def reset(self, **keywords: Any) -> Any:
        self._times.append(time.perf_counter())
        result = self.env.reset(**keywords)
        self._times.append(time.perf_counter())
        return result

    def take_readings(self) -> Readings:
        times, self._times = self._times, array("d")
        return Readings(os.getpid(), times)


class _Empty(gym.Env[Any, Any]):
    def step(self, action: Any) -> Any:
        pass


def _seconds_a_call(step: Callable[[Any], Any]) -> float:
    began = time.perf_counter()
    # Called from C, as the stepping loop calls it.
    collections.deque(map(step, range(_CALIBRATION_CALLS)), maxlen=0)
    return (time.perf_counter() - began) / _CALIBRATION_CALLS


def _timer_cost() -> TimerCost:
    watch = Stopwatch(_Empty())
    inside, whole = [], []
    for _ in range(_CALIBRATION_ROUNDS):
        bare = _seconds_a_call(watch.env.step)
        whole.append(_seconds_a_call(watch.step) - bare)
        inside.append(float(np.diff(watch.take_readings().times)[::2].mean()) - bare)
    within = max(statistics.median(inside), 0.0)
    return TimerCost(within, max(statistics.median(whole) - within, 0.0))


def split_steps(
    boundaries: Sequence[float], readings: Iterable[Readings], cost: TimerCost
) -> dict[str, float]:
    """The seconds of each part of the mean step, as the mean worker lives through it.

    ``boundaries`` is the caller's clock between steps. Every worker has a call in every step.
    """
    by_worker = collections.defaultdict(list)
    for pid, times in readings:
        by_worker[pid].append(np.reshape(times, (-1, 2)))
    firsts, lasts = [], []
    in_envs, calls = 0.0, 0
    for envs in by_worker.values():
        # A worker's calls never overlap, so its entries and its exits sort alike.
        entries, exits = np.sort(np.concatenate(envs), axis=0).T
        edges = np.searchsorted(entries, boundaries)
        firsts.append(entries[edges[:-1]])
        lasts.append(exits[edges[1:] - 1])
        in_envs += float((exits - entries)[edges[0] : edges[-1]].sum())
        calls += int(edges[-1] - edges[0])
    steps = len(boundaries) - 1
    env, calls_each = in_envs / steps / len(by_worker), calls / steps / len(by_worker)
    anyone_busy = np.max(lasts, axis=0) - np.min(firsts, axis=0)
    waiting = float((anyone_busy - np.subtract(lasts, firsts)).mean())
    rest = (boundaries[-1] - boundaries[0]) / steps - env - waiting
    return {
        "env": max(env - calls_each * cost.inside, 0.0),
        "waiting": waiting,
        "overhead": max(rest - calls_each * cost.outside, 0.0),
        "timers": calls_each * sum(cost),
    }


def _with_stopwatch(factory: Factory) -> Stopwatch:
    return Stopwatch(as_gymnasium_env(factory()))


class _Probe:
    def __init__(self, face: Contender, factory: Factory, num_envs: int) -> None:
        stepper = face.build(partial(_with_stopwatch, factory), num_envs)
        assert isinstance(stepper, Stepper)
        self._stepper = stepper
        self._call = getattr(stepper.envs, "env_method", None) or stepper.envs.call
        self._details: dict[str, float] = {}

    def steps_per_second(self, start_at: float, stop_at: float) -> float:
        """Calls of the batch's ``step``, as this rate is not reported."""
        seconds = min(stop_at - start_at, _LONGEST_TURN)
        self._stepper.time_calls(min(start_at, time.perf_counter() + seconds))
        boundaries = self._stepper.time_calls(time.perf_counter() + seconds)
        self._details = split_steps(boundaries, self._call("take_readings"), _timer_cost())
        return (len(boundaries) - 1) / (boundaries[-1] - boundaries[0])

    def details(self) -> dict[str, float]:
        return self._details

    def close(self) -> None:
        self._stepper.close()


def probe(face: Contender) -> Contender:
    return face._replace(build=partial(_Probe, face))


def as_json(result: Result) -> dict[str, Any]:
    row: dict[str, Any] = {"name": result.name, "error": result.error}
    if result.error:
        return row | {"seconds": None, "shares": None, "timer_seconds": None}
    seconds = {part: result.median_of(part) for part in PARTS}
    whole = sum(seconds.values())
    return row | {
        "seconds": seconds,
        "shares": {part: value / whole if whole else 0.0 for part, value in seconds.items()},
        "timer_seconds": result.median_of("timers"),
    }
