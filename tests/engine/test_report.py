"""``report()`` puts time where it was spent. A sleep is a lower bound, whatever the load."""

import asyncio
import json
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import fastenv
from fastenv._engine.report import Setup, Times, advise, split
from looking import Looker


class Slow(Looker):
    def __init__(self, step=0.0, reset=0.0):
        self.seconds = step, reset

    def reset(self, **keywords):
        time.sleep(self.seconds[1])
        return super().reset(**keywords)

    def step(self, action):
        time.sleep(self.seconds[0])
        return super().step(action)[0], 0.0, True, False, {}


@pytest.mark.parametrize("workers", [0, 2])
def test_each_part_holds_its_sleeps_and_all_add_up(workers):
    env_fns = [partial(Slow, 0.02, 0.04), partial(Slow, 0.0, 0.04)]
    with fastenv.VectorEnv(env_fns, workers=workers, autoreset_mode="SameStep") as envs:
        began = time.monotonic()
        envs.reset()
        for _ in range(3):
            time.sleep(0.03)
            envs.step([0, 0])
        elapsed, report = time.monotonic() - began, envs.report()
    seconds, at_once = report["seconds"], workers or 1
    assert seconds["steps"] >= 0.99 * 3 * 0.02 / at_once
    assert seconds["resets"] >= 0.99 * 8 * 0.04 / at_once
    assert seconds["user"] >= 3 * 0.03
    assert min(seconds.values()) >= 0
    assert sum(seconds.values()) <= elapsed
    assert report["steps"] == 6
    assert json.loads(json.dumps(report)) == report


def test_a_pool_and_asyncio_count_their_waits_as_the_envs():
    with fastenv.Pool([partial(Slow, 0.0, 0.2)], workers=1) as pool:
        pool.start()
        pool.recv()
        seconds = pool.report()["seconds"]
    assert seconds["resets"] > seconds["steps"] >= 0

    async def run():
        async with fastenv.aio.VectorEnv([partial(Slow, 0.0, 0.2)], workers=1) as envs:
            await envs.reset()
            return (await envs.report())["seconds"]

    seconds = asyncio.run(run())
    assert seconds["resets"] > seconds["steps"] >= 0


@pytest.mark.parametrize("mode", [None, "native"])
@pytest.mark.old_releases
def test_it_prints_through_wrappers(mode):
    from stable_baselines3.common.vec_env import VecNormalize

    envs = VecNormalize(fastenv.sb3.make_vec("CartPole-v1", 4, mode))
    envs.reset()
    envs.step(np.zeros(4, int))
    report = envs.report()
    envs.close()
    assert report["seconds"]["steps"] > 0
    for words in ("4 env steps", "slowest worker", "Placement, envs 0-3", "Fusing", "Advice"):
        assert words in str(report)


def test_it_names_what_is_fused():
    with fastenv.make_vec("Hopper-v5", 1, "sync") as envs:
        text = str(gym.wrappers.vector.NormalizeReward(envs).unwrapped.report())
    assert "HopperEnv" in text
    assert "step the envs first" in text


def test_envs_that_wait_in_turn_are_advised_a_worker_each():
    with fastenv.VectorEnv([partial(Slow, 0.1)] * 4, workers=1) as envs:
        envs.reset()
        assert envs.report()["advice"]["reason"] == "step the envs first."
        envs.step([0] * 4)
        report = envs.report()
    assert "take turns at it; pass workers=4." in report["advice"]["reason"]


@pytest.mark.parametrize("workers", [0, 1])
def test_async_envs_are_not_advised_more_workers(workers):
    class Waits(Looker):
        async def step(self, action):
            await asyncio.sleep(0.2)
            return super().step(action)

    with fastenv.VectorEnv([Waits] * 4, workers=workers) as envs:
        envs.reset()
        envs.step([0] * 4)
        assert "speed up what they wait for" in envs.report()["advice"]["reason"]


def test_a_slow_first_reset_is_counted_but_is_no_reason_for_spares():
    with fastenv.VectorEnv([partial(Slow, 0.05, 0.5)] * 2, workers=2) as envs:
        envs.reset()
        envs.step([0, 0])
        assert envs.report()["seconds"]["resets"] > 0.25
        assert envs.report()["advice"]["change"] != "spares"
        envs.step([0, 0])
        assert envs.report()["advice"]["change"] == "spares"


LOCK_STEP = Setup(
    workers=4,
    cpus=4,
    is_pool=False,
    has_spares=False,
    is_native=False,
    envs=16,
    cpu_share=1,
    is_async=False,
)
BALANCED = Times(1, 0.1, 8, 31.6, 7.9, 0, 7.95, 7.95, 1000)


@pytest.mark.parametrize(
    ("times", "setup", "change"),
    [
        ({}, {}, None),
        ({"user": 30}, {}, "learner"),
        ({"mean_work": 3, "total_work": 12, "mean_resets": 2, "slowest_steps": 1}, {}, "spares"),
        ({"mean_work": 3, "total_work": 12}, {}, "pool"),
        ({"mean_work": 3, "total_work": 12}, {"is_pool": True}, "more envs"),
        ({"mean_work": 0.5, "total_work": 2, "slowest": 1, "slowest_steps": 1}, {}, "workers=0"),
        ({"own": 5}, {}, "more envs"),
        ({"own": 20, "total_work": 2, "mean_work": 0.5, "slowest": 1}, {}, "workers=0"),
        ({"total_work": 8}, {"workers": 0}, "workers"),
        ({"total_work": 7.9}, {"workers": 1}, "workers"),
        ({"total_work": 7.9}, {"workers": 1, "cpu_share": None}, None),
        ({"total_work": 7.9}, {"workers": 1, "cpu_share": 0.02}, None),
        ({"user": 0, "mean_work": 4, "total_work": 64}, {"workers": 16, "cpu_share": 0.5}, None),
        ({"user": 0, "mean_work": 4, "total_work": 64}, {"workers": 16, "cpu_share": 0.02}, "pool"),
        ({"total_work": 8, "rounds": 10**6}, {"workers": 0}, None),
    ],
)
def test_the_advice(times, setup, change):
    times = BALANCED._replace(**times)
    assert advise(times, LOCK_STEP._replace(**setup))["change"] == change
    assert sum(split(times).values()) == pytest.approx(times.user + times.own + times.waiting)
