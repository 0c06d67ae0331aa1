"""The pool and spares, against the fastest peer and against lock step."""

import time
from functools import partial

import numpy as np
import pytest

import fastenv
from fastenv.cli.bench import contenders
from fastenv.cli.bench.contenders import Contender
from fastenv.cli.bench.steppers import SEED, GymnasiumStepper, Stepper
from figures import rate, ratio
from workloads import WORKLOADS

pytestmark = pytest.mark.timeout(900)

POLICY_SECONDS = 300e-6


def think(seconds):
    """Computes, as a policy does: it neither sleeps nor lets go of its CPU."""
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


class Looping(Stepper):
    """Counts by the ledger, which leaves resets out."""

    def __init__(self, envs, size, policy_seconds):
        super().__init__(envs, np.random.default_rng(SEED).integers(2, size=(256, size)))
        self._size, self._policy_seconds, self._counted = size, policy_seconds, 0

    def count_steps(self, calls):
        before, self._counted = self._counted, self.envs.total_steps
        return self._counted - before


class PoolLoop(Looping):
    def __init__(self, size, policy_seconds, options, factory, num_envs):
        super().__init__(fastenv.Pool([factory] * num_envs, **options), size, policy_seconds)
        self.envs.start(seed=SEED)

    def advance(self, calls):
        for _ in range(calls):
            batch = self.envs.recv(self._size)
            think(self._policy_seconds)
            self.envs.send(next(self._actions), batch.env_ids)


class LockStepLoop(Looping):
    def __init__(self, policy_seconds, factory, num_envs):
        super().__init__(fastenv.VectorEnv([factory] * num_envs), num_envs, policy_seconds)
        self.envs.reset(seed=SEED)

    def advance(self, calls):
        for _ in range(calls):
            think(self._policy_seconds)
            self.envs.step(next(self._actions))


def with_spares(factory, num_envs):
    env_fns = [factory] * num_envs
    return GymnasiumStepper(fastenv.VectorEnv(env_fns, spare_fns=env_fns))


def test_slow_resets(race, report):
    workload = WORKLOADS["slow_reset"]
    pool = partial(PoolLoop, workload.num_envs // 4, 0, {"workers": workload.num_envs})
    ours = [Contender("Pool", "fastenv", pool), Contender("spares", "fastenv", with_spares)]
    results = race(workload, [*ours, *contenders.PEERS], rounds=5, seconds=1.0)
    for each in (results[contender.name] for contender in ours):
        report(
            "slow_reset, with a process for each env",
            each.name,
            steps_per_second=rate(each),
            fastest_peer=results.fastest_peer.name,
            vs_fastest_peer=ratio(each, results.fastest_peer),
        )


def test_pool_with_policy(race, report):
    entrants = {
        "Pool": partial(PoolLoop, 32, POLICY_SECONDS, {}),
        "once for each 32": partial(LockStepLoop, 2 * POLICY_SECONDS),
        "once for all 64": partial(LockStepLoop, POLICY_SECONDS),
    }
    results = race(
        WORKLOADS["cartpole64"],
        [Contender(name, "fastenv", build) for name, build in entrants.items()],
        rounds=40,
    )
    for name in list(entrants)[1:]:
        report(
            "cartpole64 with a 300 us policy: Pool, 32 at a time, against lock step that pays it",
            name,
            pool_steps_per_second=rate(results["Pool"]),
            lock_step_steps_per_second=rate(results[name]),
            ratio=ratio(results["Pool"], results[name]),
        )
