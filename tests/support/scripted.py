"""Envs for comparisons with the peers. Workers import this, so it must not import torch."""

import copy
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from compare import spoil

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Token:
    """A value that only pickle can carry."""

    def __init__(self, number):
        self.number = number

    def spoil(self):
        self.number = -1


class TokenSpace(gym.Space):
    def sample(self, mask=None, probability=None):
        return Token(int(self.np_random.integers(1000)))

    def contains(self, value):
        return isinstance(value, Token)

    def __eq__(self, other):
        return isinstance(other, TokenSpace)


class Lazy:
    """Becomes an array only on request, like a stack of compressed frames."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return np.array(self.array, dtype)

    def spoil(self):
        spoil(self.array)


class Tagged(np.ndarray):
    pass


def _listed(array):
    # Gymnasium refuses Python ints for an unsigned space, and an empty list has lost its shape.
    return array.tolist() if array.size and array.dtype.kind != "u" else array


def _widened(array):
    wide = array.astype(
        {"f": np.float64, "i": np.int64, "u": np.uint64, "b": bool}[array.dtype.kind]
    )
    return np.asarray(wide / 3) if array.dtype.kind == "f" else wide


def _narrowed(array):
    return np.asarray(array > 0)


def _strided(array):
    return np.stack([array, np.zeros_like(array)], axis=-1)[..., 0]


def _read_only(array):
    array.flags.writeable = False
    return array


FORMS = {
    "plain": lambda array: array[()] if array.ndim == 0 else array,
    "array": lambda array: array,
    "list": _listed,
    "wide": _widened,
    "narrow": _narrowed,
    "strided": _strided,
    "reversed": lambda array: np.flip(array) if array.ndim else array,
    "fortran": lambda array: array.copy(order="F"),
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "read-only": _read_only,
    "subclass": lambda array: array.view(Tagged),
    "lazy": lambda array: Lazy(array) if array.ndim else array,  # NumPy cannot store a lazy scalar.
}


@dataclass
class Script:
    """What a ScriptedEnv gives. ``infos`` maps keys to lists of choices, or to more such maps."""

    observation_space: gym.Space
    action_space: gym.Space
    forms: tuple = ("plain",)
    infos: dict = field(default_factory=dict)
    reward_type: type = float
    flag_type: type = bool


class ScriptedEnv(gym.Env):
    """Plays at random from its seed, and logs all that it is given.

    With ``reuses``, it overwrites what it last returned, as an env with one buffer does.
    """

    def __init__(self, script, reuses=False):
        self.script = script
        self.observation_space = copy.deepcopy(script.observation_space)
        self.action_space = copy.deepcopy(script.action_space)
        self.log = []
        self.level = 0
        self._sampler = copy.deepcopy(script.observation_space)
        self._reuses = reuses
        self._last = ()

    def reset(self, **keywords):
        self.log.append(copy.deepcopy(keywords))
        super().reset(seed=keywords.get("seed"))
        if keywords.get("seed") is not None:
            self._sampler.seed(keywords["seed"])
        return self._observe()

    def step(self, action):
        self.log.append((copy.deepcopy(action), action))
        if isinstance(action, np.ndarray) and action.size:
            action.flat[0] = 1
        observation, info = self._observe()
        reward = self.script.reward_type(self.np_random.uniform(0, 9) + self.level)
        terminated, truncated = map(self.script.flag_type, self.np_random.random(2) < 0.2)
        return observation, reward, terminated, truncated, info

    def echo(self, *args, **kwargs):
        return args, kwargs, self.np_random.random()

    def _observe(self):
        if self._reuses:
            spoil(self._last)
        observation = self._dressed(self._sampler, self._sampler.sample())
        self._last = observation, self._info(self.script.infos)
        return self._last

    def _dressed(self, space, value):
        if isinstance(space, spaces.Dict):
            mapping = self._one_of([dict, OrderedDict])
            return mapping((key, self._dressed(space[key], value[key])) for key in self._mix(space))
        if isinstance(space, spaces.Tuple):
            return self._one_of([tuple, list])(map(self._dressed, space.spaces, value))
        if isinstance(space, ARRAY_SPACES):
            return FORMS[self._one_of(self.script.forms)](np.array(value))
        return value

    def _info(self, choices):
        return {
            key: self._info(choices[key])
            if isinstance(choices[key], dict)
            else copy.deepcopy(self._one_of(choices[key]))
            for key in self._mix(choices)
            if self.np_random.random() < 0.7
        }

    def _one_of(self, items):
        return items[self.np_random.integers(len(items))]

    def _mix(self, mapping):
        keys = list(mapping.keys())
        return [keys[index] for index in self.np_random.permutation(len(keys))]


class Tally(gym.Env):
    """Shows [its name, its episode, its step]. Ends after ``length`` steps. Pays 1.5 a step."""

    def __init__(self, name=0, length=3, render_mode=None, truncates=False):
        self.observation_space = spaces.Box(0, 1000, (3,), np.float32)
        self.action_space = spaces.Discrete(5)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 7 + name}
        self.render_mode = render_mode
        self.name, self.length, self.truncates = name, length, truncates
        self.episode, self.time = 0, 0
        self.actions, self.resets = [], []
        self.delay = 0.0
        self.closes = 0

    def reset(self, **keywords):
        super().reset(seed=keywords.get("seed"))
        time.sleep(self.delay)
        self.resets.append(keywords)
        self.episode, self.time = self.episode + 1, 0
        return self.observe(), {"began": self.episode}

    def step(self, action):
        time.sleep(self.delay)
        self.actions.append(action)
        self.time += 1
        over = self.time >= self.length
        flags = over and not self.truncates, over and self.truncates
        return self.observe(), 1.5, *flags, {"time": self.time}

    def observe(self):
        return np.array([self.name, self.episode, self.time], np.float32)

    def add(self, first, second=0):
        time.sleep(self.delay)
        return self.name + first + second

    def render(self):
        return np.full((16, 16, 3), 10 * self.name + self.time, np.uint8)

    def close(self):
        self.closes += 1


def tallies(count=3, **keywords):
    return [partial(Tally, name, **keywords) for name in range(count)]


class Fixed(Tally):
    """A Tally with any of its spaces, or of its step's results, replaced by what is given."""

    def __init__(self, *, length=3, raises=None, **given):
        super().__init__(length=length)
        self.given, self.raises = given, raises
        self.observation_space = given.get("observation_space", self.observation_space)
        self.action_space = given.get("action_space", self.action_space)

    def observe(self):
        if "observation_space" in self.given:
            return self.given.get("first", self.observation_space.sample())
        return self.given.get("first", super().observe())

    def step(self, action):
        if self.raises is not None:
            raise self.raises
        names = ("observation", "reward", "terminated", "truncated", "info")
        own = zip(names, super().step(action), strict=True)
        return self.given.get("result", tuple(self.given.get(name, value) for name, value in own))


