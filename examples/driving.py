"""Continuous-control driving: one config an env, actions in [-1, 1], a step cap, a curve an env.

python examples/driving.py --simulator highway && tensorboard --logdir runs
python examples/driving.py --simulator carla-like

Needs stable-baselines3, tensorboard and, for the first, highway-env.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import RescaleAction
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import load_results

import fastenv
from fastenv.loggers import MonitorCSV, TensorBoard
from fastenv.sb3 import VecEnv

parser = argparse.ArgumentParser(description="SB3's PPO on driving envs that differ.")
parser.add_argument("--simulator", choices=["highway", "carla-like"], default="highway")
parser.add_argument("--steps", type=int, default=20_000, help="env steps, over all envs")
parser.add_argument("--step-cap", type=int, default=100, help="the longest episode")
parser.add_argument("--horizon", type=int, default=128, help="steps of each env between updates")
parser.add_argument("--folder", type=Path, default=time.strftime("runs/driving-%Y%m%d-%H%M%S"))
args = parser.parse_args()


def make_highway(config):
    # Its continuous actions are in [-1, 1] already. The step cap replaces its own time limit.
    common = {"action": {"type": "ContinuousAction"}, "offroad_terminal": True, "duration": np.inf}
    return gym.make("highway_env:highway-fast-v0", config=common | config)


class CarlaLike:
    """Lane keeping behind gym_carla's protocol, in place of a CARLA server on params["port"].

    Like gym_carla it has `state_space` and no `observation_space`, takes no seed, draws from
    np.random, returns a pair from `reset` but four values from `step`, and has no time limit.
    """

    def __init__(self, params):
        self.params = params
        self.state_space = gym.spaces.Box(-np.inf, np.inf, (3,))
        limits = np.float32([3.0, 0.3])  # Acceleration in m/s^2, steering in radians.
        self.action_space = gym.spaces.Box(-limits, limits)

    def reset(self):
        self.offset, self.heading, self.speed = np.random.uniform(-0.5, 0.5), 0.0, 5.0
        return self.state(), {"port": self.params["port"]}

    def step(self, action):
        acceleration, steering = action
        self.speed = max(0.0, self.speed + 0.1 * acceleration)
        self.heading += 0.1 * self.speed * np.tan(steering) / 2.5 + np.random.normal(0, 0.01)
        self.offset += 0.1 * self.speed * np.sin(self.heading)
        reward = 1 - abs(self.speed / self.params["desired_speed"] - 1) - abs(self.offset) / 4
        return self.state(), reward, abs(self.offset) > 2, {"port": self.params["port"]}

    def state(self):
        return np.float32([self.offset, self.heading, self.speed / self.params["desired_speed"]])


def make_carla_like(params):
    env = CarlaLike(params)  # With a real server, build gym_carla's env here instead.
    env = fastenv.adapt(env, observation_space=env.state_space, own_global_rng=True)
    return RescaleAction(env, np.float32(-1), np.float32(1))


if args.simulator == "highway":
    make = make_highway
    configs = [{"lanes_count": lanes, "vehicles_count": 3 * lanes} for lanes in (2, 3, 4)]
else:
    make = make_carla_like
    configs = [{"port": 2000 + 2 * index, "desired_speed": 6 + 2 * index} for index in range(3)]

with (
    MonitorCSV(args.folder) as monitor,
    TensorBoard(args.folder) as board,  # Writes env_0/reward, env_1/reward, ...
    VecEnv(
        [partial(make, config) for config in configs],
        workers=len(configs),  # An env that waits on a server needs a process to itself.
        max_episode_steps=args.step_cap,
        on_episode_end=[monitor, board],
    ) as envs,
):
    print("actions:", envs.action_space)
    PPO("MlpPolicy", envs, n_steps=args.horizon, batch_size=args.horizon, seed=0).learn(args.steps)

for env_id, rewards in load_results(str(args.folder)).groupby("env_id")["r"]:
    first, last = rewards.head(10).mean(), rewards.tail(10).mean()
    print(f"env {env_id} {configs[env_id]}: mean reward {first:.1f} at first, {last:.1f} at last")
