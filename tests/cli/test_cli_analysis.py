"""The split of a step and the sweep's recommendation, on cases whose answers are known."""

import contextlib
import sys
import time

import gymnasium as gym
import pytest

from cli_envs import Recorder
from fastenv.cli.bench import contenders, plot, split, sweep
from fastenv.cli.bench.naming import NamedEnv, parse_keywords
from fastenv.cli.bench.profile import profile_env
from fastenv.cli.bench.results import Result, ResultSet
from fastenv.cli.bench.sweep import Cell
from fastenv.cli.errors import CommandError


@pytest.mark.parametrize("make_class", [contenders.vector_env, contenders.sb3_vec_env])
def test_the_split_leaves_out_what_came_before_and_between_the_turns(make_class):
    class SlowToStart(Recorder):
        def reset(self, **keywords):
            time.sleep(0.01 if self.episodes else 0.3)
            return super().reset(**keywords)

    with contextlib.closing(make_class({"workers": 0}).build(SlowToStart, 1)) as stepper:
        stepper.add_pause(0.001)
        start = split.times_so_far(stepper)
        taken = stepper.run_calls(12).seconds
        time.sleep(0.3)
        found = split.split_since(start, stepper)
    seconds = found["seconds"]
    assert seconds["policy"] == pytest.approx(0.001)
    assert seconds["resets"] >= 0.002
    assert 12 * sum(seconds.values()) <= taken
    assert sum(found["shares"].values()) == pytest.approx(1)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_split_does_not_count_its_own_question_as_a_step(workers):
    class Slow(Recorder):
        def step(self, action):
            time.sleep(0.02)
            return super().step(action)

    with contextlib.closing(contenders.vector_env({"workers": workers}).build(Slow, 1)) as stepper:
        start = split.times_so_far(stepper)
        stepper.run_calls(1)
        assert sum(split.split_since(start, stepper)["seconds"].values()) >= 0.02


@pytest.mark.parametrize(
    ("length", "reset_seconds", "expected"),
    [(50, 20, (50, True)), (50, 0.001, (None, False)), (10**6, 10**4, (None, True))],
    ids=["slow-resets", "quick-resets", "no-end-in-time"],
)
def test_a_profile_gives_each_layers_own_time(length, reset_seconds, expected, monkeypatch):
    now = 0

    class Costing(gym.Wrapper):
        def __init__(self, env, seconds):
            super().__init__(env)
            self.seconds = seconds

        def step(self, action):
            nonlocal now
            now += self.seconds[0]
            return self.env.step(action)

        def reset(self, **keywords):
            nonlocal now
            now += self.seconds[1]
            return self.env.reset(**keywords)

    env = Costing(Costing(Recorder(length), (3, reset_seconds)), (1, 0))
    with monkeypatch.context() as patch:
        for clock in ("perf_counter", "process_time"):
            patch.setattr(time, clock, lambda: now)
        profile = profile_env(env, 16, 2, least_seconds=10, most_seconds=10**5)
    assert (profile.episode_length, profile.resets_matter) == expected
    assert [layer.name for layer in profile.layers] == ["Costing", "Costing", "Recorder"]
    assert [layer.step_seconds for layer in profile.layers] == pytest.approx([1, 3, 0])
    assert [layer.reset_seconds for layer in profile.layers] == pytest.approx([0, reset_seconds, 0])


def test_a_profile_counts_once_a_layer_that_calls_itself_or_skips_another(monkeypatch):
    now = 0

    class Lander(Recorder):
        def step(self, action):
            nonlocal now
            now += 1
            return super().step(action)

        def reset(self, **keywords):
            result = super().reset(**keywords)
            self.step(self.action_space.sample())
            return result

    class Bypass(gym.Wrapper):
        def step(self, action):
            return self.unwrapped.step(action)

    with monkeypatch.context() as patch:
        for clock in ("perf_counter", "process_time"):
            patch.setattr(time, clock, lambda: now)
        profile = profile_env(Bypass(gym.Wrapper(Lander(5))), 1, 1, 10, 100)
    assert profile.layers == [("Bypass", 0, 0), ("Wrapper", 0, 0), ("Lander", 1, 1)]
    assert (profile.step_seconds, profile.reset_seconds) == (1, 1)


def test_no_whisker_reaches_a_negative_speed():
    assert plot.whiskers([{"steps_per_second": 100, "spread": 3}]) == [[75], [100]]


