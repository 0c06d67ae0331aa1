"""Envs whose episodes differ by seed, and the plain loop that run_episodes must agree with."""

import random

import gymnasium as gym
import numpy as np

from rigs import Clock, misbehave

FORKED = {"workers": 2, "start_method": "fork"}


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=60)


def lean(observations):
    """For one observation or a batch."""
    return (observations[..., 2] > 0).astype(np.int64)


def idle(observations):
    return np.zeros(np.shape(observations)[:-2], np.int64)


def played_by(way, function):
    return {"policy": function} if way == "policy" else {"agent_fn": lambda: function}


def scores(run):
    return sorted((e.seed, e.reward, e.length, e.terminated, e.truncated) for e in run)


def plain_loop(env_fn, act, seeds):
    found = []
    for seed in seeds:
        env, total, length, ends = env_fn(), 0.0, 0, (False, False)
        observation, _ = env.reset(seed=seed)
        while not any(ends):
            observation, reward, *ends, _ = env.step(act(observation))
            total, length = total + reward, length + 1
        found.append((seed, total, length, *ends))
    return found


class Uneven(Clock):
    """Lasts 1 to 7 steps. `fault` is (how, seed, step), and step 0 is the reset."""

    def __init__(self, fault=None, **keywords):
        super().__init__(**keywords)
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        self.seed, self.length = seed, 1 + seed % 7
        result = super().reset(seed=seed)
        self.gain = self.np_random.random()
        self.fail_if_due()
        return result

    def step(self, action):
        result = super().step(action)
        self.fail_if_due()
        return result

    def fail_if_due(self):
        if self.fault and self.fault[1:] == (self.seed, self.t):
            misbehave(self.fault[0])


class Gambler(Uneven):
    """Draws from the global generators, from its `first` step on."""

    def __init__(self, first=0):
        super().__init__()
        self.first = first

    def step(self, action):
        self.first -= 1
        if self.first < 0:
            self.gain = random.random() + np.random.normal()
        return super().step(action)


class Pairs(Uneven):
    reward_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.array([reward, -1]), *rest


class Mixed(gym.Env):
    """Nested spaces with text and an image, in arrays that it reuses."""

    def __init__(self):
        spaces = gym.spaces
        parts = spaces.Tuple([spaces.Discrete(9), spaces.Text(9)])
        image = spaces.Box(0, 255, (32, 32, 3), np.uint8)
        self.observation_space = spaces.Dict(image=image, parts=parts)
        self.action_space = spaces.Dict(push=spaces.Box(0, 9, (2,)), turn=spaces.Discrete(9))
        self.image = np.zeros(image.shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 1 + seed % 4
        return self.show(), {}

    def step(self, action):
        self.left -= 1
        return self.show(), float(action["push"].sum() + action["turn"]), not self.left, False, {}

    def show(self):
        self.image[:] = self.np_random.integers(256, size=self.image.shape)
        return {"image": self.image, "parts": (self.left, f"left{self.left}")}

    @staticmethod
    def act(observation):
        """For one observation or a batch."""
        left = observation["parts"][0]
        return {"push": np.stack([left, left], axis=-1).astype(np.float32), "turn": left}
