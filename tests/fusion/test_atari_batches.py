"""Batches of fused Atari envs against SyncVectorEnv and DummyVecEnv."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import fastenv
from atari_stacks import (
    assert_fused,
    bare,
    cleanrl_stack,
    gymnasium_stack,
    sb3_stack,
    without_clocks,
)
from compare import assert_same
from fastenv.sb3 import VecEnv

# AirRaid, Carnival, JourneyEscape and Pooyan have taller screens. Qbert's reset ends mid-frame.
GYMNASIUM_GAMES = ["Pong", "AirRaid", "Carnival", "Qbert", "Enduro", "MsPacman", "Asteroids"]
SB3_GAMES = ["Breakout", "JourneyEscape", "Pooyan", "Seaquest", "MontezumaRevenge"]


def build(stack, game, frames=250, **keywords):
    """With ALE's sticky actions, which are on by default."""
    return stack(bare(game, frames, full_action_space=True), **keywords)


def actions(steps, num_envs):
    return np.random.default_rng(0).integers(0, 18, (steps, num_envs))


def test_against_sync_vector_env():
    keywords = {"terminal_on_life_loss": True}
    factories = [partial(build, gymnasium_stack, game, **keywords) for game in GYMNASIUM_GAMES]
    with fastenv.VectorEnv(factories, workers=2) as ours:
        theirs = gym.vector.SyncVectorEnv(factories)
        assert_same(ours.reset(), theirs.reset())
        endings = 0
        for row in actions(70, len(factories)):
            result = ours.step(row)
            assert_same(result, theirs.step(row))
            endings += result[2] | result[3]
        assert endings.all()
        for report in ours.fusion:
            assert_fused(report, gymnasium_stack)


def test_against_dummy_vec_env():
    factories = [partial(build, sb3_stack, game) for game in SB3_GAMES]
    ours, theirs = VecEnv(factories, workers=2), DummyVecEnv(factories)
    assert_same(ours.reset(), theirs.reset())
    episodes = 0
    for row in actions(70, len(factories)):
        result = ours.step(row)
        assert_same(without_clocks(result), without_clocks(theirs.step(row)))
        episodes += np.array(["episode" in info for info in result[3]])
    assert episodes.all()
    for name in "rewards", "total_steps", "episode_lengths", "_obs_buffer":
        assert_same(ours.get_attr(name), theirs.get_attr(name))
    for report in ours.fusion:
        assert_fused(report, sb3_stack)
    ours.close()


@pytest.mark.parametrize("stack", [gymnasium_stack, cleanrl_stack])
def test_snapshots_pass_between_fused_and_unfused(stack):
    factories = [partial(build, stack, "Breakout", 150)]
    with (
        fastenv.VectorEnv(factories, workers=0) as fused,
        fastenv.VectorEnv(factories, workers=0, fuse=False) as unfused,
    ):
        fused.reset()
        for source, target in (fused, unfused), (unfused, fused):
            for row in actions(7, 1):
                source.step(row)
            target.restore(source.snapshot())
            for row in actions(35, 1):
                assert_same(without_clocks(target.step(row)), without_clocks(source.step(row)))
        assert_fused(fused.fusion[0], stack)
        assert not any(layer["fused"] for layer in unfused.fusion[0])


@pytest.mark.slow
def test_ppo_reaches_dummy_vec_envs_weights():
    def trained(envs):
        model = PPO(
            "CnnPolicy", VecFrameStack(envs, 4), n_steps=24, batch_size=48, n_epochs=1, seed=0
        )
        return model.learn(96).policy.state_dict()

    factories = [partial(build, sb3_stack, "Breakout", 150, screen_size=42)] * 2
    ours = VecEnv(factories, workers=2)
    found, expected = trained(ours), trained(DummyVecEnv(factories))
    assert all(torch.equal(found[name], expected[name]) for name in expected)
    assert_fused(ours.fusion[0], sb3_stack)
    ours.close()
