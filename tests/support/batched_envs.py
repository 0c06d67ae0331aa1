"""Batched envs as users write them, and a driver that steps some directly, side by side."""

import copy
import itertools

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space


class Walks(gym.vector.VectorEnv):
    """Random walks, with Dict spaces. It writes every result into the same arrays."""

    def __init__(self, num_envs, mode="NextStep", fails_at=None):
        self.num_envs, self.mode, self.fails_at = num_envs, mode, fails_at
        self.metadata = {"autoreset_mode": AutoresetMode(mode)}
        self.single_observation_space = spaces.Dict(
            age=spaces.Box(0, 99, (), np.int16), place=spaces.Box(-99, 99, (2,), np.float32)
        )
        self.single_action_space = spaces.Dict(
            push=spaces.Box(-1, 1, (2,)), sign=spaces.Discrete(2)
        )
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.age, self.place = np.zeros(num_envs, np.int16), np.zeros((num_envs, 2), np.float32)
        self.rewards, self.ended = np.zeros(num_envs, np.float32), np.zeros(num_envs, bool)
        self.speed, self.steps = 1.0, 0

    def restart(self, rows):
        self.place[rows] = self.np_random.uniform(-1, 1, (rows.sum(), 2))
        self.age[rows], self.ended[rows] = 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.restart((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        return {"age": self.age, "place": self.place}, {"age": self.age}

    def step(self, actions):
        self.steps += 1
        if self.steps == self.fails_at:
            raise RuntimeError("the solver diverged")
        self.place += self.speed * actions["push"] * (2 * actions["sign"][:, None] - 1)
        self.age += 1
        self.rewards[:] = np.where(self.ended, 0, self.place.sum(axis=1))
        self.restart(self.ended.copy())
        terminated, truncated = np.abs(self.place).max(axis=1) > 2, self.age >= 6
        self.ended[:] = terminated | truncated
        observations, infos = {"age": self.age, "place": self.place}, {"age": self.age}
        if self.mode == "SameStep" and self.ended.any():
            infos |= {"final_obs": copy.deepcopy(observations), "final_info": copy.deepcopy(infos)}
            self.restart(self.ended.copy())
        return observations, self.rewards, terminated, truncated, infos

    def action_masks(self):
        return self.place > 0


class Chatty(gym.Wrapper):
    """Its infos have keys that come and go, text, arrays and a nested dict."""

    def reset(self, **keywords):
        observation, _ = self.env.reset(**keywords)
        return observation, {"start": observation[:2].copy()}

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        info = {"x": float(observation[0]), "pole": {"angle": observation[2]}}
        if observation[2] > 0.05:
            info["side"] = "right"
        return observation, reward + info["x"], terminated, truncated, info


def chatty():
    return Chatty(gym.make("CartPole-v1", max_episode_steps=12))


def sync(num_envs, mode="NextStep"):
    return SyncVectorEnv([chatty] * num_envs, autoreset_mode=mode)


def cartpoles(num_envs, mode="NextStep"):
    return gym.make_vec("CartPole-v1", num_envs, "vector_entry_point", max_episode_steps=12)


def pong(num_envs, mode="NextStep", **keywords):
    from ale_py.vector_env import AtariVectorEnv

    keywords |= {"max_num_frames_per_episode": 60, "noop_max": 20, "num_threads": 1}
    return AtariVectorEnv("pong", num_envs, autoreset_mode=mode, **keywords)


def pool(num_envs, mode="NextStep", **keywords):
    import envpool

    keywords = {"seed": 100 * num_envs, "max_episode_steps": 12, "num_threads": 1} | keywords
    return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, **keywords)


def part(value, rows):
    if isinstance(value, dict):
        return {key: part(each, rows) for key, each in value.items()}
    return tuple(part(each, rows) for each in value) if isinstance(value, tuple) else value[rows]


def rows_of(sizes):
    return [slice(*pair) for pair in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
