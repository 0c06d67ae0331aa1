"""The measuring code under ``fastenv bench`` treats every class alike."""

import contextlib
import itertools
import time
from functools import partial

import numpy as np
import pytest
import scipy.stats
from gymnasium import spaces

from cli_envs import Recorder
from fastenv.cli.bench import contenders
from fastenv.cli.bench.comparison import Setup, calls_per_round, compare, count_turns
from fastenv.cli.bench.naming import parse_keywords
from fastenv.cli.bench.report import ratio_text
from fastenv.cli.bench.results import Result, ResultSet
from fastenv.cli.bench.steppers import BareStepper, sample_actions

IN_PROCESS = [
    contenders.vector_env({"workers": 0}),
    contenders.sb3_vec_env({"workers": 0}),
    contenders.SYNC,
    contenders.DUMMY,
]
every_class = pytest.mark.parametrize("contender", IN_PROCESS, ids=lambda each: each.name)


@every_class
@pytest.mark.parametrize("length", [1, 3])
def test_only_real_steps_are_counted(contender, length):
    with contextlib.closing(contender.build(partial(Recorder, length), 5)) as stepper:
        counted = 0
        for calls in (1, 2, 1, 3, 7, 40):
            stepper.advance(calls)
            counted += stepper.count_steps(calls)
            assert counted == sum(len(env.actions) for env in stepper.envs.envs)


def test_the_bare_loop_resets_after_every_kind_of_ending():
    env = Recorder(length=3)
    stepper = BareStepper(env, 0)
    stepper.advance(30)
    assert stepper.count_steps(30) == len(env.actions) == 30
    assert env.episodes == 11


@every_class
@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(1000),
        spaces.Box(-1, 1, (2,)),
        spaces.Dict(move=spaces.Box(-1, 1, (2,)), fire=spaces.Discrete(9)),
    ],
    ids=lambda space: type(space).__name__,
)
def test_every_class_gets_the_same_actions(contender, space):
    expected = sample_actions(space, 3)[:10]
    with contextlib.closing(contender.build(partial(Recorder, 99, space), 3)) as stepper:
        stepper.advance(10)
        for env_id, env in enumerate(stepper.envs.envs):
            np.testing.assert_equal(env.actions, [batch[env_id] for batch in expected])
    assert len({repr(batch) for batch in expected}) == 10


def test_a_rate_is_the_timed_steps_over_their_time(monkeypatch):
    env = Recorder()
    stepper = BareStepper(env, 0)
    # On this clock the ten steps of the lead-in take a second each, and later ones a quarter.
    steps = env.actions
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: min(len(steps), 7.5 + len(steps) / 4))
        assert stepper.steps_per_second(start_at=10, stop_at=15) == 4
    assert len(steps) == 30


def test_a_rate_is_all_steps_over_all_time_and_a_noisy_ratio_is_inconclusive():
    rows = [
        Result("ours", "fastenv", [60, 61, 59, 60], [1] * 4),
        Result("noisy", "fastenv", [5, 70, 15, 30], [1] * 4),
        Result("slow resets", "peer", [100, 100, 100, 0], [1, 1, 1, 27]),
        Result("steady", "peer", [20] * 4, [1] * 4),
        Result("failed", "peer", error="no"),
        Result("limit", "limit", [80] * 4, [1] * 4),
    ]
    found = ResultSet({row.name: row for row in rows}).as_json()
    ours, noisy, slow, _, failed, _ = found["results"]
    assert (found["fastest_peer"], slow["steps_per_second"]) == ("steady", 10)
    assert (ours["ratio_to_fastest_peer"], ours["share_of_limit"]) == (3, 0.75)
    interval = scipy.stats.t.interval(0.95, 3, 3, scipy.stats.sem(rows[0].rounds) / 20)
    assert ours["vs_fastest_peer"]["interval"] == pytest.approx(interval, rel=1e-3)
    assert ratio_text(ours["vs_fastest_peer"]) == "3.00x"
    assert ratio_text(noisy["vs_fastest_peer"]) == "inconclusive (1.50x)"
    assert failed["steps_per_second"] is failed["ratio_to_fastest_peer"] is None


@every_class
@pytest.mark.parametrize("warm_up", [1, 30, 77])
def test_whole_episodes_hold_one_reset_each(contender, warm_up):
    with contextlib.closing(contender.build(partial(Recorder, 50), 3)) as stepper:
        stepper.run_calls(warm_up)
        period, num_envs = stepper.skip_to_mid_episode(50)
        envs = stepper.envs.envs
        assert all(23 <= env.left <= 27 for env in envs)
        before = sum(env.episodes for env in envs)
        samples = [stepper.run_calls(calls) for calls in calls_per_round(period, 9, rounds=7)]
        resets = sum(env.episodes for env in envs) - before
    steps = sum(each.steps_per_second * each.seconds for each in samples)
    assert (num_envs, resets, steps) == (3, 6, pytest.approx(300))


def test_a_pause_comes_before_each_step(monkeypatch):
    stepper, ticks = BareStepper(Recorder(), 0), itertools.count()
    stepper.add_pause(100)
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: next(ticks))
        sample = stepper.run_calls(5)
    assert sample.seconds == pytest.approx(500, abs=10)


def test_the_limit_sums_its_loops(monkeypatch):
    monkeypatch.setattr(BareStepper, "steps_per_second", lambda *_: 7.0)
    with contextlib.closing(contenders.limit(3).build(Recorder, 8)) as loops:
        assert loops.steps_per_second(0, 0) == 21


def test_rounds_are_interleaved_and_the_warm_up_is_dropped():
    class Clock:
        def steps_per_second(self, start_at, stop_at):
            return start_at

        def close(self):
            pass

    entrants = [contenders.Contender(name, "peer", lambda *_: Clock()) for name in "abc"]
    turns = []
    with compare(Setup(dict, 1, seconds=1e-6), entrants, lambda: turns.append(None)) as comparison:
        warm_at = time.perf_counter()
        for _ in range(6):
            comparison.run_round()
    times = np.array([result.rounds for result in comparison.results.values()]).T
    assert times.shape == (6, 3)
    assert times.min() > warm_at
    assert (times[:-1].max(axis=1) < times[1:].min(axis=1)).all()
    assert len({tuple(order) for order in times.argsort(axis=1)}) > 1
    assert len(turns) == count_turns(3, 6)


def test_keywords_are_literals_or_text_and_never_run():
    pairs = ["a=1", "b=false", "c=None", "d=[1, 'x']", "e=rgb_array", "f=x=y", "g=", "h=exit(3)"]
    values = [1, False, None, [1, "x"], "rgb_array", "x=y", "", "exit(3)"]
    pairs += ["i=FALSE", 'j={"on": [true, null]}', "k=none", "l=True"]
    values += [False, {"on": [True, None]}, "none", True]
    assert parse_keywords(pairs) == dict(zip("abcdefghijkl", values, strict=True))
