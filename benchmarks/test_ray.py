"""Workers on two Ray nodes of this machine, against an actor for each env and local workers."""

import os
import pickle
import subprocess
import sys

import pytest

import ray_harness
import ray_races
from figures import rate, ratio
from ray_races import ACTOR_EACH, BARE_CALLS, LOCAL, SHARDS

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def race_on_ray(measure, benchmark, short, tmp_path):
    """As ``race``, in a network namespace. What is recorded is the time of ``recorded``."""

    def run(race, recorded):
        rounds, output = 2 if short else 10, tmp_path / "results"
        subprocess.run(
            ray_harness.command(ray_races.__file__, race, rounds, output),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            check=True,
        )
        results = pickle.loads(output.read_bytes())
        assert not {name: each.error for name, each in results.items() if each.error}
        rates = iter(results[recorded].rounds)
        measure(lambda: 1 / next(rates), rounds)
        benchmark.extra_info.update(results.as_json())
        return results

    return run


def test_against_an_actor_for_each_env(race_on_ray, report):
    results = race_on_ray("cartpole64", SHARDS)
    report(
        "Two Ray shards, against an actor for each env (target: 10x)",
        "cartpole64",
        steps_per_second=rate(results[SHARDS]),
        vs_an_actor_each=ratio(results[SHARDS], results[ACTOR_EACH]),
    )


@pytest.mark.parametrize(
    ("race", "rows"),
    [
        ("waiting", {SHARDS: "by default", BARE_CALLS: "limit: a bare call to each node"}),
        ("waiting apart", {ACTOR_EACH: "workers_per_actor=1"}),
    ],
    ids=["default", "apart"],
)
def test_against_local_workers(race, rows, race_on_ray, report):
    results = race_on_ray(race, next(iter(rows)))
    for name, row in rows.items():
        report(
            "A Ray shard for each waiting env, against as many local workers (target: 0.5x)",
            row,
            steps_per_second=rate(results[name]),
            vs_local=ratio(results[name], results[LOCAL]),
        )
