"""A user's script, whose classes and lambdas all live in ``__main__``.

``state_script.py save|load WORKERS FILE`` saves or loads the env's state, then prints what follows.
"""

import collections
import enum
import sys
from pathlib import Path

import gymnasium as gym

import fastenv
from fastenv._snapshot.state import capture, prepare

BONUS = 1.0


class Light(enum.Enum):
    RED = 0
    GREEN = 1


class Lamp:
    def __init__(self):
        self.light = Light.RED

    def switch(self):
        self.light = Light.GREEN if self.light is Light.RED else Light.RED


class Crossing(gym.Wrapper):
    def reset(self, **keywords):
        # None of these exists in an env that was never reset.
        self.lamp = Lamp()
        self.span = collections.namedtuple("Span", "low high")(1, 2)
        offset = self.np_random.random()
        self.shift = lambda reward: reward + offset + BONUS
        return self.env.reset(**keywords)

    def step(self, action):
        assert isinstance(self.lamp, Lamp)
        self.lamp.switch()
        observation, reward, *rest = self.env.step(action)
        reward = self.shift(reward) * self.span.high
        return observation, reward if self.lamp.light is Light.RED else 0.0, *rest

    def proceed(self, command, path):
        switch = Lamp.switch
        if command == "save":
            self.reset(seed=3)
            self.step(0)
            self.step(1)
            Path(path).write_bytes(capture(self))
            self.step(1)
        prepare(self, Path(path).read_bytes())()
        assert Lamp.switch is switch
        return [(result[0].tolist(), result[1]) for result in map(self.step, [0, 1, 1, 0])]


def make():
    return Crossing(gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda r: r + BONUS))


if __name__ == "__main__":
    command, workers, path = sys.argv[1:]
    envs = fastenv.VectorEnv([make], workers=int(workers))
    print(envs.call("proceed", command, path))
    envs.close()
