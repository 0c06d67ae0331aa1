"""The split of a step and the sweep's recommendation, on cases whose answers are known."""

import contextlib
import itertools
import time

import pytest

from cli_envs import Recorder
from fastenv._backends.placement import usable_cpus
from fastenv.cli.bench import contenders, split, sweep
from fastenv.cli.bench.naming import NamedEnv, parse_keywords
from fastenv.cli.bench.results import Result, Results
from fastenv.cli.bench.split import Readings, TimerCost
from fastenv.cli.bench.sweep import Cell


def test_the_parts_of_a_known_timeline():
    def every_step(entered, left):
        # The first of the three steps is the lead-in.
        return [start + offset for start in (0, 100, 200) for offset in (entered, left)]

    readings = [
        Readings(1, every_step(10, 30)),
        Readings(1, every_step(34, 90)),
        Readings(2, every_step(20, 30)),
        Readings(2, every_step(32, 40)),
    ]
    # The workers are in envs for 76 and 18, and idle beside the other for 0 and 60.
    free = split.split_steps([100, 200, 300], readings, TimerCost(0, 0))
    assert free == {"env": 47, "waiting": 30, "overhead": 23, "timers": 0}
    costly = split.split_steps([100, 200, 300], readings, TimerCost(inside=1, outside=2))
    assert costly == {"env": 45, "waiting": 30, "overhead": 19, "timers": 6}


@pytest.mark.parametrize("make_face", [contenders.gymnasium_face, contenders.sb3_face])
def test_steps_and_resets_are_env_time_and_the_rest_is_overhead(make_face, monkeypatch):
    # On this clock a reading takes no time, a call of an env 3 s, and a transform 1 s.
    now = 0

    def taking(seconds, result):
        nonlocal now
        now += seconds
        return result

    class Slow(Recorder):
        def step(self, action):
            return taking(3, super().step(action))

        def reset(self, **keywords):
            return taking(3, super().reset(**keywords))

    face = make_face({"workers": 0, "transform_obs": lambda observation: taking(1, observation)})
    with contextlib.closing(split.probe(face).build(lambda: Slow(length=1), 2)) as probe:
        ticks = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(time, "perf_counter", lambda: now + next(ticks) * 1e-9)
            probe.steps_per_second(0, 1)
    # SB3 steps and resets in each call; Gymnasium does one or the other.
    calls = 4 if make_face is contenders.sb3_face else 2
    expected = {"env": 3 * calls, "waiting": 0, "overhead": calls, "timers": 0}
    assert probe.details() == pytest.approx(expected, abs=1e-6)


def test_a_worker_that_finishes_first_is_waiting():
    class FirstSleeps(Recorder):
        def reset(self, *, seed=None, options=None):
            self.seconds = 0.02 if seed == 0 else 0
            return super().reset()

        def step(self, action):
            time.sleep(self.seconds)
            return super().step(action)

    face = contenders.gymnasium_face({"workers": 2, "start_method": "fork"})
    with contextlib.closing(split.probe(face).build(lambda: FirstSleeps(999), 2)) as probe:
        seconds = 1 / probe.steps_per_second(0, 0.1)
    parts = probe.details()
    assert parts["env"] >= 0.0099
    assert parts["waiting"] >= 0.005
    assert sum(parts.values()) == pytest.approx(seconds, rel=0.01)


def test_the_grid_has_the_given_batch_and_no_idle_workers():
    cells = sweep.grid(Cell(64, 5), cpus=8)
    assert [cell.workers for cell in cells if cell.num_envs == 16] == [0, 4, 5, 8, 16]
    assert [cell.workers for cell in cells if cell.num_envs == 64] == [0, 4, 5, 8, 16, 64]
    assert [cell.workers for cell in cells if cell.num_envs == 256] == [0, 4, 5, 8, 16]
    assert len(cells) == 16


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ({(8, 0): 50, (8, 8): 91, (32, 32): 100}, (8, 8)),
        ({(8, 0): 50, (8, 8): 89, (32, 32): 100}, (32, 32)),
        ({(2000, 0): 96, (2000, 2000): 100}, (2000, 0)),
        ({(2000, 0): 100, (2000, usable_cpus()): 96}, (2000, usable_cpus())),
        ({(2000, 0): 100, (2000, usable_cpus()): 94}, (2000, 0)),
    ],
)
def test_more_envs_and_unusual_workers_have_to_earn_their_place(rates, expected):
    assert sweep.recommend({Cell(*cell): rate for cell, rate in rates.items()}) == expected


def test_batches_that_fail_or_do_not_fit_are_reported_and_not_recommended():
    cells = failed, slow, large = [Cell(4, 0), Cell(4, 4), Cell(16, 0)]
    assert sweep.that_fit(cells, bytes_an_env=2**30, free_bytes=20 * 2**30) == [failed, slow]
    results = Results({failed.name: Result("", "fastenv", error="one a process")})
    results[slow.name] = Result("", "fastenv", [5.0])
    found = sweep.as_json(cells, results, large, NamedEnv("A-v0"), is_id=True)
    assert [bool(row["error"]) for row in found["results"]] == [True, False, True]
    assert found["recommended"]["workers"] == 4
    assert found["recommended"]["ratio_to_given"] is found["for_given_size"] is None


@pytest.mark.parametrize(
    ("name", "is_id"), [("cli_envs:Waiting-v0", True), ("cli_envs:Waiting", False)]
)
def test_code_to_paste_builds_the_env(name, is_id):
    module, expression = NamedEnv(name, {"length": 7}).source(is_id=is_id)
    assert eval(expression, {module: __import__(module)}).unwrapped.length == 7


def test_code_to_paste_keeps_odd_names_and_values(tmp_path, monkeypatch):
    (tmp_path / "odd-name.py").write_text("make = dict")
    monkeypatch.syspath_prepend(tmp_path)
    keywords = parse_keywords(["a='); exit(3) #\n", "lambda=1e999", "c=[(1,), {2: 'x'}]"])
    module, expression = NamedEnv("odd-name:make", keywords).source(is_id=False)
    assert eval(expression, {module: __import__(module)}) == keywords
