"""docs/architecture.md names the classes that a step, a reset and a restart meet."""

import os
import re
import signal
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import fastenv

ROOT = Path(__file__).parents[2]
NAMED = set(re.findall(r"`(?:sb3\.)?([A-Z][a-z]\w*)", (ROOT / "docs/architecture.md").read_text()))


class Fragile(gym.Wrapper):
    def step(self, action):
        if action:
            raise ValueError("it broke")
        return super().step(action)


def test_every_class_that_it_names_exists():
    files = [*ROOT.glob("python/fastenv/**/*.py"), *ROOT.glob("cpp/**/*.hpp")]
    source = "".join(file.read_text() for file in files)
    assert NAMED - set(re.findall(r"\b(?:class|struct) (\w+)", source)) == set()


@pytest.mark.parametrize("workers", [0, 1])
def test_it_names_the_classes_whose_methods_run(workers):
    met = set()

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("fastenv"):
            met.add(type(frame.f_locals.get("self")))

    factories = [lambda: Fragile(gym.make("CartPole-v1"))]
    with fastenv.VectorEnv(factories, workers=workers, on_failure="restart") as envs:
        sys.setprofile(note)
        try:
            envs.reset(seed=0)
            envs.step(np.array([0]))
            for pid in envs.worker_pids:
                os.kill(pid, signal.SIGKILL)
            *_, truncated, _ = envs.step(np.array([1]))
        finally:
            sys.setprofile(None)
    names = {cls.__name__ for cls in met if cls.__module__.startswith("fastenv")}
    assert truncated.all()
    assert "Rebuilder" in names
    assert {name for name in names if not name.startswith("_")} - NAMED == set()
