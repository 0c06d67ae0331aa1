"""Constants, globals and the global generators: a snapshot replays exactly, or is refused."""

import functools
import json
import random
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import fastenv
import outside_envs
from fastenv import SnapshotError
from outside_envs import CHANGING, Scorer, rewards
from rigs import run_script

SUPPORT = str(Path(outside_envs.__file__).parent)


def started(factory, count=1, **options):
    envs = fastenv.VectorEnv([factory] * count, context="fork", **options)
    envs.reset(seed=0)
    rewards(envs, 3)
    return envs


def replays(envs, steps=12):
    snapshot, expected = envs.snapshot(), rewards(envs, steps)
    envs.restore(snapshot)
    return rewards(envs, steps) == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_constants_keep_their_identity(workers):
    with started(outside_envs.with_constants, 2, workers=workers) as envs:
        envs.restore(envs.snapshot(0), indices=[0, 1])
        assert rewards(envs, 1) == [[2**13 - 1] * 2]


@pytest.mark.parametrize("factory", CHANGING)
def test_what_an_env_changes_outside_itself_is_restored(factory):
    with started(factory, 2, workers=2) as envs:
        assert replays(envs)
        root, expected = envs.snapshot(1), rewards(envs)
        envs.restore(root, indices=[0, 1])
        assert rewards(envs) == [[second, second] for _, second in expected]


@pytest.mark.slow
def test_it_is_restored_in_a_new_process(tmp_path):
    expected = []
    for number, factory in enumerate([*CHANGING, outside_envs.with_constants]):
        with started(factory, workers=1) as envs:
            envs.snapshot().save(tmp_path / str(number))
            expected.append(rewards(envs))
    source = f"""
        import sys, fastenv
        sys.path.append({SUPPORT!r})
        from outside_envs import CHANGING, rewards, with_constants
        found = []
        for number, factory in enumerate([*CHANGING, with_constants]):
            with fastenv.VectorEnv([factory], workers=1, context="fork") as envs:
                envs.restore(str(number))
                found.append(rewards(envs))
        print(found)
        """
    assert json.loads(run_script(tmp_path, source)) == expected


@pytest.mark.slow
def test_a_scripts_own_globals_are_found_in_workers_that_are_not_forks(tmp_path):
    source = f"""
        import sys, fastenv
        sys.path.append({SUPPORT!r})
        from outside_envs import Scorer, Tile, rewards

        GOAL, SEEN, STEPS = Tile("goal"), [], 0

        class Own(Scorer):
            def begin(self):
                self.goal = GOAL

            def score(self):
                global STEPS
                STEPS += 1
                SEEN.append(STEPS)
                return sum(SEEN) * (self.goal is GOAL)

        if __name__ == "__main__":
            with fastenv.VectorEnv([Own], workers=1, context="spawn") as envs:
                envs.reset()
                rewards(envs, 1)
                snapshot = envs.snapshot()
                rewards(envs, 2)
                envs.restore(snapshot)
                print(rewards(envs, 2))
            with fastenv.VectorEnv([Own], workers=0) as envs:
                envs.restore(snapshot)
                print(rewards(envs, 2))
        """
    assert run_script(tmp_path, source) == "[[3.0], [6.0]]\n" * 2


def test_code_without_source_is_taken_to_change_all_that_it_names():
    module = {"__name__": "__main__", "Scorer": Scorer}
    source = """if True:
        TABLE, COUNT = {}, 0
        class Typed(Scorer):
            def score(self):
                global COUNT
                COUNT += 1
                TABLE[COUNT] = self.t
                return sum(TABLE.values()) + COUNT
        """
    exec(source, module)
    with started(module["Typed"], workers=0) as envs:
        assert replays(envs)


def test_a_large_package_is_not_analyzed(monkeypatch):
    monkeypatch.delattr("fastenv._snapshot.state.outside.inspect_env")
    factory = functools.partial(
        gym.make, "highway_env:highway-fast-v0", config={"vehicles_count": 2}
    )
    with started(factory, 2, workers=0) as envs:
        assert replays(envs, 2)
        envs.restore(envs.snapshot(0), indices=[1])
        first, second = envs.step([1, 1])[0]
        assert np.array_equal(first, second)


def test_a_module_that_is_first_imported_in_a_step(tmp_path, monkeypatch):
    class Late(Scorer):
        def score(self):
            import late_table

            late_table.ROWS.append(self.t)
            return sum(late_table.ROWS)

    (tmp_path / "late_table.py").write_text("ROWS = []")
    monkeypatch.syspath_prepend(tmp_path)
    with fastenv.VectorEnv([Late], workers=1, context="fork") as envs:
        envs.reset()
        assert replays(envs)


