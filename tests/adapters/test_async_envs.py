"""Envs whose own methods are `async def`, on the blocking classes."""

import asyncio
import random
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

import fastenv
import fastenv.sb3
from async_envs import (
    BE_CANCELLED,
    MEET,
    WAIT_FOR_EVER,
    WAIT_FOR_RELEASE,
    AsyncClock,
    async_clocks,
)
from compare import assert_same
from placements import in_main_and_workers
from rigs import Clock, clocks, eventually, logged, run_script, zeros

ONE_WORKER = {"workers": 1, "start_method": "fork"}
in_one_shard = pytest.mark.parametrize("where", [{"workers": 0}, ONE_WORKER], ids=str)


def wrapped(factory):
    return gym.wrappers.TransformReward(gym.wrappers.TimeLimit(factory(), 4), lambda r: -r)


@in_main_and_workers
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_mixed_batch_under_wrappers_equals_a_blocking_one(where, mode):
    mixed = [partial(wrapped, each) for each in (*async_clocks(4), clocks(5)[4])]
    plain = [partial(wrapped, each) for each in clocks(5)]
    with (
        fastenv.VectorEnv(mixed, autoreset_mode=mode, **where) as envs,
        fastenv.VectorEnv(plain, autoreset_mode=mode, workers=0) as expected,
    ):
        assert_same(envs.reset(seed=3), expected.reset(seed=3))
        for step in range(12):
            actions = (np.arange(5) + step) % 2
            assert_same(envs.step(actions), expected.step(actions))


def test_sb3_and_monitor():
    envs = fastenv.sb3.VecEnv([lambda f=f: Monitor(f()) for f in async_clocks(3)], workers=0)
    expected = DummyVecEnv(clocks(3))
    envs.seed(1), expected.seed(1)
    assert_same(envs.reset(), expected.reset())
    for _ in range(3):
        found = envs.step(zeros(envs))
        assert_same(found[:3], expected.step(zeros(envs))[:3])
    assert found[3][0]["episode"]["r"] == 6
    assert envs.env_method("double", 5) == [10, 11, 12]
    envs.close()


@in_one_shard
def test_envs_of_one_shard_are_awaited_together(where):
    with fastenv.VectorEnv(async_clocks(3), **where) as envs:
        envs.reset()
        envs.step_async([MEET] * 3)  # None returns until all three have begun.
        assert envs.step_wait(20)[4]["t"].tolist() == [1, 1, 1]


@in_one_shard
def test_a_pool_hands_out_an_env_whose_neighbour_waits(where, tmp_path):
    with fastenv.Pool(async_clocks(2, log=tmp_path / "log"), **where) as pool:
        pool.start()
        pool.recv(2)
        pool.send([WAIT_FOR_RELEASE, 0], [0, 1])
        assert pool.recv(1, timeout=20).env_ids.tolist() == [1]
        assert pool.call_on([1], "double", 1) == (3,)
        Path(f"{tmp_path / 'log'}.release").touch()
        assert pool.get_attr("t") == (1, 1)  # Env 0's call comes after its step.
        assert pool.recv(1, timeout=20).env_ids.tolist() == [0]


async def connect(log):
    env = Clock(log=log)
    env.loop = asyncio.get_running_loop()
    env.heartbeat = env.loop.call_later(0.05, env.note, "beat")

    async def is_at_home():
        return asyncio.get_running_loop() is env.loop

    env.is_at_home = is_at_home
    return env


@in_one_shard
def test_an_async_factorys_loop_serves_its_env_and_runs_between_calls(where, tmp_path):
    with fastenv.VectorEnv([partial(connect, tmp_path / "log")] * 2, **where) as envs:
        assert eventually(lambda: len(logged(tmp_path / "log", "beat")) == 2)
        assert envs.call("is_at_home") == (True, True)


@in_one_shard
def test_close_cancels_a_step_and_awaits_each_envs_close(where, tmp_path):
    with fastenv.VectorEnv(async_clocks(3, log=tmp_path / "log"), **where) as envs:
        envs.reset()
        envs.step_async([0, WAIT_FOR_EVER, 0])
    assert sorted(env_id for env_id, _ in logged(tmp_path / "log", "close")) == [0, 1, 2]


