"""Small envs with the protocols of simulators that cannot be installed for the tests."""

import random

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import fastenv


class Bare:
    """No base class, no spaces and no seed. It draws from the global generators."""

    scale = 1.0

    def reset(self):
        self.steps = 0
        return self.draw()

    def step(self, action):
        if self.steps == 4:
            raise RuntimeError("stepped after the end")
        self.steps += 1
        return self.draw(), self.scale * float(action), self.steps == 4, {}

    def draw(self):
        # One normal deviate a call, so that every other call leaves a spare one behind.
        return [random.random(), random.gauss(0, 1), np.random.rand(), np.random.randn()]


BARE_SPACES = {
    "observation_space": spaces.Box(-np.inf, np.inf, (4,), np.float64),
    "action_space": spaces.Discrete(3),
}


def private_bare():
    return fastenv.adapt(Bare(), own_global_rng=True, **BARE_SPACES)


class OldStyle:
    """As envs were before gym 0.26. Action 1 ends an episode; the third step is its limit."""

    metadata = {"render.modes": ["rgb_array"], "video.frames_per_second": 7}  # noqa: RUF012
    observation_space = spaces.Box(0, 1, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.gain, self.closes = 1.0, 0
        self.seed()

    def seed(self, seed=None):
        self.generator = np.random.RandomState(seed)

    def reset(self):
        self.steps = 0
        return self.generator.rand(2)

    def step(self, action):
        self.steps += 1
        info = {"TimeLimit.truncated": not action} if self.steps == 3 else {}
        return self.generator.rand(2), self.gain, bool(action) or self.steps == 3, info

    def render(self, mode="human"):
        return np.full((2, 2, 3), 9, np.uint8) if mode == "rgb_array" else None

    def close(self):
        self.closes += 1


class Seedless(gym.Env):
    """A Gymnasium env but for its reset, which takes no keywords."""

    observation_space = spaces.Box(0, 1, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def reset(self):
        return self.np_random.random(2), {}

    def step(self, action):
        return self.np_random.random(2), 1.0, False, False, {}


class CarlaProtocol:
    """gym_carla's: a pair from reset, four values from step, and no observation_space."""

    def __init__(self, params):
        self.port = params["port"]
        self.state_space = spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(self):
        self.distance = 0.0
        return np.array([self.port, self.distance]), {"port": self.port}

    def step(self, action):
        self.distance += float(action[0])
        return np.array([self.port, self.distance]), float(action[0]), False, {"port": self.port}


def adapted_carla(port):
    env = CarlaProtocol({"port": port})
    return fastenv.adapt(env, observation_space=env.state_space)


class OsimProtocol:
    """osim-rl's: keywords on every call, lists in nested dicts, a wrong space, and no pickling."""

    observation_space = spaces.Box(0, 0, (158,))
    action_space = spaces.Box(0, 1, (2,))

    def reset(self, project=True, *, stage):
        self.position = random.random()
        return self.describe(project, stage)

    def step(self, action, project=True, *, stage):
        self.position += float(sum(action))
        return [self.describe(project, stage), self.position, self.position > 3, {}]

    def describe(self, project, stage):
        if project:
            return [0.0] * 160
        return {"body_pos": {"pelvis": [self.position, 0.9, 0.0]}, "stage": [stage]}

    def __reduce__(self):
        raise TypeError("cannot pickle 'SwigPyObject' object")


def adapted_osim():
    line = [spaces.Box(-np.inf, np.inf, (size,), np.float64) for size in (3, 1)]
    keywords = {"project": False, "stage": 2}
    return fastenv.adapt(
        OsimProtocol(),
        observation_space=spaces.Dict(body_pos=spaces.Dict(pelvis=line[0]), stage=line[1]),
        reset_kwargs=keywords,
        step_kwargs=keywords,
        own_global_rng=True,
    )