def test_a_table_that_envs_share_is_restored_only_with_all_of_them():
    with started(outside_envs.Table, 2, workers=1) as envs:
        assert replays(envs)
        whole, part = envs.snapshot(), envs.snapshot(0)
        expected = rewards(envs)
        envs.restore(whole)
        rewards(envs, 3)
        pytest.raises(SnapshotError, envs.restore, part).match("VISITS.*whole batch")
        assert rewards(envs, 9) == expected[3:]
    with started(outside_envs.Table, 2, workers=2) as envs:
        pytest.raises(SnapshotError, envs.restore, whole).match("VISITS.*same workers")
    with started(outside_envs.Registered, 2, workers=1) as envs:
        pytest.raises(SnapshotError, envs.snapshot).match("global table.*Leave workers unset")


def test_a_generator_that_envs_took_from_a_module_stays_shared():
    with started(outside_envs.SharedDice, 2, workers=1) as envs:
        assert replays(envs)


def test_what_cannot_be_rewound_is_refused():
    class Bullet(Scorer):
        def score(self):
            return pybullet.stepSimulation()

    pybullet = types.ModuleType("pybullet")
    pybullet.stepSimulation = int
    for factory, words in [
        (outside_envs.Generating, "MOVES, which holds builtins.generator"),
        (outside_envs.Caching, "cache of random_level"),
        (Bullet, "pybullet.*get_snapshot_state"),
    ]:
        with started(factory, workers=1) as envs:
            pytest.raises(SnapshotError, envs.snapshot).match(words)


def test_a_constant_that_has_gone_is_named(monkeypatch):
    with started(outside_envs.with_constants, workers=0) as envs:
        snapshot = envs.snapshot()
        monkeypatch.delattr(outside_envs, "GOAL")
        pytest.raises(SnapshotError, envs.restore, snapshot).match("outside_envs.GOAL")


def test_a_restore_leaves_the_scripts_streams_and_logs_alone(monkeypatch):
    monkeypatch.setattr(outside_envs, "LOG", [])
    with started(outside_envs.Logging, workers=0) as envs:
        snapshot = envs.snapshot()
        first = random.random(), np.random.rand()
        rewards(envs, 2)
        envs.restore(snapshot)
        assert not {random.random(), np.random.rand()} & set(first)
    assert outside_envs.LOG == [1, 2, 3, 4, 5]


def drawing_with(draw):
    class Draws(Scorer):
        def score(self):
            return draw()

    return Draws


def test_an_env_that_draws_from_the_scripts_streams_is_refused():
    import pandas
    import scipy.stats
    import torch

    class Holding(Scorer):
        def __init__(self):
            self.rng = np.random

        def score(self):
            return self.rng.rand()

    def local_import():
        from numpy.random import rand

        return rand()

    prices = pandas.Series([1.0, 2.0])
    draws = [random.random, local_import, lambda: torch.rand(1), lambda: scipy.stats.norm.rvs()]
    for factory in [Holding, *map(drawing_with, [*draws, lambda: prices.sample().item()])]:
        with started(factory, workers=0) as envs:
            pytest.raises(SnapshotError, envs.snapshot).match("workers=0.*own_global_rng")
        with started(lambda f=factory: fastenv.adapt(f(), own_global_rng=True), workers=0) as envs:
            assert replays(envs)


def test_a_workers_streams_do_not_go_into_the_scripts():
    with started(outside_envs.Drawing, workers=1) as envs:
        snapshot = envs.snapshot()
    with started(outside_envs.Drawing, workers=0) as envs:
        pytest.raises(SnapshotError, envs.restore, snapshot).match("batch with workers")


@pytest.mark.parametrize("count", [1, 2])
def test_constants_keep_their_identity_in_code_too_large_to_analyze(monkeypatch, count):
    monkeypatch.setattr("fastenv._snapshot.state.outside._MAX_FUNCTIONS", 0)
    with started(outside_envs.with_constants, count, workers=0) as envs:
        envs.restore(envs.snapshot())
        assert rewards(envs, 1) == [[2**13 - 1] * count]


@pytest.mark.parametrize("factory", [outside_envs.GlobalCurriculum, outside_envs.ClassCurriculum])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_variable_that_only_a_call_assigns_is_restored(factory, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr("fastenv._snapshot.state.outside._MAX_FUNCTIONS", 0)
    with started(factory) as envs:
        envs.call("harder")
        snapshot = envs.snapshot()
        envs.call("harder")
        envs.restore(snapshot)
        assert rewards(envs, 1) == [[2]]


def test_views_of_a_dict_go_on_following_it():
    with started(outside_envs.DictViews, workers=0) as envs:
        assert replays(envs)


def test_a_table_keyed_by_addresses_is_refused():
    with started(outside_envs.KeyedByAddress, workers=0) as envs:
        pytest.raises(SnapshotError, envs.snapshot).match(r"id\(\) of a outside_envs.Tile")