def test_the_grid_has_the_given_batch_and_no_idle_workers():
    cells = sweep.grid(Cell(64, 5), cpus=8)
    assert [cell.workers for cell in cells if cell.num_envs == 16] == [None, 0, 4, 5, 16]
    assert [cell.workers for cell in cells if cell.num_envs == 64] == [None, 0, 4, 5, 16, 64]
    assert [cell.workers for cell in cells if cell.num_envs == 256] == [None, 0, 4, 5, 16]
    assert len(cells) == 16


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ({(8, 0): 50, (8, 8): 91, (32, 32): 100}, (8, 8)),
        ({(8, 0): 50, (8, 8): 89, (32, 32): 100}, (32, 32)),
        ({(2000, 0): 96, (2000, 2000): 100}, (2000, 0)),
        ({(2000, 0): 100, (2000, None): 96}, (2000, None)),
        ({(2000, 0): 100, (2000, None): 94}, (2000, 0)),
    ],
)
def test_more_envs_and_unusual_workers_have_to_earn_their_place(rates, expected):
    assert sweep.recommend({Cell(*cell): rate for cell, rate in rates.items()}) == expected


def raced(rounds_by_cell, workers=None):
    return ResultSet(
        (cell.name, Result("", "fastenv", rounds, [1] * len(rounds), workers=workers))
        for cell, rounds in rounds_by_cell.items()
    )


def test_batches_that_fail_or_do_not_fit_are_reported_and_not_recommended():
    cells = failed, slow, large = [Cell(4, 0), Cell(4, 4), Cell(16, 0)]
    assert sweep.that_fit(cells, bytes_per_env=2**30, free_bytes=20 * 2**30) == [failed, slow]
    results = raced({failed: [], slow: [5.0]})
    results[failed.name].fail("one per process")
    assert [bool(row["error"]) for row in sweep.rows_as_json(cells, results)] == [True, False, True]
    best = sweep.candidates(cells, results, large, cpus=2)
    assert best == {"recommended": slow, "for_given_size": None}


@pytest.mark.parametrize(("auto_workers", "expected"), [(2, 0), (8, None)])
def test_envs_that_fastenv_keeps_apart_are_not_told_to_share(auto_workers, expected):
    rounds = {Cell(8, None): [10], Cell(8, 0): [99]}
    best = sweep.candidates(list(rounds), raced(rounds, auto_workers), Cell(8, None), cpus=2)
    assert best["recommended"] == Cell(8, expected)


@pytest.mark.parametrize(
    ("second_race", "expected"), [([20, 21, 19], (4, 2)), ([30, 6, 9], (None, 1)), ([], (None, 1))]
)
def test_a_gain_is_promised_only_if_a_second_race_shows_it(second_race, expected):
    given, other = Cell(4, None), Cell(4, 4)
    rerun = raced({given: [10, 10, 10], other: second_race})
    advice = sweep.advice_as_json(other, given, rerun, NamedEnv("A-v0"), is_id=True)
    assert (advice["workers"], advice["ratio_to_given"]) == expected


def built_by(env, *, is_id):
    imports, expression = env.source(is_id=is_id)
    exec(imports, names := {})
    return eval(expression, names)


@pytest.mark.parametrize(
    ("name", "is_id"), [("cli_envs:Waiting-v0", True), ("cli_envs:Waiting", False)]
)
def test_code_to_paste_builds_the_env(name, is_id):
    assert built_by(NamedEnv(name, {"length": 7}), is_id=is_id).unwrapped.length == 7


def test_a_path_names_an_env_even_inside_a_package(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    package = tmp_path / "it's here" / "typed_package"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("size = 3")
    (package / "env.py").write_text("from . import size\nmake = lambda: size")
    env = NamedEnv(f"{package}/env.py:make")
    assert built_by(env, is_id=False) == env.load()() == 3
    (tmp_path / "json.py").write_text("loads = None")
    with pytest.raises(CommandError, match="rename the file"):
        NamedEnv(f"{tmp_path}/json.py:loads").load()


def test_code_to_paste_keeps_odd_names_and_values(tmp_path, monkeypatch):
    (tmp_path / "odd-name.py").write_text("make = dict")
    monkeypatch.syspath_prepend(tmp_path)
    keywords = parse_keywords(["a='); exit(3) #\n", "lambda=1e999", "c=[(1,), {2: 'x'}]"])
    assert built_by(NamedEnv("odd-name:make", keywords), is_id=False) == keywords
