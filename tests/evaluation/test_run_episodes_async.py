"""run_episodes with envs and factories that are `async def`."""

import asyncio
from functools import partial

import gymnasium as gym
import pytest
import torch

from async_envs import until
from fastenv import run_episodes
from placements import in_main_and_workers
from rigs import logged
from rollout_envs import Gambler, Uneven, idle, played_by, scores

both_ways = pytest.mark.parametrize("way", ["policy", "agent"])


class Drawing(Gambler):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + torch.rand(1).item(), *rest


class Awaited(gym.Wrapper):
    """The first step of seed 0 waits for ``gate``, if there is one."""

    def __init__(self, env, gate=None):
        super().__init__(env)
        self.gate = gate

    async def reset(self, *, seed=None, options=None):
        await asyncio.sleep(0)
        return self.env.reset(seed=seed)

    async def step(self, action):
        await asyncio.sleep(0)
        if self.gate and self.env.seed == 0:
            await until(self.gate.exists)
        return self.env.step(action)

    async def close(self):
        await asyncio.sleep(0)
        self.env.close()


class Undeclared(gym.Wrapper):
    def step(self, action):
        return asyncio.sleep(0, self.env.step(action))


def wrapped():
    return gym.wrappers.TimeLimit(Awaited(Drawing()), 99)


async def connected():
    await asyncio.sleep(0)
    return Undeclared(Drawing())


@both_ways
@in_main_and_workers
@pytest.mark.parametrize("env_fn", [wrapped, connected])
def test_episodes_are_those_of_a_blocking_env(way, where, env_fn):
    play = partial(run_episodes, episodes=12, seed=0, **played_by(way, idle))
    assert scores(play(env_fn, num_envs=6, **where)) == scores(play(Drawing, workers=0))


@both_ways
@pytest.mark.parametrize("where", [{"workers": 0}, {"workers": 1, "start_method": "fork"}], ids=str)
def test_one_that_waits_holds_up_no_neighbour_and_is_closed(way, where, tmp_path):
    env_fn = lambda: Awaited(Uneven(log=tmp_path / "log"), tmp_path / "gate")  # noqa: E731
    options = played_by(way, idle) | where
    with run_episodes(env_fn, episodes=4, seed=0, num_envs=2, **options) as run:
        assert [next(run).seed for _ in range(3)] == [1, 2, 3]
    assert len(logged(tmp_path / "log", "close")) == 2
