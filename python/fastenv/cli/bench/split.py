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
from fastenv.cli.bench.steppers import Sample, Stepper

PARTS = ("steps", "resets", "waiting", "overhead", "policy")
MOST_ROUNDS = 7
# Every reading is kept until the turn ends.
_LONGEST_TURN = 2.0
_CALIBRATION_CALLS = 1000
_CALIBRATION_ROUNDS = 5


class Readings(NamedTuple):
    """The clock on the way into and out of each call of one env."""

    pid: int
    times: Sequence[float]
    reset_times: Sequence[float] = ()  # Those of ``times`` that belong to resets.


class TimerCost(NamedTuple):
    """The seconds that timing adds to a call: between its two readings, and around them."""

    inside: float
    outside: float


class Stopwatch(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._times, self._reset_times = array("d"), array("d")

    def step(self, action: Any) -> Any:
        self._times.append(time.perf_counter())
        result = self.env.step(action)
        self._times.append(time.perf_counter())
        return result

    def reset(self, **keywords: Any) -> Any:
        self._times.append(time.perf_counter())
        result = self.env.reset(**keywords)
        self._times.append(time.perf_counter())
        self._reset_times += self._times[-2:]
        return result

    def take_readings(self) -> Readings:
        readings = Readings(os.getpid(), self._times, self._reset_times)
        self._times, self._reset_times = array("d"), array("d")
        return readings


class _Empty(gym.Env[Any, Any]):
    def step(self, action: Any) -> Any:
        pass


def _seconds_per_call(step: Callable[[Any], Any]) -> float:
    began = time.perf_counter()
    # Called from C, as the stepping loop calls it.
    collections.deque(map(step, range(_CALIBRATION_CALLS)), maxlen=0)
    return (time.perf_counter() - began) / _CALIBRATION_CALLS


def _timer_cost() -> TimerCost:
    watch = Stopwatch(_Empty())
    inside, whole = [], []
    for _ in range(_CALIBRATION_ROUNDS):
        bare = _seconds_per_call(watch.env.step)
        whole.append(_seconds_per_call(watch.step) - bare)
        inside.append(float(np.diff(watch.take_readings().times)[::2].mean()) - bare)
    within = max(statistics.median(inside), 0.0)
    return TimerCost(within, max(statistics.median(whole) - within, 0.0))


def split_steps(
    boundaries: Sequence[float], readings: Iterable[Readings], cost: TimerCost, policy: float = 0
) -> dict[str, float]:
    """The seconds of each part of the mean step, as the mean worker lives through it.

    ``boundaries`` is the main process's clock between steps. Every worker has a call in every step.
    """
    by_worker = collections.defaultdict(list)
    in_resets = 0.0
    for pid, times, reset_times in readings:
        by_worker[pid].append(np.reshape(times, (-1, 2)))
        entries, exits = np.reshape(reset_times, (-1, 2)).T
        is_timed = (boundaries[0] <= entries) & (entries < boundaries[-1])
        in_resets += float((exits - entries - cost.inside)[is_timed].sum())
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
    rest = (boundaries[-1] - boundaries[0]) / steps - env - waiting - policy
    resets = max(in_resets, 0.0) / steps / len(by_worker)
    return {
        "steps": max(env - calls_each * cost.inside - resets, 0.0),
        "resets": resets,
        "waiting": waiting,
        "overhead": max(rest - calls_each * cost.outside, 0.0),
        "policy": policy,
        "timers": calls_each * sum(cost),
    }


def _with_stopwatch(factory: Factory) -> Stopwatch:
    return Stopwatch(as_gymnasium_env(factory()))


class _Probe:
    def __init__(self, contender: Contender, factory: Factory, num_envs: int) -> None:
        stepper = contender.build(partial(_with_stopwatch, factory), num_envs)
        assert isinstance(stepper, Stepper)
        self._stepper = stepper
        self._call = getattr(stepper.envs, "env_method", None) or stepper.envs.call
        self._details: dict[str, float] = {}

    def add_pause(self, seconds: float) -> None:
        self._stepper.add_pause(seconds)

    def steps_per_second(self, start_at: float, stop_at: float) -> float:
        """Counts resets as steps, as this rate is not reported."""
        seconds = min(stop_at - start_at, _LONGEST_TURN)
        self._stepper.clock_calls(min(start_at, time.perf_counter() + seconds), 2)
        return self._split(time.perf_counter() + seconds, 2).steps_per_second

    def skip_to_mid_episode(self, length: float) -> tuple[float, int]:
        return self._stepper.skip_to_mid_episode(length)

    def run_calls(self, calls: int) -> Sample:
        return self._split(0, calls)

    def _split(self, deadline: float, least_calls: int) -> Sample:
        stepper = self._stepper
        boundaries = stepper.clock_calls(deadline, least_calls)
        readings = self._call("take_readings")
        self._details = split_steps(boundaries, readings, _timer_cost(), stepper.pause_seconds)
        rows, seconds = (len(boundaries) - 1) * len(readings), boundaries[-1] - boundaries[0]
        return Sample(rows / seconds, seconds, self._details)

    def details(self) -> dict[str, float]:
        return self._details

    def close(self) -> None:
        self._stepper.close()


def probe(contender: Contender) -> Contender:
    return contender._replace(build=partial(_Probe, contender))


def as_json(result: Result) -> dict[str, Any]:
    row: dict[str, Any] = {"name": result.name, "error": result.error}
    if result.error:
        return row | {"seconds": None, "shares": None, "timer_seconds": None}
    seconds = {part: result.mean_of(part) for part in PARTS}
    whole = sum(seconds.values())
    return row | {
        "seconds": seconds,
        "shares": {part: value / whole if whole else 0.0 for part, value in seconds.items()},
        "timer_seconds": result.mean_of("timers"),
    }