@in_one_shard
@pytest.mark.old_releases
def test_errors_restarts_and_snapshots(where):
    with fastenv.VectorEnv(async_clocks(3), **where) as envs:
        envs.reset(seed=0)
        with pytest.raises(ZeroDivisionError, match="env 1, in step"):
            envs.step([0, 7, 0])
        envs.reset()
        with pytest.raises(RuntimeError, match=r"CancelledError.*env 2"):
            envs.step([0, 0, BE_CANCELLED])
        envs.reset()
        snapshot = envs.snapshot()
        expected = [envs.step(zeros(envs)) for _ in range(5)]
        envs.restore(snapshot)
        assert_same([envs.step(zeros(envs)) for _ in range(5)], expected)
    with fastenv.VectorEnv(async_clocks(3), on_failure="restart", **where) as envs:
        envs.reset()
        assert envs.step([0, 7, 0])[3].tolist() == [False, True, False]
        assert envs.step(zeros(envs))[0][:, 0, 2].tolist() == [2, 0, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("actions", "culprit"), [([0, WAIT_FOR_EVER], 1), ([WAIT_FOR_EVER, 9], 1)])
def test_the_env_that_hangs_is_named_while_others_go_on(actions, culprit):
    with fastenv.Pool(async_clocks(3), env_timeout=1, **ONE_WORKER) as pool:
        pool.start()
        pool.recv(3)
        pool.send([*actions, 0], [0, 1, 2])

        def play():
            while True:
                batch = pool.recv(1)
                pool.send([0], batch.env_ids)

        with pytest.raises(fastenv.EnvTimeoutError) as caught:
            play()
        assert (caught.value.env_id, caught.value.call) == (culprit, "step")


def test_a_death_names_the_env_that_ran_and_a_new_worker_takes_over():
    with fastenv.VectorEnv(async_clocks(2), **ONE_WORKER) as envs:
        envs.reset()
        with pytest.raises(fastenv.WorkerError, match="while env 1 was in step"):
            envs.step([WAIT_FOR_EVER, 8])
    with fastenv.VectorEnv(async_clocks(3), on_failure="restart", **ONE_WORKER) as envs:
        envs.reset()
        assert envs.step([0, 8, 0])[3].all()
        envs.step(zeros(envs))
        envs.step_async([MEET] * 3)
        assert envs.step_wait(20)[4]["t"].tolist() == [1, 1, 1]


class Gambler(AsyncClock):
    async def draw(self):
        first = random.random()
        await asyncio.sleep(0)
        return first, random.random()


def test_private_generators_stay_private_across_awaits():
    factory = lambda: fastenv.adapt(Gambler(), own_global_rng=True)  # noqa: E731
    with fastenv.VectorEnv([factory] * 2, workers=0) as envs:
        envs.reset(seed=5)
        streams = [random.Random(seed) for seed in (5, 6)]
        assert envs.call("draw") == tuple((each.random(), each.random()) for each in streams)


def test_an_adapted_env_blocks_even_inside_the_users_own_loop():
    async def main():
        env = fastenv.adapt(AsyncClock())
        env.reset(seed=0)
        with fastenv.VectorEnv(async_clocks(2), workers=0) as envs:
            envs.reset()
            return env.step(0)[1], env.double(2), envs.step([0, 1])[1].tolist()

    assert asyncio.run(main()) == (1, 4, [1, 1.25])


@pytest.mark.slow
def test_imports_forks_interrupts_and_exit(tmp_path):
    script = """
        import os, signal, sys, threading, warnings
        import fastenv
        print("asyncio" in sys.modules, "greenlet" in sys.modules)
        from async_envs import WAIT_FOR_RELEASE, async_clocks
        warnings.simplefilter("ignore", DeprecationWarning)
        envs = fastenv.VectorEnv(async_clocks(2, log="log"), workers=0)
        envs.reset()
        sys.stdout.flush()
        if os.fork() == 0:
            try:
                envs.step([0, 0])
            except Exception as error:
                print(type(error).__name__)
            print(fastenv.VectorEnv(async_clocks(1), workers=0).call("double", 1), flush=True)
            os._exit(0)
        os.wait()
        envs.step_async([WAIT_FOR_RELEASE, 0])
        try:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            envs.step_wait()
        except KeyboardInterrupt:
            open("log.release", "w").close()
        print(envs.step_wait()[4]["t"])
    """
    lines = run_script(tmp_path, script).splitlines()
    assert lines == ["False False", "ClosedEnvironmentError", "(2,)", "[1 1]"]
    assert len(logged(tmp_path / "log", "close")) == 2


@pytest.mark.parametrize(
    "option", ["on_episode_end", "reset_schedule", "transform_obs", "transform_reward"]
)
def test_an_async_function_that_nothing_would_await_is_refused(option):
    async def function(*_):
        pass

    with pytest.raises(TypeError, match=f"{option}= is `async def`"):
        fastenv.make_vec("CartPole-v1", 1, "sync", {option: function})
