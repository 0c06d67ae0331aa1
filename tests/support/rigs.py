"""Envs that can be told to misbehave, and helpers for tests that start interpreters."""

import ctypes
import os
import signal
import subprocess
import sys
import textwrap
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil

MODES = ["NextStep", "SameStep", "Disabled"]


class Clock(gym.Env):
    """Shows its id, a number drawn at reset, and its step, in every row of its observation.

    It misbehaves when `mishap` is (how, call, step), or when its action is a key of `ACTIONS`.
    """

    ACTIONS = {7: "raise", 8: "kill", 9: "hang"}  # noqa: RUF012

    def __init__(self, env_id=0, length=5, rows=1, log=None, mishap=None):
        self.observation_space = gym.spaces.Box(0, np.inf, (rows, 3), np.float64)
        self.action_space = gym.spaces.Discrete(2)
        self.env_id, self.length, self.log, self.mishap = env_id, length, log, mishap
        self.observation = np.zeros((rows, 3))
        self.gain = 1.0
        self.t = 0
        self.note("build")

    def note(self, call):
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{call} {self.env_id} {os.getpid()}\n")
        if self.mishap and self.mishap[1:] == (call, self.t):
            misbehave(self.mishap[0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.note("reset")
        self.observation[:] = self.env_id, self.np_random.integers(1, 10**9), 0
        return self.observation, {"seed": seed, "options": options}

    def step(self, action):
        self.t += 1
        self.note("step")
        if int(action) in self.ACTIONS:
            misbehave(self.ACTIONS[int(action)])
        self.observation[:, 2] = self.t
        reward = self.gain * (self.t + int(action) / 4)
        return self.observation, reward, self.t >= self.length, False, {"t": self.t}

    def poke(self, how=None):
        if how:
            misbehave(how)
        return self.env_id

    def pid(self):
        return os.getpid()

    def close(self):
        self.note("close")


def misbehave(how):
    if isinstance(how, tuple):  # Only once, though the env is rebuilt: (how, a file to create).
        how, marker = how
        if os.path.exists(marker):
            return
        Path(marker).touch()
    if callable(how):
        how()
    elif how == "raise":
        raise ZeroDivisionError("the simulator diverged")
    elif how == "hang":
        time.sleep(1000)
    elif how == "hang holding the GIL":
        ctypes.PyDLL(None).sleep(1000)
    elif how == "segfault":
        ctypes.string_at(0)
    elif how == "exit":
        os._exit(7)
    elif how == "sys.exit":
        sys.exit(5)
    else:
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[how])


def clocks(count, mishaps=None, **keywords):
    """Factories of envs whose episodes last 3, 4, 5... steps, unless `length` is given."""
    return [
        partial(
            Clock, env_id, mishap=(mishaps or {}).get(env_id), **{"length": 3 + env_id} | keywords
        )
        for env_id in range(count)
    ]


def zeros(envs):
    return np.zeros(envs.num_envs, np.int64)


def logged(log, call):
    """The (env, pid) of each such call."""
    lines = [line.split() for line in Path(log).read_text().splitlines()]
    return [(int(env_id), int(pid)) for name, env_id, pid in lines if name == call]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def python_path():
    """For a process that imports this module. It keeps the folder of old releases, if any."""
    return os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))


def start_script(folder, source, **keywords):
    """Starts a script, with no main guard, that can import this module."""
    script = Path(folder) / "script.py"
    script.write_text(textwrap.dedent(source))
    environ = os.environ | {"PYTHONPATH": python_path()} | keywords.pop("env", {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, script], cwd=folder, env=environ, **pipes, **keywords)


def run_script(folder, source, quiet=True, **keywords):
    """Returns the output of a script that must succeed and, if `quiet`, print no warning."""
    with start_script(folder, source, **keywords) as process:
        try:
            output, errors = process.communicate(timeout=100)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    assert not (quiet and errors), errors
    return output
