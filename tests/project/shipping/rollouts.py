"""Checks an installed fastenv's values against the Gymnasium beside it, and prints what it found.

It needs nothing but fastenv's own dependencies, and compare.py and scripted.py on the path.
"""

import hashlib
import json
import os
import sys
import typing
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import fastenv
from compare import assert_same
from fastenv import _core
from scripted import FORMS, Script, ScriptedEnv

KERNELS = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
SCRIPT = Script(
    spaces.Dict(
        image=spaces.Box(0, 255, (64, 64, 3), np.uint8),  # Large enough to be leased.
        pair=spaces.Tuple([spaces.Discrete(5, start=-2), spaces.Box(-9, 9, (2, 3), np.float32)]),
        half=spaces.Box(-9, 9, (3,), np.float16),
        bits=spaces.MultiBinary(3),
    ),
    spaces.Box(-1, 1, (2,), np.float32),
    tuple(FORMS),
    # NumPy 2 moved the fields of a dtype, so arrays and scalars of several sizes must travel.
    {
        "count": [1, 2**40],
        "cost": [np.float32(0.1), np.float32(-0.0)],
        "level": [np.int16(-3)],
        "grid": [np.arange(6.0).reshape(2, 3)],
        "deep": {"name": ["größe", ""], "wave": [np.array([1j, 2])]},
    },
)


@dataclass(frozen=True)
class Pace:
    size: int


PACE = Pace(3)


class Walker(gym.Env):
    """Python 3.14 keeps annotations in a function, which is neither a method nor state."""

    observation_space = action_space = spaces.Discrete(99)
    position: int

    def reset(self, *, seed=None, options=None):
        self.pace, self.position = PACE, 0
        return 0, {}

    def step(self, action):
        self.position += self.pace.size
        return self.position, 0.0, False, False, {}


def play(envs, steps):
    """Every result is kept to the end, so that a reused buffer shows."""
    with closing(envs):
        envs.action_space.seed(0)
        return [envs.reset(seed=0), *(envs.step(envs.action_space.sample()) for _ in range(steps))]


def check_python_envs(start_method):
    scripted = partial(ScriptedEnv, SCRIPT)
    for factory in (scripted, partial(gym.make, "CartPole-v1")):
        for mode in ("NextStep", "SameStep"):
            expected = play(gym.vector.SyncVectorEnv([factory] * 3, autoreset_mode=mode), 40)
            for where in ({"workers": 0}, {"workers": 2, "start_method": start_method}):
                envs = fastenv.VectorEnv([factory] * 3, autoreset_mode=mode, **where)
                assert_same(play(envs, 40), expected)


def check_what_reads_code(start_method):
    count = 2 * os.cpu_count()
    with fastenv.VectorEnv([Walker] * count, start_method=start_method) as envs:
        assert len(envs.worker_pids) < count, envs.placement
        envs.reset()
        snapshot = envs.snapshot()
        for _ in range(2):
            assert envs.step([0] * count)[0].tolist() == [3] * count
            envs.restore(snapshot)
    assert "obs" in typing.get_type_hints(fastenv.Batch)


def digest_of_kernel(env_id):
    """Of a long rollout, whose start is checked against Gymnasium. It is the same everywhere."""
    found = play(fastenv.make_vec(env_id, 19, "native"), 250)
    expected = play(gym.make_vec(env_id, 19, "sync"), 5)
    digest = hashlib.sha256()
    for own, other in zip(found, expected, strict=False):
        np.testing.assert_allclose(own[0], other[0], rtol=0, atol=1e-5)
    for result in found:
        for array in result[:-1]:
            digest.update(array.tobytes())
    return digest.hexdigest()


def findings(start_method=None):
    check_python_envs(start_method)
    check_what_reads_code(start_method)
    return {
        "python": "{}.{}".format(*sys.version_info),
        "numpy": np.__version__,
        "gymnasium": gym.__version__,
        "module": _core.__file__,
        "instruction_sets": _core.instruction_sets(),
        "digests": {env_id: digest_of_kernel(env_id) for env_id in KERNELS},
    }


if __name__ == "__main__":
    print(json.dumps(findings(*sys.argv[1:])))
