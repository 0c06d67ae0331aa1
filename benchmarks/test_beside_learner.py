"""Stepping with a learner's work between the steps. The whole loop is timed, and the step alone."""

import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from fastenv.cli.bench import contenders
from figures import detail, ratio
from workloads import WORKLOADS

pytestmark = pytest.mark.timeout(900)


def computing(seconds, num_envs):
    def compute():
        until = time.perf_counter() + seconds
        while time.perf_counter() < until:
            pass

    return compute


def network(kind, num_envs):
    """SB3's default policies, at torch's default thread count."""
    import torch
    from stable_baselines3.common import policies

    shape, dtype = ((17,), np.float32) if kind == "mlp" else ((4, 84, 84), np.uint8)
    cls = policies.ActorCriticPolicy if kind == "mlp" else policies.ActorCriticCnnPolicy
    policy = cls(gym.spaces.Box(0, 255, shape, dtype), gym.spaces.Discrete(6), lambda _: 0.0)
    observations = torch.from_numpy(np.zeros((num_envs, *shape), dtype))
    return torch.no_grad()(partial(policy, observations))


LEARNERS = {
    "0.5 ms": partial(computing, 0.0005),
    "3 ms": partial(computing, 0.003),
    "MLP": partial(network, "mlp"),
    "CNN": partial(network, "cnn"),
}
CASES = {
    "cartpole": (WORKLOADS["cartpole64"]._replace(num_envs=16), ["0.5 ms", "3 ms", "MLP"]),
    "cheetah": (WORKLOADS["cheetah"], ["0.5 ms", "3 ms", "MLP"]),
    "atari": (WORKLOADS["atari"]._replace(num_envs=8), ["3 ms", "CNN"]),
}


class Loop:
    def __init__(self, build, learner, factory, num_envs):
        self._stepper = build(factory, num_envs)
        self._think = LEARNERS[learner](num_envs)
        self._details = {}

    def steps_per_second(self, start_at, stop_at):
        calls, stepping, began = 0, 0.0, time.perf_counter()
        while calls < 2 or time.perf_counter() < stop_at:
            self._think()
            before = time.perf_counter()
            self._stepper.advance(1)
            stepping += time.perf_counter() - before
            calls += 1
        seconds = time.perf_counter() - began
        self._details = {"step_seconds": stepping / calls}
        return self._stepper.count_steps(calls) / seconds

    def details(self):
        return self._details

    def close(self):
        self._stepper.close()


@pytest.mark.parametrize(
    ("name", "learner"), [(name, each) for name, (_, own) in CASES.items() for each in own]
)
def test_beside_learner(name, learner, race, report):
    entrants = [contenders.vector_env({"fuse": False}), contenders.SYNC]
    loops = [each._replace(build=partial(Loop, each.build, learner)) for each in entrants]
    ours, sync = race(CASES[name][0], loops, rounds=15).values()
    report(
        "Beside a learner, unfused, against SyncVectorEnv",
        f"{name}, {learner}",
        step=detail(sync, "step_seconds") / detail(ours, "step_seconds"),
        whole_loop=ratio(ours, sync),
    )
