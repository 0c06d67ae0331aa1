"""Rollouts of real envs equal the references' bit for bit, on both APIs."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from compare import assert_same
from fastenv import VectorEnv
from fastenv.sb3 import VecEnv
from placements import IN_MAIN, IN_WORKERS, every_placement

COUNT = 3
STEPS = 45
LIGHT = ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"]
HEAVY = ["HalfCheetah-v5", "ale_py:ALE/Pong-v5"]


def factories(env_id):
    """The limits differ, so that episodes end on different steps."""
    return [partial(gym.make, env_id, max_episode_steps=15 + env) for env in range(COUNT)]


def gymnasium_rollout(envs):
    with closing(envs):
        envs.action_space.seed(0)
        results = [envs.reset(seed=7)]
        for _ in range(STEPS):
            results.append(envs.step(envs.action_space.sample()))
            finished = results[-1][2] | results[-1][3]
            if envs.autoreset_mode is AutoresetMode.DISABLED and finished.any():
                results.append(envs.reset(options={"reset_mask": finished}))
    return results


def sb3_rollout(envs):
    with closing(envs):
        envs.action_space.seed(0)
        envs.seed(7)
        results = [envs.reset()]
        for _ in range(STEPS):
            actions = np.array([envs.action_space.sample() for _ in range(COUNT)])
            results.append((envs.step(actions), list(envs.reset_infos)))
    return results


APIS = {
    mode.value: (
        gymnasium_rollout,
        partial(SyncVectorEnv, autoreset_mode=mode),
        partial(VectorEnv, autoreset_mode=mode),
    )
    for mode in AutoresetMode
} | {"SB3": (sb3_rollout, DummyVecEnv, VecEnv)}


def check(api, env_id, *placed):
    rollout, reference, candidate = APIS[api]
    expected = rollout(reference(factories(env_id)))
    for options in placed:
        assert_same(rollout(candidate(factories(env_id), **options)), expected)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("env_id", LIGHT)
def test_classic_envs(api, env_id):
    check(api, env_id, IN_MAIN, IN_WORKERS)


def test_frozen_lakes_probabilities_are_not_rounded_to_zero():
    """Its reset gives the int 1, which makes SyncVectorEnv's column an integer one."""
    results = gymnasium_rollout(VectorEnv(factories("FrozenLake-v1"), **IN_MAIN))
    seen = np.concatenate([result[-1]["prob"] for result in results])
    assert set(seen.round(3).tolist()) == {0.333, 1.0}


@every_placement
@pytest.mark.parametrize("api", ["NextStep", "SB3"])
def test_cartpole_in_every_placement(api, placement):
    check(api, "CartPole-v1", placement.options(COUNT))


@pytest.mark.slow
@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("env_id", HEAVY)
def test_mujoco_and_atari_with_default_options(api, env_id):
    check(api, env_id, {})


@pytest.mark.slow
@pytest.mark.parametrize("env_id", HEAVY)
def test_mujoco_and_atari_in_the_main_process(env_id):
    check("SameStep", env_id, IN_MAIN)
