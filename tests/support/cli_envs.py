"""Envs for the tests of ``fastenv bench``, which copy this file into a working directory."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Recorder(gym.Env):
    """Keeps the actions of its real steps. Episodes end in each of the three possible ways."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)

    def __init__(self, length=3, action_space=None):
        self.action_space = spaces.Discrete(1000) if action_space is None else action_space
        self.length = length
        self.actions = []
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        self.left = self.length
        self.episodes += 1
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.left > 0, "stepped past the end"
        self.actions.append(action)
        self.left -= 1
        done, way = self.left == 0, self.episodes % 3
        return np.zeros(1, np.float32), 0.0, done and way != 0, done and way != 1, {}


class Noisy(Recorder):
    def __init__(self, size, label):
        assert (size, label) == ((2, 3), "[bold]a b")
        print("printed by Python")
        os.write(1, b"written to the descriptor\n")
        super().__init__()


class Fussy(Recorder):
    """Misbehaves in a daemonic process: AsyncVectorEnv's workers are, and fastenv's are not."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def step(self, action):
        if multiprocessing.current_process().daemon:
            if self.fault == "hang":
                time.sleep(600)
            if self.fault == "crash":
                os.kill(os.getppid(), signal.SIGKILL)
            raise RuntimeError("no daemons [/please]")
        return super().step(action)


class Waiting(Recorder):
    def step(self, action):
        warnings.warn("the server is slow", stacklevel=1)
        time.sleep(0.005)
        return super().step(action)


class Broken(Recorder):
    def step(self, action):
        raise RuntimeError("the wheels\nfell off")


class Stuck(Recorder):
    """Starts a simulator in a session of its own, says so in a file, and never answers.

    The first to be stepped, which is the one that is profiled, raises instead.
    """

    def step(self, action):
        if not Path("profiled").exists():
            Path("profiled").touch()
            raise RuntimeError("not yet")
        command = [sys.executable, "-c", "import time; time.sleep(600)"]
        self.simulator = subprocess.Popen(command, start_new_session=True)
        Path("stuck").touch()
        time.sleep(600)


def returns_nothing():
    pass


gym.register("Waiting-v0", Waiting)
