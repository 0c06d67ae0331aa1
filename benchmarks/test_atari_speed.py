"""Fused Atari envs against ALE's vector env and EnvPool, set to do the same preprocessing."""

from functools import partial

import pytest

from fastenv.cli.bench import batched, contenders
from figures import rate, ratio
from workloads import WORKLOADS

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("game", ["Pong", "Breakout"])
@pytest.mark.parametrize("name", ["atari", "atari_sb3"])
def test_against_engines(name, game, race, report):
    workload = WORKLOADS[name]._replace(make_env=partial(WORKLOADS[name].make_env, game))
    with workload.make_env() as env:
        engines, _ = batched.rows_for(env, None, [])
    assert len(engines) == 2, "run: make test-tools"
    batch_class = contenders.vector_env if name == "atari" else contenders.sb3_vec_env
    fused, unfused = batch_class({}), batch_class({"fuse": False})._replace(name="fuse=False")
    # Long enough for each env to play several episodes of Breakout.
    results = race(workload, [fused, unfused, *engines], rounds=24, seconds=0.2)

    ours = results[fused.name]
    report(
        "Atari, 16 envs (targets against the faster engine: 1.15x, and 1.1x for atari_sb3)",
        f"{name} {game}",
        steps_per_second=rate(ours),
        vs_unfused=ratio(ours, results[unfused.name]),
        vs_ale=ratio(ours, results[batched.ALE]),
        vs_envpool=ratio(ours, results[batched.ENVPOOL.name]),
    )
