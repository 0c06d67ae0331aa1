"""One small env twice, in Python and as a numba batch, and SB3's PPO on the second.

A puck is pushed about a table, and must come to the centre.
"""

import argparse
import time

import gymnasium as gym
import numba
import numpy as np
from gymnasium.vector.utils import batch_space
from stable_baselines3 import PPO

from fastenv.sb3 import VecEnv

OBSERVATIONS = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)  # x, y and their speeds.
ACTIONS = gym.spaces.Discrete(4)
STEPS = 50


def move(state, action):
    """The rules, for one puck. Returns the reward, and whether it has arrived."""
    state[2 + action // 2] += 0.03 if action % 2 else -0.03
    for axis in range(2):
        state[2 + axis] *= 0.8
        state[axis] += state[2 + axis]
    distance = (state[0] ** 2 + state[1] ** 2) ** 0.5
    return -0.1 * distance, distance < 0.2


class Puck(gym.Env):
    """Before: one puck an object."""

    observation_space, action_space = OBSERVATIONS, ACTIONS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.age = np.zeros(4, np.float32), 0
        self.state[:2] = self.np_random.uniform(-1, 1, 2)
        return self.state, {}

    def step(self, action):
        reward, arrived = move(self.state, action)
        self.age += 1
        return self.state, reward, arrived, self.age >= STEPS, {}


compiled_move = numba.njit(move)


@numba.njit
def move_all(states, ages, actions, rewards, arrived, timed_out):
    for row in range(len(states)):
        rewards[row], arrived[row] = compiled_move(states[row], actions[row])
        ages[row] += 1
        timed_out[row] = ages[row] >= STEPS


class Pucks(gym.vector.VectorEnv):
    """After: one puck a row. It never resets a row unasked, so fastenv does that by mask."""

    single_observation_space, single_action_space = OBSERVATIONS, ACTIONS

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}
        self.observation_space = batch_space(OBSERVATIONS, num_envs)
        self.action_space = batch_space(ACTIONS, num_envs)
        self.states, self.ages = np.zeros((num_envs, 4), np.float32), np.zeros(num_envs, int)
        # fastenv copies what a step returns, so the same arrays serve every time.
        self.results = np.zeros(num_envs), np.zeros(num_envs, bool), np.zeros(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rows = np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs)))
        self.states[rows], self.ages[rows] = 0, 0
        self.states[rows, :2] = self.np_random.uniform(-1, 1, (len(rows), 2))
        return self.states, {}

    def step(self, actions):
        move_all(self.states, self.ages, actions, *self.results)
        return self.states, *self.results, {}


def steps_per_second(envs):
    actions = np.random.default_rng(0).integers(4, size=(101, envs.num_envs))
    envs.reset()
    envs.step(actions[100])  # numba compiles here.
    began = time.perf_counter()
    for row in actions[:100]:
        envs.step(row)
    return 100 * envs.num_envs / (time.perf_counter() - began)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="SB3's PPO on a numba env.")
    parser.add_argument("--steps", type=int, default=200_000, help="env steps, over all rows")
    parser.add_argument("--rows", type=int, default=256)
    args = parser.parse_args()

    with VecEnv([Puck] * args.rows, workers=0) as envs:
        print(f"Python: {steps_per_second(envs):,.0f} steps a second")

    arrivals = []
    with VecEnv([lambda: Pucks(args.rows)], workers=0) as envs:
        print(f"numba: {steps_per_second(envs):,.0f} steps a second")
    with VecEnv(
        [lambda: Pucks(args.rows)],  # For more cores, list several and leave out workers=0.
        workers=0,
        on_episode_end=lambda episode: arrivals.append(episode.terminated),
    ) as envs:
        keywords = {"n_steps": 16, "batch_size": 1024, "n_epochs": 4, "learning_rate": 3e-3}
        PPO("MlpPolicy", envs, gamma=0.9, seed=0, device="cpu", **keywords).learn(args.steps)
    print(f"share of the last 500 pucks that arrived: {np.mean(arrivals[-500:]):.2f}")
