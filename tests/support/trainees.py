"""Small envs of every space, and SB3 runs on them that keep all that a user could observe."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnvWrapper
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations

from compare import assert_same
from fastenv.sb3 import accelerate

VECTOR = spaces.Box(-3, 3, (5,), np.float32)
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
MIXED = spaces.Dict(image=IMAGE, vector=VECTOR)
ACTIONS = {
    "box": spaces.Box(-0.5, 0.7, (3,)),
    "matrix": spaces.Box(-1, 1, (2, 2), np.float64),
    "discrete": spaces.Discrete(5),
    "multi-discrete": spaces.MultiDiscrete([2, 4, 3]),
    "multi-binary": spaces.MultiBinary(3),
}


class Noise(gym.Env):
    """Episodes are short, and end by termination, by truncation or by both."""

    def __init__(self, observation_space=VECTOR, action_space=ACTIONS["box"]):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = copy.deepcopy(action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        reward = float(np.sum(action) + self.np_random.normal())
        ends = self.np_random.random() < 0.15
        return self.observation_space.sample(), reward, ends, self.steps >= 5, {"is_success": ends}


def plain(value):
    """A copy that ``assert_same`` can compare, with memory orders and without clock times."""
    if isinstance(value, torch.Tensor):
        return "tensor", value.device.type, value.requires_grad, plain(value.detach().cpu().numpy())
    if isinstance(value, np.ndarray):
        order = [
            stride for stride, size in zip(value.strides, value.shape, strict=True) if size > 1
        ]
        return order, value.copy()
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items() if key != "t"}
    if isinstance(value, (list, tuple)):
        return [plain(each) for each in value]
    if isinstance(value, (RunningMeanStd, StackedObservations)):
        return plain(vars(value))
    if value is None or isinstance(value, (np.generic, int, float, str)):
        return value
    return "object"


def wrapper_states(envs):
    states = []
    while isinstance(envs, VecEnvWrapper):
        states.append(plain(vars(envs) | {"class_attributes": None, "t_start": None}))
        envs = envs.venv
    return states


class Witness(BaseCallback, KVWriter):
    """Notes what each event shows. ``meddle`` is then called with this callback, at each step."""

    def __init__(self, meddle=None):
        super().__init__()
        self.seen, self.meddle = [], meddle

    def note(self, event):
        model = self.model
        self.seen.append(
            {
                "event": (event, model.num_timesteps, torch.is_grad_enabled()),
                "locals": plain(dict(sorted(self.locals.items()))),
                "wrappers": wrapper_states(model.env),
                "buffer": plain(vars(model.rollout_buffer)),
                "last": plain([model._last_obs, model._last_episode_starts]),
            }
        )

    def _on_rollout_start(self):
        self.note("start")

    def _on_rollout_end(self):
        self.note("end")

    def _on_step(self):
        self.note("step")
        assert self.locals["self"] is self.model
        return self.meddle is None or self.meddle(self) is not False

    def write(self, key_values, key_excluded, step=0):
        clocks = ("time/fps", "time/time_elapsed")
        self.seen.append(
            {key: plain(each) for key, each in key_values.items() if key not in clocks}
        )


def build(env=Noise, wrap=None, vec_env_cls=None, algorithm=PPO, policy=None, n_envs=3, **settings):
    envs = make_vec_env(env, n_envs, seed=0, vec_env_cls=vec_env_cls)
    envs = wrap(envs) if wrap else envs
    policy = policy or {spaces.Dict: "MultiInputPolicy"}.get(type(envs.observation_space))
    defaults = {"n_steps": 8, "seed": 0, "device": "cpu", "verbose": 1}
    if issubclass(algorithm, PPO):
        defaults |= {"n_epochs": 1, "batch_size": 8 * n_envs}
    return algorithm(policy or "MlpPolicy", envs, **defaults | settings)


def outcome(model, meddle=None):
    """Trains for two iterations, and closes the envs."""
    witness = Witness(meddle)
    model.set_logger(Logger(None, [witness]))
    try:
        model.learn(2 * model.n_steps * model.n_envs, witness)
    finally:
        model.env.close()
    return {"seen": witness.seen, "end": end_state(model)}


def end_state(model):
    return plain([dict(model.policy.state_dict()), torch.get_rng_state(), model.num_timesteps])


def assert_trains_alike(make_model, meddle=None):
    expected = outcome(make_model(), meddle)
    assert_same(outcome(accelerate(make_model()), meddle), expected)


def noise(observation_space=VECTOR, actions="box"):
    return partial(Noise, observation_space, ACTIONS[actions])
