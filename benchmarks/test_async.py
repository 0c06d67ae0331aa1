"""Async envs against the ideal rate, and how free fastenv.aio leaves the event loop."""

import asyncio
import itertools
import time

import gymnasium as gym
import numpy as np
import pytest

import fastenv
from fastenv import aio
from figures import means

COUNT, WAIT_SECONDS, STEPS = 256, 0.01, 20


class Client(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (4,))
    action_space = gym.spaces.Discrete(2)
    observation = np.zeros(4, np.float32)

    async def reset(self, *, seed=None, options=None):
        return self.observation, {}

    async def step(self, action):
        await asyncio.sleep(WAIT_SECONDS)
        return self.observation, 1.0, False, False, {}


class Thinker:
    def reset(self):
        return 0

    def step(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass


def test_envs_that_wait(measure, report, short):
    """The target is 70% of the ideal. Plain asyncio.gather, in one process, is there for scale."""
    actions, clients = np.zeros(COUNT, np.int64), [Client() for _ in range(COUNT)]

    async def gather():
        for _ in range(STEPS):
            await asyncio.gather(*(each.step(0) for each in clients))

    def lock_step():
        for _ in range(STEPS):
            envs.step(actions)

    def first_ready():
        pool.send(actions, np.arange(COUNT))
        for _ in range(4 * (STEPS - 1)):
            pool.send(actions[: COUNT // 4], pool.recv(COUNT // 4).env_ids)
        pool.recv(COUNT)

    plays = {"VectorEnv": lock_step, "Pool": first_ready, "gather": lambda: asyncio.run(gather())}
    seconds = {name: [] for name in plays}

    def one_round():
        for name, play in plays.items():
            began = time.perf_counter()
            play()
            seconds[name].append((time.perf_counter() - began) / STEPS)
        return seconds["VectorEnv"][-1] / COUNT

    factories = [Client] * COUNT
    with (
        fastenv.VectorEnv(factories, workers=2) as envs,
        fastenv.Pool(factories, workers=2) as pool,
    ):
        envs.reset()
        pool.start()
        pool.recv(COUNT)
        measure(one_round, rounds=2 if short else 15)
    for name, rounds in seconds.items():
        step = means(rounds)
        title = "256 async envs that wait 10 ms, in 2 workers"
        report(title, name, steps_per_second=COUNT / step, share_of_ideal=WAIT_SECONDS / step)


@pytest.mark.parametrize("workers", [1, 0])
def test_ticker(workers, measure, report, short):
    """A 1 ms ticker, while an env computes for a second and, for scale, while nothing does."""
    length = 0.1 if short else 1.0
    gaps = {"computing": [], "idle": []}

    async def longest_gap(work):
        task, ticks = asyncio.create_task(work), [time.perf_counter()]
        while not task.done():
            await asyncio.sleep(0.001)
            ticks.append(time.perf_counter())
        await task
        return max(later - earlier for earlier, later in itertools.pairwise(ticks))

    async def one_round():
        async with aio.Env(Thinker, workers=workers) as env:
            gaps["computing"].append(await longest_gap(env.step(length)))
            gaps["idle"].append(await longest_gap(asyncio.sleep(length)))
        return gaps["computing"][-1]

    measure(lambda: asyncio.run(one_round()), rounds=1 if short else 3)
    report(
        "The longest gap of a 1 ms ticker on the main process's loop, in ms",
        f"workers={workers}",
        **{name: 1000 * means(each) for name, each in gaps.items()},
    )
