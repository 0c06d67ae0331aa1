"""A batch that does not have the machine to itself, against peers that do not either."""

import contextlib
from functools import partial

import pytest

import ppo
from fastenv.cli.bench import contenders
from fastenv.cli.bench.limit import SideBySide
from fastenv.cli.bench.steppers import SB3Stepper
from figures import rate, ratio
from workloads import WORKLOADS

pytestmark = pytest.mark.timeout(900)

STEPPERS = [contenders.vector_env({}), *contenders.PEERS]
every_job = pytest.mark.parametrize("job", ["cartpole64", "cheetah", "learning"])


def learning_task(short):
    return ppo.TASKS["cheetah"].shortened() if short else ppo.TASKS["cheetah"]


def against_fastest_peer(results):
    (ours,) = results.with_role("fastenv")
    return {
        "steps_per_second": rate(ours),
        "fastest_peer": results.fastest_peer.name,
        "vs_fastest_peer": ratio(ours, results.fastest_peer),
    }


def twice(contender):
    def build(factory, num_envs):
        return SideBySide([partial(contender.build, factory, num_envs)] * 2)

    return contender._replace(build=build)


@every_job
def test_two_jobs(job, race, report, short):
    if job == "learning":
        task = learning_task(short)
        results = race(task.workload, [*map(twice, ppo.learners(task, jobs=2))], rounds=9)
    else:
        results = race(WORKLOADS[job], [*map(twice, STEPPERS)])
    report("Two jobs at once, summed", job, **against_fastest_peer(results))


class BesideIdle:
    def __init__(self, build_training, build_evaluation, factory, num_envs):
        # The peers fork, which is only safe before torch has started its threads.
        self._evaluation = build_evaluation(factory, num_envs)
        self._training = build_training(factory, num_envs)

    def steps_per_second(self, start_at, stop_at):
        # Straight after some steps, a batch's workers are at their most willing to spin.
        self._evaluation.steps_per_second(start_at, start_at)
        return self._training.steps_per_second(start_at, stop_at)

    def close(self):
        with contextlib.closing(self._evaluation):
            self._training.close()


def beside_idle(contender, build_evaluation):
    return contender._replace(build=partial(BesideIdle, contender.build, build_evaluation))


def evaluation_batch(task, class_name, factory, num_envs):
    return SB3Stepper(ppo.make_envs(task, class_name, factory, num_envs))


@every_job
def test_beside_evaluation(job, race, report, short):
    if job == "learning":
        task = learning_task(short)
        entrants = [
            beside_idle(each, partial(evaluation_batch, task, each.name))
            for each in ppo.learners(task)
        ]
        results = race(task.workload, entrants, rounds=11)
    else:
        results = race(WORKLOADS[job], [beside_idle(each, each.build) for each in STEPPERS])
    report(
        "Beside an idle evaluation batch of the same class", job, **against_fastest_peer(results)
    )
