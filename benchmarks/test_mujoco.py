"""Fused MuJoCo envs against EnvPool, and against themselves unfused. Nothing asserts a speed."""

from functools import partial

import gymnasium as gym
import pytest

from fastenv.cli.bench import batched, contenders
from figures import rate, ratio
from workloads import Workload

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("name", ["HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid"])
def test_mujoco(name, race, report):
    assert batched.ENVPOOL.is_installed, "run: make test-tools"
    ours = contenders.vector_env({})
    unfused = contenders.vector_env({"fuse": False}, "unfused")
    workload = Workload(partial(gym.make, f"{name}-v5"), 16)
    results = race(workload, [ours, unfused, batched.ENVPOOL, contenders.SYNC], rounds=12)

    fused = results[ours.name]
    report(
        "Fused MuJoCo, 16 envs",
        f"{name}-v5",
        steps_per_second=rate(fused),
        vs_envpool=ratio(fused, results[batched.ENVPOOL.name]),
        vs_unfused=ratio(fused, results[unfused.name]),
        vs_sync=ratio(fused, results[contenders.SYNC.name]),
    )
