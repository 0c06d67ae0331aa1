"""What a batch learns from its envs as they are built, and hosted objects."""

import asyncio
import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import fastenv
import fastenv.sb3
from fastenv._api.hosted import HostedObjects
from placements import in_main_and_workers
from rigs import Clock, clocks, logged


class CountedBox(gym.spaces.Box):
    loads = 0

    def __setstate__(self, state):
        CountedBox.loads += 1
        super().__setstate__(state)


def with_space(high, seed):
    env = Clock()
    env.observation_space = CountedBox(0, high, (1, 3), np.float64, seed=seed)
    return env


def test_each_distinct_space_reaches_the_main_process_once(monkeypatch):
    monkeypatch.setattr(CountedBox, "loads", 0)
    monkeypatch.setattr("fastenv._api.vector_env.batch_differing_spaces", gym.spaces.Tuple)
    highs = [1, 1, 1 + 1e-9, 1, 1, 1 + 1e-9]  # Box's own == takes these for equal.
    factories = [partial(with_space, high, seed) for seed, high in enumerate(highs)]
    with fastenv.VectorEnv(factories, workers=3, context="fork", observation_mode="different") as e:
        assert [space.high[0, 0] for space in e.observation_space] == highs
    assert CountedBox.loads == 2


@in_main_and_workers
def test_a_batch_too_large_for_its_cgroup_is_refused_after_one_env(tmp_path, monkeypatch, where):
    monkeypatch.setattr("fastenv._common.limits.memory_quota", lambda: 3 * 10**6)
    with pytest.raises(ValueError, match="50 observations of 24,000 bytes exceed the limit of 1,0"):
        fastenv.VectorEnv(clocks(50, rows=1000, log=tmp_path / "log"), **where)
    assert len(logged(tmp_path / "log", "build")) == max(where["workers"], 1)


def test_an_env_may_have_none_for_its_metadata():
    class Bare(Clock):
        metadata = None

    with fastenv.sb3.VecEnv([Bare], workers=0) as envs:
        assert envs.metadata == {}


class Counter:
    def __init__(self, total, log):
        self.total, self.log = total, log

    def add(self, number):
        self.total += 1 // number
        return self.total

    async def pid(self):
        await asyncio.sleep(0)
        return os.getpid()

    def close(self):
        (self.log / str(self.total)).touch()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_hosted_object_needs_no_spaces_and_is_called_and_closed(tmp_path, workers):
    factories = [partial(Counter, total, tmp_path) for total in (10, 20)]
    with HostedObjects(factories, {"workers": workers}, "fork") as hosts:
        assert hosts.call_each("add", [(1,), (1,)]) == [11, 21]
        with pytest.raises(ZeroDivisionError, match="env 1, in add"):
            hosts.call_each("add", [(1,), (0,)])
        assert hosts.call_each("add", [(2,), (2,)]) == [12, 21]
        assert len({os.getpid(), *hosts.call_each("pid", [(), ()])}) == 1 + workers
    assert sorted(path.name for path in tmp_path.iterdir()) == ["12", "21"]
