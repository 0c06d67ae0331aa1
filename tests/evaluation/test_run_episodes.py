"""run_episodes against a plain loop, with one policy and with agents in workers."""

import asyncio
import copy
import dataclasses
import gc
import io
import math
import random
import signal
import statistics
import sys
import threading
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import fastenv
from fastenv import games, run_episodes
from fastenv._common.intervals import student_quantile
from placements import in_main_and_workers
from rigs import Clock, eventually, is_running, logged
from rollout_envs import (
    FORKED,
    Gambler,
    Mixed,
    Pairs,
    Uneven,
    cartpole,
    idle,
    lean,
    plain_loop,
    played_by,
    scores,
)
from toy_games import spread, tictactoe

both_ways = pytest.mark.parametrize("way", ["policy", "agent"])


@both_ways
@pytest.mark.parametrize(
    "where",
    [
        {"workers": 0},
        {"workers": 0, "num_envs": 5},
        {"workers": 0, "num_envs": 50},
        FORKED | {"num_envs": 5},
        pytest.param(FORKED | {"recycle_after_episodes": 4}, marks=pytest.mark.slow),
        pytest.param({}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_episodes_are_those_of_a_plain_loop(way, where):
    run = run_episodes(cartpole, episodes=13, seed=7, **played_by(way, lean), **where)
    expected = plain_loop(cartpole, lean, range(7, 20))
    assert scores(run) == expected
    assert run.summary().mean == pytest.approx(statistics.fmean(each[1] for each in expected))


@both_ways
@in_main_and_workers
def test_no_step_or_reset_is_wasted(way, where, tmp_path):
    log, heard = tmp_path / "log", []
    options = {"on_episode_end": heard.append, **played_by(way, idle), **where}
    episodes = list(run_episodes(partial(Uneven, log=log), episodes=11, num_envs=4, **options))
    assert heard == episodes
    assert [each.number for each in episodes] == list(range(1, 12))
    first = min(each.seed for each in episodes)
    assert sorted(each.seed for each in episodes) == list(range(first, first + 11))
    assert all(each.info == {"t": each.length} for each in episodes)
    steps = sum(each.length for each in episodes)
    assert episodes[-1].total_steps == steps
    assert [len(logged(log, call)) for call in ("reset", "step", "close")] == [11, steps, 4]


@both_ways
def test_a_stuck_episode_holds_up_no_other(way, tmp_path):
    def wait_for_the_rest():
        while not (tmp_path / "go").exists():
            time.sleep(0.01)

    env_fn = partial(Uneven, (wait_for_the_rest, 0, 1))
    run = run_episodes(env_fn, episodes=6, seed=0, **played_by(way, idle), **FORKED)
    assert [next(run).seed for _ in range(5)] == [1, 2, 3, 4, 5]
    (tmp_path / "go").touch()
    assert [each.seed for each in run] == [0]


@both_ways
def test_limits_and_transforms(way):
    def act(observation):
        assert observation.shape[-1] == 2
        return (observation[..., 0] < 0).astype(np.int64)

    options = {
        "max_episode_steps": 40,
        "transform_obs": lambda observation: -observation[2:],
        "transform_reward": lambda reward: 9 * reward,
    }
    run = run_episodes(cartpole, episodes=8, seed=0, workers=0, **played_by(way, act), **options)
    expected = plain_loop(partial(gym.make, "CartPole-v1", max_episode_steps=40), lean, range(8))
    assert scores(run) == expected
    assert {each[-1] for each in expected} == {True, False}


@both_ways
def test_nested_spaces(way):
    options = {"num_envs": 3, "workers": 0, **played_by(way, Mixed.act)}
    run = run_episodes(Mixed, episodes=9, seed=0, **options)
    assert scores(run) == plain_loop(Mixed, Mixed.act, range(9))


@both_ways
@pytest.mark.parametrize("where", [{"workers": 0}, FORKED, FORKED | {"workers": 4}], ids=str)
def test_envs_that_use_global_generators(way, where):
    def seeded_gambler(seed):
        random.seed(seed)
        np.random.seed(seed)
        return Gambler()

    expected = [plain_loop(partial(seeded_gambler, k), idle, [k])[0] for k in range(60)]
    random.seed(1)
    run = run_episodes(Gambler, episodes=60, seed=0, num_envs=4, **played_by(way, idle), **where)
    assert scores(run) == expected
    assert random.random() == random.Random(1).random()


@in_main_and_workers
def test_a_rare_draw_and_a_transforms_draws_depend_on_the_seed_alone(where):
    class Rare(Clock):
        def step(self, action):
            self.gain = np.random.rand() if self.t == 149 else 0.0
            return super().step(action)

    noisy = {"transform_obs": lambda seen: seen + np.random.rand()}
    play = partial(run_episodes, partial(Rare, length=150), idle, episodes=6, seed=0, **noisy)
    assert scores(play(num_envs=6, **where)) == scores(play(num_envs=1, workers=0))


def test_a_random_agent_is_the_same_anywhere():
    class Dicer:
        def __init__(self, env):
            self.env = env

        def reset(self, seed):
            self.generator = np.random.default_rng(seed)

        def act(self, observation, info):
            assert info == {}
            own = self.env.action_space.sample() + self.generator.integers(2)
            return (own + random.getrandbits(1) + np.random.randint(2)) % 2

    play = partial(run_episodes, cartpole, agent_fn=Dicer, episodes=12, seed=3)
    alone = scores(play(workers=0))
    assert len({each[1] for each in alone}) > 5
    assert scores(play(num_envs=5, **FORKED)) == scores(play(**FORKED)) == alone


def test_episodes_of_many_time_slices_in_one_process(monkeypatch):
    monkeypatch.setattr("fastenv._evaluation.players._SLICE_SECONDS", 0)
    play = partial(run_episodes, Gambler, episodes=9, seed=0, workers=0)
    assert scores(play(agent_fn=lambda: idle, num_envs=4)) == scores(play(idle))


def test_a_search_agent_gets_the_env():
    def greedy(env):
        return lambda _: max((0, 1), key=lambda action: copy.deepcopy(env).step(action)[1])

    run = run_episodes(Uneven, agent_fn=greedy, episodes=5, seed=0, **FORKED)
    assert scores(run) == plain_loop(Uneven, lambda _: 1, range(5))


def test_a_policy_may_ask_for_seeds_steps_and_infos():
    def policy(observations, seeds, steps, infos):
        assert steps.tolist() == observations[:, 0, 2].tolist()
        assert infos.get("t", steps).tolist() == steps.tolist()
        return seeds % 2

    run = run_episodes(Uneven, policy, episodes=9, seed=0, num_envs=4, workers=0)
    assert scores(run) == [plain_loop(Uneven, lambda _, k=k: k % 2, [k])[0] for k in range(9)]


def test_a_costly_policy_gets_whole_batches_of_fast_envs():
    sizes = []

    def policy(observations):
        sizes.append(len(observations))
        time.sleep(0.05)
        return idle(observations)

    run_episodes(partial(Clock, length=8), policy, episodes=16, num_envs=16, **FORKED).summary()
    assert statistics.median(sizes) == 16


@both_ways
def test_vector_rewards(way):
    run = run_episodes(Pairs, episodes=7, seed=0, num_envs=3, workers=0, **played_by(way, idle))
    expected = [each[1] for each in plain_loop(Pairs, idle, range(7))]
    np.testing.assert_array_equal([each[1] for each in scores(run)], expected)
    assert run.summary().mean == pytest.approx(np.mean(expected, axis=0))
    assert ", -4] (95% interval [" in str(run.summary())


def test_a_rotating_seat_goes_by_episode():
    def env_fn():
        return games.with_opponents(tictactoe(), "random", learners="rotate")

    def first_legal(observation):
        return observation["action_mask"].argmax(axis=-1)

    play = partial(run_episodes, env_fn, first_legal, episodes=12, seed=0, workers=0)
    assert scores(play(num_envs=1)) == scores(play(num_envs=5))


# Summaries


def test_the_summary_is_the_same_in_any_order():
    play = partial(run_episodes, Uneven, idle, episodes=30, seed=0, workers=0)
    summary = play(num_envs=1).summary()
    assert play(num_envs=9).summary() == summary
    _, returns, lengths, *_ = zip(*plain_loop(Uneven, idle, range(30)), strict=True)
    mean, std = statistics.fmean(returns), statistics.stdev(returns)
    margin = 2.0452296 * std / math.sqrt(30)
    assert dataclasses.astuple(summary) == (
        30,
        pytest.approx(mean),
        pytest.approx(std),
        pytest.approx((mean - margin, mean + margin)),
        min(returns),
        max(returns),
        statistics.fmean(lengths),
        None,
        None,
        {},
    )


@pytest.mark.parametrize(
    ("degrees", "t"), [(1, 12.706205), (2, 4.302653), (9, 2.262157), (10**6, 1.959966)]
)
def test_the_quantile_is_students(degrees, t):
    assert student_quantile(degrees) == pytest.approx(t)


def test_a_summary_in_a_loop_covers_what_has_ended():
    run = run_episodes(Uneven, idle, episodes=3, workers=0)
    summaries = [run.summary() for _ in run]
    assert [each.episodes for each in summaries] == [1, 2, 3]
    assert np.isnan(summaries[0].interval).all()
    assert str(summaries[0]).startswith("1 episode: return")
    with run_episodes(Uneven, idle) as unused:
        pass
    pytest.raises(ValueError, unused.summary).match("before any episode")


@pytest.mark.parametrize(("is_terminal", "wanted"), [(True, True), (True, False), (False, True)])
@pytest.mark.old_releases
def test_only_a_terminal_gets_the_bar(is_terminal, wanted, monkeypatch, capsys):
    class Screen(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", screen := Screen())
    for _ in run_episodes(Uneven, idle, episodes=3, workers=0, progress=wanted):
        print("piped")
    assert "3/3" in screen.getvalue() if is_terminal and wanted else not screen.getvalue()
    assert capsys.readouterr().out == "piped\n" * 3


# Failures


@both_ways
@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize("how", ["raise", "kill", pytest.param("hang", marks=pytest.mark.slow)])
def test_a_lost_episode_is_played_again(way, how, step, tmp_path):
    heard, env_fn = [], partial(Uneven, ((how, tmp_path / "once"), 5, step))
    options = {"on_failure": "restart", "on_episode_end": heard.append, **FORKED}
    options["env_timeout"] = 0.4 if how == "hang" else None
    run = run_episodes(env_fn, episodes=12, seed=0, num_envs=4, **played_by(way, idle), **options)
    assert scores(run) == scores(heard) == plain_loop(Uneven, idle, range(12))
    assert (tmp_path / "once").exists()


def test_an_episode_that_always_fails_late_is_given_up():
    env_fn = partial(Clock, length=200, mishap=("raise", "step", 150))
    with pytest.raises(fastenv.WorkerError, match=r"seed 4 was lost 3 times.*diverged"):
        next(run_episodes(env_fn, idle, seed=4, workers=0, on_failure="restart", max_restarts=2))


@both_ways
def test_an_envs_error_names_the_seed(way):
    env_fn = partial(Uneven, ("raise", 12, 1))
    with pytest.raises(ZeroDivisionError, match=r"seeds were \{0: 12\}"):
        run_episodes(env_fn, seed=10, workers=0, **played_by(way, idle)).summary()


@both_ways
@pytest.mark.slow
def test_the_deadline_does_not_count_thinking(way):
    def ponder(observations):
        time.sleep(1)
        return idle(observations)

    options = {"episodes": 1, "env_timeout": 0.6, **played_by(way, ponder), **FORKED}
    assert next(run_episodes(partial(Clock, length=1), **options)).terminated


@both_ways
@pytest.mark.slow
def test_the_deadline_is_for_a_step_and_not_an_episode(way):
    class Slow(Clock):
        def step(self, action):
            time.sleep(0.05)
            return super().step(action)

    options = {"episodes": 1, "env_timeout": 0.6, **played_by(way, idle), **FORKED}
    assert next(run_episodes(partial(Slow, length=16), **options)).length == 16
    with pytest.raises(fastenv.EnvTimeoutError, match=r"step within env_timeout=0\.6"):
        next(run_episodes(partial(Clock, mishap=("hang", "step", 3)), **options))


def interrupt_while_playing(run):
    def interrupt():
        eventually(lambda: run._episodes.gi_running)
        signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        run.summary()
    finally:
        signal.signal(signal.SIGINT, previous)


@both_ways
@pytest.mark.parametrize("stop", ["break", "raise", "interrupt", "drop", "close", "hook"])
def test_stopping_early_closes_everything(way, stop, tmp_path):
    class Endless(Uneven):
        def reset(self, *, seed=None, options=None):
            result = super().reset(seed=seed)
            self.length, self.log = math.inf if seed else 1, None
            return result

        def close(self):
            self.log = tmp_path / "log"
            super().close()

    hook = (lambda _: 1 / 0) if stop == "hook" else None
    run = run_episodes(Endless, seed=0, on_episode_end=hook, **played_by(way, idle), **FORKED)
    gc.disable()
    try:
        if stop == "drop":
            next(run)
            del run
        elif stop == "close":
            next(run)
            run.close()
        elif stop == "interrupt":
            next(run)
            pytest.raises(KeyboardInterrupt, interrupt_while_playing, run)
        else:
            for _ in run:
                if stop == "break":
                    break
                raise ZeroDivisionError
    except ZeroDivisionError:
        assert stop in ("raise", "hook")
    finally:
        gc.enable()
    closed = logged(tmp_path / "log", "close")
    assert len(closed) == 2
    assert not any(is_running(pid) for _, pid in closed)


@pytest.mark.parametrize(
    ("keywords", "error", "text"),
    [
        ({"env_fn": "CartPole-v1"}, ValueError, "env_fn="),
        ({"env_fn": spread}, TypeError, "fastenv.games.tournament"),
        ({"policy": None}, TypeError, "one of the two"),
        ({"agent_fn": lambda: idle}, TypeError, "one of the two"),
        ({"policy": 3}, ValueError, "policy=3"),
        ({"policy": lambda _: [0, 0]}, ValueError, "2 entries"),
        ({"policy": lambda _: 1 / 0}, ZeroDivisionError, "the policy"),
        ({"policy": None, "agent_fn": lambda: 3}, TypeError, "agent_fn returned 3"),
        ({"policy": None, "agent_fn": lambda: lambda _: 1 / 0}, ZeroDivisionError, "the agent"),
        ({"policy": asyncio.sleep}, TypeError, "the policy is `async def`"),
        ({"policy": None, "agent_fn": lambda: asyncio.sleep}, TypeError, "agent is `async def`"),
        ({"episodes": 0}, ValueError, "episodes=0"),
        ({"num_envs": 1.5}, ValueError, "num_envs=1.5"),
        ({"seed": -1}, ValueError, "negative"),
        ({"progress": "no"}, ValueError, "progress="),
        ({"worker": 2}, TypeError, "did you mean 'workers'"),
        ({"autoreset_mode": "SameStep"}, ValueError, "no autoreset_mode="),
        ({"reset_schedule": print}, ValueError, "no reset_schedule="),
        ({"spare_fns": [Uneven]}, ValueError, "no spare_fns="),
        ({"record_episodes": True}, ValueError, "no record_episodes="),
        ({"env_fn": {}}, ValueError, "no tasks"),
        ({"env_fn": {1: Uneven}}, TypeError, "task name 1"),
        ({"env_fn": {"a": "CartPole-v1"}}, ValueError, r"env_fn\['a'\]="),
        ({"env_fn": lambda env=Uneven(): env, "num_envs": 2}, ValueError, "the same object"),  # noqa: B008
        ({"seed": []}, ValueError, "at least one"),
        ({"seed": [1, None]}, TypeError, "holds None"),
        ({"seed": [3, 4, 3]}, ValueError, "repeats 3"),
        ({"seed": [1, 2], "episodes": 3}, ValueError, "asks for 3 and seed= asks for 2"),
        ({"reset_options": [{}], "episodes": 3}, ValueError, "reset_options= asks for 1"),
        ({"reset_options": 3}, ValueError, "reset_options=3"),
        ({"reset_options": lambda *_: 1 / 0}, ZeroDivisionError, "reset_options, for episode 0"),
        ({"chunks": 8}, ValueError, "chunks=8"),
        ({"success": True}, ValueError, "success=True"),
        ({"success": lambda info: info["won"]}, KeyError, "success="),
        ({"video_if": bool}, ValueError, "give videos="),
        ({"record_if": bool}, ValueError, "give record="),
    ],
)
def test_bad_input(keywords, error, text):
    with pytest.raises(error, match=text):
        next(run_episodes(**{"env_fn": Uneven, "policy": idle, "workers": 0} | keywords))
