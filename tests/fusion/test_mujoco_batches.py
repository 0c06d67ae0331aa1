"""Fused MuJoCo envs in workers, under wrappers, through snapshots and restarts, and in training."""

import asyncio
import os
import signal
import sys
from contextlib import closing
from functools import partial

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import fastenv
import fastenv.aio
import fastenv.sb3
from compare import assert_same
from mujoco_twins import make


def cleanrl(env_id):
    env = gym.wrappers.ClipAction(gym.wrappers.FlattenObservation(make(env_id)))
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))


def actions_for(envs, steps, seed=0):
    shape = steps, envs.num_envs, envs.get_attr("model")[0].nu
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def fused_steps(envs):
    return [layers[-1]["calls"].get("step", 0) for layers in envs.fusion]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(
    "factory",
    [partial(make, "Humanoid-v5"), partial(cleanrl, "Hopper-v4")],
    ids=["bare", "wrapped"],
)
def test_against_sync_vector_env(factory, mode):
    with (
        fastenv.VectorEnv([factory] * 4, workers=2, autoreset_mode=mode) as ours,
        closing(gym.vector.SyncVectorEnv([factory] * 4, autoreset_mode=mode)) as theirs,
    ):
        assert_same(ours.reset(seed=3), theirs.reset(seed=3))
        for number, actions in enumerate(actions_for(ours, 70)):
            if number == 30:
                for envs in ours, theirs:
                    envs.set_attr("_healthy_reward", [1, 2.5, 3.5, 4.5][::-1])
            assert_same(ours.step(actions)[:4], theirs.step(actions)[:4])
        assert ours.episode_counts.all()
        assert sum(fused_steps(ours)) == ours.total_steps


@pytest.mark.parametrize("env_id", ["Walker2d-v5", "Humanoid-v5", "Reacher-v4"])
def test_against_dummy_vec_env(env_id):
    factories = [partial(make, env_id)] * 3
    with (
        fastenv.sb3.VecEnv(factories, workers=2) as ours,
        closing(DummyVecEnv(factories)) as theirs,
    ):
        for envs in ours, theirs:
            envs.seed(5)
        assert_same(ours.reset(), theirs.reset())
        for actions in actions_for(ours, 60):
            assert_same(ours.step(actions), theirs.step(actions))
        assert_same(ours.reset_infos, theirs.reset_infos)
        assert fused_steps(ours) == [60] * 3


@pytest.mark.parametrize("is_taken_fused", [True, False])
def test_a_snapshot_continues_on_the_other_path(is_taken_fused):
    factories = [partial(cleanrl, "Hopper-v5")] * 2
    with (
        fastenv.VectorEnv(factories, workers=1, fuse=is_taken_fused) as first,
        fastenv.VectorEnv(factories, workers=1, fuse=not is_taken_fused) as second,
    ):
        for seed, envs in enumerate([first, second]):
            envs.reset(seed=10 * seed)
            for actions in actions_for(envs, 15, seed):
                envs.step(actions)
        second.restore(first.snapshot())
        for actions in actions_for(first, 60):
            assert_same(second.step(actions), first.step(actions))
        fused, unfused = (first, second) if is_taken_fused else (second, first)
        assert min(fused_steps(fused)) > 60
        assert fused_steps(unfused) == [0, 0]


class KeepsStep(gym.Wrapper):
    inner_step = None

    def step(self, action):
        self.inner_step = self.inner_step or self.env.step
        return self.inner_step(action)


def test_a_snapshot_of_a_wrapper_that_has_kept_a_compiled_step():
    factories, actions = [lambda: KeepsStep(make("Hopper-v5"))], np.ones((1, 3))
    with (
        fastenv.VectorEnv(factories, workers=0) as first,
        fastenv.VectorEnv(factories, workers=0, fuse=False) as second,
    ):
        first.reset(seed=0)
        first.step(actions)
        second.restore(first.snapshot())
        assert_same(second.step(actions), first.step(actions))
        assert fused_steps(first) == [2]


class Fragile(gym.Wrapper):
    def set_integrator(self, number):
        self.unwrapped.model.opt.integrator = number


def test_a_mujoco_error_leaves_the_worker_alive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs to a file.
    with fastenv.VectorEnv([lambda: Fragile(make("Hopper-v5"))] * 2, workers=1) as envs:
        pids = envs.worker_pids
        envs.reset(seed=0)
        envs.call("set_integrator", 99)
        with pytest.raises(mujoco.FatalError, match="integrator"):
            envs.step(np.zeros((2, 3)))
        envs.call("set_integrator", 0)
        envs.reset()
        envs.step(np.zeros((2, 3)))
        assert fused_steps(envs) == [1, 1]
        assert envs.worker_pids == pids


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_restarted_env_is_fused_again():
    factories = [partial(make, "Hopper-v5")]
    with fastenv.VectorEnv(factories, workers=1, on_failure="restart") as envs:
        envs.reset(seed=0)
        os.kill(envs.worker_pids[0], signal.SIGKILL)
        for actions in np.zeros((5, 1, 3), np.float32):
            envs.step(actions)
        assert fused_steps(envs)[0] >= 3


def test_under_an_adapter():
    with fastenv.VectorEnv([lambda: fastenv.adapt(make("Hopper-v5"))], workers=0) as envs:
        envs.reset(seed=0)
        envs.step(np.zeros((1, 3)))
        assert fused_steps(envs) == [1]


@pytest.mark.parametrize("takes_seed", [False, True])
def test_run_episodes(takes_seed):
    def play(fuse):
        python_steps = 0

        def count(frame, event, _):
            nonlocal python_steps
            python_steps += event == "call" and frame.f_code is HopperEnv.step.__code__

        sys.setprofile(count)
        try:
            run = fastenv.run_episodes(
                (lambda seed: make("Hopper-v5")) if takes_seed else lambda: make("Hopper-v5"),
                lambda observations: observations[:, :3],
                episodes=3,
                num_envs=1,
                seed=0,
                workers=0,
                fuse=fuse,
            )
            return [(episode.reward, episode.length) for episode in run], python_steps
        finally:
            sys.setprofile(None)

    (found, python_steps), (expected, all_steps) = play(True), play(False)
    assert_same(found, expected)
    assert python_steps == 0 < all_steps


def test_under_asyncio():
    async def play():
        async with fastenv.aio.VectorEnv([partial(make, "Hopper-v5")], workers=0) as envs:
            await envs.reset(seed=0)
            await envs.step(np.zeros((1, 3)))
            return await envs.fusion()

    assert asyncio.run(play())[0][-1]["calls"] == {"step": 1, "reset": 1}


@pytest.mark.slow
def test_ppo_reaches_the_weights_that_it_does_on_dummy_vec_env():
    def train(batch_class):
        with closing(make_vec_env("Hopper-v5", n_envs=3, vec_env_cls=batch_class)) as envs:
            model = PPO(
                "MlpPolicy", VecNormalize(envs), n_steps=32, batch_size=48, n_epochs=2, seed=3
            )
            policy = model.learn(288).policy
            if batch_class is not DummyVecEnv:
                assert fused_steps(envs) == [96] * 3
        return {name: tensor.numpy().copy() for name, tensor in policy.state_dict().items()}

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert_same(train(fastenv.sb3.VecEnv), train(DummyVecEnv))
    finally:
        torch.set_num_threads(threads)