def fixed(**given):
    return partial(Fixed, **given)


class Thrifty(Tally):
    """Returns the same array and the same info dict every time."""

    def __init__(self):
        super().__init__(length=2)
        self._array, self._info = np.zeros(3, np.float32), {}

    def observe(self):
        self._array[:] = super().observe()
        self._info["time"] = self.time
        return self._array

    def reset(self, **keywords):
        return super().reset(**keywords)[0], self._info

    def step(self, action):
        return *super().step(action)[:4], self._info


class MaskedPick(gym.Env):
    """Pays the value of the card picked. Picking a masked one is an error."""

    def __init__(self):
        self.observation_space = spaces.Box(0, 1, (6,), np.float32)
        self.action_space = spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time = 0
        return self._deal(), {}

    def step(self, action):
        assert self.action_masks()[action]
        self._time += 1
        reward = float(self._values[action])
        return self._deal(), reward, reward > 0.95, self._time >= 7, {}

    def action_masks(self):
        return self._values >= np.median(self._values)

    def _deal(self):
        self._values = self.np_random.random(6, np.float32)
        return self._values.copy()


class Reach(gym.Env):
    """A point that must reach a goal, in the form that HER needs."""

    def __init__(self):
        point = spaces.Box(-5, 5, (2,), np.float32)
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict(dict.fromkeys(keys, point))
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._at, self._goal = self.np_random.uniform(-1, 1, (2, 2))
        self._time = 0
        return self._observe(), {}

    def step(self, action):
        self._at = self._at + 0.3 * action
        self._time += 1
        info = {"effort": float(np.abs(action).sum())}
        reward = self.compute_reward(self._at[None], self._goal[None], [info])[0]
        return self._observe(), reward, bool(reward > -0.3), self._time >= 6, info

    def compute_reward(self, achieved, desired, infos):
        efforts = np.array([info["effort"] for info in infos])
        return -np.linalg.norm(achieved - desired, axis=-1) - 0.01 * efforts

    def _observe(self):
        return {"observation": self._at, "achieved_goal": self._at, "desired_goal": self._goal}
