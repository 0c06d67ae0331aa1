"""The races of test_ray.py, for tests/support/ray_harness.py to run with RACE ROUNDS OUTPUT."""

import contextlib
import pickle
import sys
from pathlib import Path

import numpy as np

import fastenv
import ray_harness
from fastenv.cli.bench.comparison import Setup, compare
from fastenv.cli.bench.contenders import Contender, vector_env
from fastenv.cli.bench.steppers import Stepper, sample_actions
from workloads import WORKLOADS

SHARDS, ACTOR_EACH, LOCAL = "shards", "an actor each", "local"
BARE_CALLS = "bare calls"
NODES = ("head", "second")


class OneEnv:
    def __init__(self, factory, seed):
        self.env = factory()
        self.env.reset(seed=seed)

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs = self.env.reset()[0]
        return obs, reward, terminated or truncated, info


class ActorForEachEnv(Stepper):
    """Plain Ray in lock step, with the setting that spares fastenv's own calls some work."""

    def __init__(self, factory, num_envs, resources=None):
        ray_harness.require_isolation()
        import ray

        ray.init(address="auto")
        self._ray = ray
        actor = ray.remote(num_cpus=0, scheduling_strategy="SPREAD", enable_task_events=False)
        one_env = actor(OneEnv)
        batches = sample_actions(factory().action_space, num_envs)
        actions = [list(map(int, batch)) for batch in batches]
        envs = [
            one_env.options(resources=own).remote(factory, seed)
            for seed, own in enumerate(resources or [{}] * num_envs)
        ]
        super().__init__(envs, actions)
        self.advance(1)

    def advance(self, calls):
        for _ in range(calls):
            pairs = zip(self.envs, next(self._actions), strict=True)
            results = self._ray.get([env.step.remote(action) for env, action in pairs])
            np.stack([result[0] for result in results])

    def count_steps(self, calls):
        return calls * len(self.envs)

    def close(self):
        self._ray.shutdown()


class BareCalls(ActorForEachEnv):
    """The most that Ray allows: one env on each node, counted as if the others were free."""

    def __init__(self, factory, num_envs):
        super().__init__(factory, len(NODES), [{node: 1} for node in NODES])
        self._num_envs = num_envs

    def count_steps(self, calls):
        return calls * self._num_envs


def on_ray(name, workers, **settings):
    cluster = fastenv.remote.Ray(num_cpus=0, start_timeout=600, **settings)
    return vector_env({"workers": workers, "cluster": cluster}, name)


WAITING = WORKLOADS["waiting"].num_envs
ON_THIS_MACHINE = vector_env({"workers": WAITING}, LOCAL)
# Dozens of actors take CPU time even when idle, so they get a race of their own.
RACES = {
    "cartpole64": (
        "cartpole64",
        [on_ray(SHARDS, 2), Contender(ACTOR_EACH, "peer", ActorForEachEnv)],
    ),
    "waiting": (
        "waiting",
        [on_ray(SHARDS, WAITING), Contender(BARE_CALLS, "peer", BareCalls), ON_THIS_MACHINE],
    ),
    "waiting apart": (
        "waiting",
        [on_ray(ACTOR_EACH, WAITING, workers_per_actor=1), ON_THIS_MACHINE],
    ),
}


if __name__ == "__main__":
    name, rounds, output = sys.argv[1:]
    workload, contenders = RACES[name]
    setup = Setup(*WORKLOADS[workload], 0.5, timeout=600)
    with contextlib.closing(ray_harness.Nodes()), compare(setup, contenders) as race:
        for _ in range(int(rounds)):
            race.run_round()
        Path(output).write_bytes(pickle.dumps(race.results))
