"""Native kernels against EnvPool and Gymnasium's batched envs. Nothing here asserts a speed."""

from functools import partial

import gymnasium as gym
import pytest

from fastenv.cli.bench import batched
from figures import rate, ratio
from workloads import Workload

pytestmark = pytest.mark.timeout(900)

IDS = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]


@pytest.mark.parametrize("num_envs", [64, 4096])
@pytest.mark.parametrize("env_id", IDS)
def test_kernels(env_id, num_envs, race, report):
    assert batched.ENVPOOL.is_installed, "run: make test-tools"
    peers = [batched.ENVPOOL, *([batched.GYMNASIUM] if gym.spec(env_id).vector_entry_point else [])]
    workload = Workload(partial(gym.make, env_id), num_envs)
    results = race(workload, [batched.NATIVE, *peers], rounds=30, seconds=0.05)

    native, peer = results[batched.NATIVE.name], results.fastest_batched
    report(
        "Native kernels",
        f"{env_id} x {num_envs}",
        steps_per_second=rate(native),
        fastest_peer=peer.name,
        its_steps_per_second=rate(peer),
        vs_fastest_peer=ratio(native, peer),
    )
