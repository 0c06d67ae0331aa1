"""Env steps a second while evaluating, against SB3's evaluate_policy. Starting is not timed."""

import time

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

import fastenv
from figures import means

NUM_ENVS = 32


def make_env():
    return gym.make("CartPole-v1", max_episode_steps=200)


def balance(observations):
    return (observations[..., 2] + observations[..., 3] > 0).astype(np.int64)


class Model:
    def __init__(self, seconds):
        self.seconds = seconds

    def predict(self, observation, state=None, episode_start=None, deterministic=True):
        deadline = time.perf_counter() + self.seconds
        while time.perf_counter() < deadline:
            pass
        return balance(observation), None


def peers_rate(model, episodes):
    envs = DummyVecEnv([make_env] * NUM_ENVS)
    began = time.perf_counter()
    _, lengths = evaluate_policy(model, envs, episodes, return_episode_rewards=True, warn=False)
    return sum(lengths) / (time.perf_counter() - began)


def our_rate(episodes, **keywords):
    with fastenv.run_episodes(make_env, episodes=episodes, seed=0, **keywords) as run:
        first, began = next(run), time.perf_counter()
        for last in run:
            speed = (last.total_steps - first.total_steps) / (time.perf_counter() - began)
    return speed


@pytest.mark.parametrize("way", ["free policy", "300 us policy", "agent_fn"])
def test_against_evaluate_policy(way, measure, report, short):
    model, episodes = (
        Model(300e-6 if way == "300 us policy" else 0),
        NUM_ENVS * (2 if short else 12),
    )
    keywords = {"policy": model, "num_envs": NUM_ENVS}
    if way == "agent_fn":
        keywords = {"agent_fn": lambda: lambda seen: int(seen[2] + seen[3] > 0)}
    rates = []

    def seconds_per_step():
        rates.append((our_rate(episodes, **keywords), peers_rate(model, episodes)))
        return 1 / rates[-1][0]

    measure(seconds_per_step, rounds=1 if short else 5)
    report(
        "run_episodes on CartPole",
        way,
        steps_per_second=means([ours for ours, _ in rates]),
        vs_evaluate_policy=means([ours / peers for ours, peers in rates]),
    )
