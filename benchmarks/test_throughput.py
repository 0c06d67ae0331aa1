"""Env steps a second, as ratios within one run. Nothing here asserts a speed."""

import os

import pytest

from fastenv.cli.bench import contenders
from fastenv.cli.bench.results import fastest
from figures import rate, ratio
from workloads import WORKLOADS

pytestmark = pytest.mark.timeout(900)

# Envs that wait get a worker each, so their limit is a loop for each too.
LOOPS = {"waiting": 32, "slow_reset": 16}
# A turn must be long enough to hold its share of slow resets.
SCHEDULES = {"slow_reset": {"rounds": 5, "seconds": 0.4}}


@pytest.mark.parametrize("name", [name for name in WORKLOADS if "atari" not in name])
def test_against_peers(name, race, report):
    workload, options = WORKLOADS[name], {"fuse": False}
    ours = [
        contenders.vector_env(options),
        contenders.sb3_vec_env(options),
        contenders.vector_env(options | {"workers": 0}, "workers=0"),
    ]
    limit = contenders.limit(contenders.limit_loops(workload.num_envs, LOOPS.get(name, 0)))
    results = race(workload, [*ours, *contenders.PEERS, limit], **SCHEDULES.get(name, {}))

    vector_env, sb3_vec_env, no_workers = (results[each.name] for each in ours)
    sb3_peer = fastest(results[each.name] for each in (contenders.DUMMY, contenders.SUBPROC))
    report(
        "Throughput: VectorEnv, unless the column says otherwise",
        name,
        steps_per_second=rate(vector_env),
        fastest_peer=results.fastest_peer.name,
        vs_fastest_peer=ratio(vector_env, results.fastest_peer),
        share_of_limit=ratio(vector_env, results.limit),
        sb3_class_vs_sb3=ratio(sb3_vec_env, sb3_peer),
        no_workers_vs_sync=ratio(no_workers, results[contenders.SYNC.name]),
    )


def test_episode_hook(race, report):
    hooked = contenders.vector_env({"on_episode_end": lambda episode: None}, "hooked")
    plain = contenders.vector_env({}, "plain")
    results = race(WORKLOADS["null"], [hooked, plain], rounds=90)
    report(
        "With an on_episode_end hook",
        "null",
        steps_per_second=rate(results["hooked"]),
        vs_no_hook=ratio(results["hooked"], results["plain"]),
    )


@pytest.fixture
def single_cpu():
    """Every process started meanwhile inherits the mask."""
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cpus)])
    yield
    os.sched_setaffinity(0, cpus)


@pytest.mark.usefixtures("single_cpu")
def test_one_cpu(race, report):
    confined = contenders.vector_env({"workers": 2})
    results = race(WORKLOADS["cartpole64"], [confined, contenders.SYNC], rounds=90)
    report(
        "Two workers confined to one CPU",
        "cartpole64",
        steps_per_second=rate(results[confined.name]),
        vs_sync=ratio(results[confined.name], results[contenders.SYNC.name]),
    )
