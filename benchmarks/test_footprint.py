"""What a batch takes from the machine: memory over a long run, and CPU time while it is idle."""

import contextlib
import time

import psutil
import pytest

import fastenv
from eventful import Eventful
from fastenv.cli.bench import contenders
from workloads import WORKLOADS, Null

pytestmark = pytest.mark.timeout(900)

MIB = 2**20
NUM_ENVS = 64
STRETCHES = 100
# A leak of one byte a step would pass this twice over.
MOST_GROWTH = 4 * MIB


def resident_bytes(pids):
    return sum(psutil.Process(pid).memory_info().rss for pid in pids)


@pytest.mark.parametrize(
    ("make_env", "make_class"),
    [
        pytest.param(Null, contenders.vector_env, id="plain-gymnasium"),
        pytest.param(Eventful, contenders.vector_env, id="eventful-gymnasium"),
        pytest.param(Eventful, contenders.sb3_vec_env, id="eventful-sb3"),
    ],
)
def test_memory(make_env, make_class, measure, report, short, request):
    steps_a_stretch = (100_000 if short else 10_000_000) // STRETCHES
    with contextlib.closing(make_class({}).build(make_env, NUM_ENVS)) as stepper:
        envs = stepper.envs

        def seconds_per_step():
            began, first = time.perf_counter(), envs.total_steps
            while envs.total_steps - first < steps_a_stretch:
                stepper.advance(10)
                stepper.count_steps(10)
            return (time.perf_counter() - began) / (envs.total_steps - first)

        stepper.advance(1000)
        stepper.count_steps(1000)
        groups = {"main": [psutil.Process().pid], "workers": envs.worker_pids}
        before = {name: resident_bytes(pids) for name, pids in groups.items()}
        warm_up_steps = envs.total_steps
        measure(seconds_per_step, rounds=STRETCHES)
        growth = {name: resident_bytes(pids) - before[name] for name, pids in groups.items()}
        report(
            "Resident memory over a long run",
            request.node.callspec.id,
            steps=float(envs.total_steps - warm_up_steps),
            episodes=float(envs.episode_counts.sum()),
            main_growth_mib=growth["main"] / MIB,
            workers_growth_mib=growth["workers"] / MIB,
        )
    assert max(growth.values()) < MOST_GROWTH


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def test_idle(benchmark, report, short):
    workload = WORKLOADS["cartpole64"]
    seconds = 1 if short else 20
    with fastenv.VectorEnv([workload.make_env] * workload.num_envs) as envs:
        envs.reset(seed=0)
        # Straight after quick steps, the workers are at their most willing to spin.
        for _ in range(200):
            envs.step(envs.action_space.sample())
        processes = psutil.Process().children(recursive=True)
        assert set(envs.worker_pids) <= {process.pid for process in processes}
        before = cpu_seconds(processes)
        benchmark.pedantic(time.sleep, (seconds,))
        report(
            "An idle batch, over all its processes",
            "cartpole64",
            workers=len(envs.worker_pids),
            idle_seconds=seconds,
            percent_of_a_cpu=100 * (cpu_seconds(processes) - before) / seconds,
        )
