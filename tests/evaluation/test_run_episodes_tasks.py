"""Tasks, fixed starts, success and repeated episodes in run_episodes."""

import itertools
import json
import os
from collections import Counter
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from scipy.stats import binomtest

from fastenv import run_episodes
from placements import in_main_and_workers
from rigs import eventually, logged
from rollout_envs import FORKED, Uneven, cartpole, idle, plain_loop, played_by, scores

both_ways = pytest.mark.parametrize("way", ["policy", "agent"])


def paying(factor, **keywords):
    return gym.wrappers.TransformReward(Uneven(**keywords), lambda reward: factor * reward)


def tasks_of(count, **keywords):
    return {f"x{n}": partial(paying, n, env_id=n, **keywords) for n in range(1, count + 1)}


def by_task(run):
    episodes = list(run)
    return {
        task: scores(each for each in episodes if each.task == task)
        for task in {each.task for each in episodes}
    }


def plain_loops(tasks, seeds):
    return {name: plain_loop(env_fn, idle, seeds) for name, env_fn in tasks.items()}


# Tasks


@both_ways
@pytest.mark.parametrize(
    "where", [{"workers": 0}, {"workers": 0, "num_envs": 9}, {}, FORKED | {"num_envs": 3}], ids=str
)
def test_each_task_is_its_plain_loop(way, where):
    tasks = tasks_of(4)
    run = run_episodes(tasks, episodes=5, seed=3, **played_by(way, idle), **where)
    assert by_task(run) == plain_loops(tasks, range(3, 8))
    assert list(run.summary().tasks) == list(tasks)


def test_many_tasks_hold_few_envs_and_build_few(tmp_path):
    log = tmp_path / "log"
    run = run_episodes(tasks_of(100, log=log), idle, episodes=3, seed=0, num_envs=4, workers=0)
    assert run.summary().episodes == 300
    calls = [line.split()[0] for line in log.read_text().splitlines()]
    alive = list(itertools.accumulate({"build": 1, "close": -1}.get(call, 0) for call in calls))
    assert (max(alive), alive[-1]) == (4, 0)
    assert calls.count("build") < 110


def test_envs_with_no_task_left_help_with_the_last(tmp_path):
    class Waiting(Uneven):
        def reset(self, **keywords):
            (tmp_path / str(os.getpid())).touch()
            eventually(lambda: len(list(tmp_path.iterdir())) == 3)
            return super().reset(**keywords)

    run = run_episodes({"quick": Uneven, "slow": Waiting}, idle, episodes=4, seed=0, num_envs=3)
    assert run.summary().tasks["slow"].episodes == 4


def test_a_task_sees_nothing_that_another_left_in_the_process():
    def leaving(name):
        os.environ["LEFT_BY_TASKS"] = os.environ.get("LEFT_BY_TASKS", "") + name
        return paying(len(os.environ["LEFT_BY_TASKS"]))

    tasks = {name: partial(leaving, name) for name in "abcd"}
    run = run_episodes(tasks, idle, episodes=2, seed=0, num_envs=3)
    assert by_task(run) == dict.fromkeys(tasks, plain_loop(Uneven, idle, range(2)))


@both_ways
@pytest.mark.parametrize("how", ["raise", "kill"])
def test_a_restart_builds_the_task_that_was_lost(way, how, tmp_path):
    tasks, log = tasks_of(3), tmp_path / "log"
    tasks["x3"] = partial(paying, 3, env_id=3, fault=((how, tmp_path / "once"), 4, 2), log=log)
    options = {"on_failure": "restart", "num_envs": 1, **played_by(way, idle)}
    run = run_episodes(tasks, episodes=3, seed=3, **options)
    assert by_task(run) == plain_loops(tasks_of(3), range(3, 6))
    assert len(logged(log, "build")) == 2


def test_a_policy_and_an_agent_can_ask_for_the_task():
    def policy(observations, tasks):
        assert [f"x{each:.0f}" for each in observations[:, 0, 0]] == list(tasks)
        return (tasks == "x2").astype(int)

    tasks = tasks_of(3)
    play = partial(run_episodes, tasks, episodes=3, seed=0, num_envs=2, workers=0)
    expected = plain_loops(tasks, range(3)) | {"x2": plain_loop(tasks["x2"], lambda _: 1, range(3))}
    assert by_task(play(policy)) == expected
    assert by_task(play(agent_fn=lambda task: lambda _: int(task == "x2"))) == expected


@in_main_and_workers
@pytest.mark.parametrize("num_envs", [1, 4])
def test_tasks_with_different_spaces_are_named(where, num_envs):
    tasks = {"narrow": Uneven, "wide": partial(Uneven, rows=2)}
    with pytest.raises(ValueError, match=r"task 'wide' is .* task 'narrow' .* with a wrapper"):
        run_episodes(tasks, idle, episodes=2, num_envs=num_envs, **where).summary()


def test_tasks_may_differ_in_the_bounds_of_observations():
    def unbounded():
        space = gym.spaces.Box(-np.inf, np.inf, (1, 3), np.float64)
        return gym.wrappers.TransformObservation(Uneven(), lambda seen: seen, space)

    run = run_episodes({"a": Uneven, "b": unbounded}, idle, episodes=2, workers=0)
    assert run.summary().episodes == 4


# Fixed starts


@in_main_and_workers
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"at": 1}, lambda task, index: {"at": 1}),
        ([{"at": 0}, None, {"at": 2}], lambda task, index: None if index == 1 else {"at": index}),
        (lambda task, index: {task: index}, lambda task, index: {task: index}),
    ],
)
def test_each_episode_gets_its_seed_and_options(where, given, expected, tmp_path):
    class Telling(Uneven):
        def reset(self, *, seed=None, options=None):
            self.given = options and dict(options)
            if options:
                options.clear()
            return super().reset(seed=seed)

        def step(self, action):
            return *super().step(action)[:4], {"given": self.given}

    seeds = [40, 2, 11]
    tasks = {"a": Telling, "b": partial(Telling, (("raise", tmp_path / "once"), 2, 1))}
    options = {"reset_options": given, "on_failure": "restart", **where}
    run = run_episodes(tasks, idle, seed=np.array(seeds), **options)
    assert {(each.task, each.seed): each.info["given"] for each in run} == {
        (task, seed): expected(task, index) for task in tasks for index, seed in enumerate(seeds)
    }


# Success


class Touching(Uneven):
    """Succeeds at its third step only, so episodes of under three steps fail."""

    def step(self, action):
        return *super().step(action)[:4], {"is_success": np.float32(self.t == 3)}


@both_ways
@pytest.mark.parametrize(
    "success",
    ["is_success", lambda info: info["is_success"], lambda _, reward, terminated: reward > 2.9],
)
def test_success_at_any_step_counts(way, success):
    class Steady(Touching):
        def fail_if_due(self):
            self.gain = 1.0

    run = run_episodes(Steady, episodes=7, success=success, workers=0, **played_by(way, idle))
    assert all(each.success is (each.length >= 3) for each in run)
    summary = run.summary()
    assert summary.success_rate == 5 / 7
    assert summary.success_interval == pytest.approx(binomtest(5, 7).proportion_ci(method="wilson"))


def test_the_summary_by_task_is_a_table_and_plain_data():
    tasks = {"touch": Touching, "short": lambda: gym.wrappers.TimeLimit(Touching(), 2)}
    play = partial(run_episodes, policy=idle, success="is_success", workers=0, seed=0)
    summary = play(tasks, episodes=7, num_envs=3).summary()
    assert summary.tasks == {name: play(fn, episodes=7).summary() for name, fn in tasks.items()}
    assert [line.split()[:6] for line in str(summary).splitlines()] == [
        ["task", "episodes", "success", "95%", "interval", "mean"],
        ["touch", "7", "71.4%", "35.9%", "to", "91.8%"],
        ["short", "7", "0.0%", "0.0%", "to", "35.4%"],
        ["all", "14", "35.7%", "16.3%", "to", "61.2%"],
    ]
    plain = play(tasks, episodes=1).summary().as_dict()
    assert json.loads(json.dumps(plain, allow_nan=False)) == plain
    assert plain["tasks"]["short"]["success_rate"] == 0


def test_a_success_key_that_never_appears_is_refused():
    play = partial(run_episodes, policy=idle, episodes=3, workers=0)
    run = play({"touch": Touching, "mute": Uneven}, success="is_success")
    for _ in range(2):
        with pytest.raises(ValueError, match=r"never appeared .* task 'mute'.* keys \['t'\]"):
            run.summary()
    with pytest.raises(ValueError, match="pass success='is_success'"):
        next(play(Touching, success="success"))


def test_a_key_may_appear_only_on_success():
    class Terse(Uneven):
        def step(self, action):
            return *super().step(action)[:4], {"won": True} if self.t == 7 else {}

    run = run_episodes(Terse, idle, episodes=7, seed=0, success="won", workers=0)
    assert run.summary().success_rate == 1 / 7


# Repeated episodes


class SeededWhenBuilt(gym.Env):
    """Ignores the seed of reset, as Meta-World does. `shows` is whether it observes its goal."""

    observation_space = gym.spaces.Box(0, 1, (1, 1), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, seed=0, shows=True, goals=2**30):
        self.generator, self.shows, self.goals = np.random.default_rng(seed), shows, goals

    def reset(self, *, seed=None, options=None):
        self.goal = self.generator.integers(self.goals) / self.goals
        return np.array([[self.goal * self.shows]]), {}

    def step(self, action):
        return np.zeros((1, 1)), self.goal, True, False, {}


@both_ways
@pytest.mark.parametrize(
    ("keywords", "where"),
    [
        ({}, {"num_envs": 4}),
        ({}, {"num_envs": 8, "workers": 0}),
        ({}, {"num_envs": 1, "recycle_after_episodes": 2}),
        ({"goals": 3}, {"num_envs": 2, "workers": 0}),
        ({"shows": False}, {"num_envs": 4, "workers": 0}),
        ({"shows": False}, {"num_envs": 8, "workers": 0}),
    ],
    ids=str,
)
def test_copies_that_repeat_one_another_are_refused(way, keywords, where):
    env_fn = partial(SeededWhenBuilt, **keywords)
    run = run_episodes(env_fn, episodes=8, seed=0, **played_by(way, idle), **where)
    for _ in range(2):
        pytest.raises(ValueError, run.summary).match("lambda seed:")


def test_tasks_that_repeat_are_refused_as_the_run_starts():
    heard, tasks = [], dict.fromkeys("abcdef", SeededWhenBuilt)
    run = run_episodes(tasks, idle, num_envs=3, workers=0, on_episode_end=heard.append)
    pytest.raises(ValueError, run.summary).match("every copy of task 'a'")
    assert len(heard) < 6


@in_main_and_workers
def test_a_factory_that_takes_the_seed_builds_each_episode(where):
    def env_fn(seed):
        return gym.wrappers.TransformReward(SeededWhenBuilt(seed), partial(max, np.random.rand()))

    def expected(seed):
        np.random.seed(seed)
        return plain_loop(partial(env_fn, seed), idle, [seed])[0]

    run = run_episodes(env_fn, idle, episodes=8, seed=0, num_envs=3, **where)
    assert scores(run) == list(map(expected, range(8)))


def test_envs_that_agree_by_chance_or_by_design_are_not_refused():
    seeds = itertools.count()

    def lake():
        return gym.make("FrozenLake-v1", is_slippery=False, max_episode_steps=3)

    def coin(shows):
        return SeededWhenBuilt(next(seeds), shows, goals=2)

    def still(observations):
        return np.zeros(len(observations), int)

    counts = Counter()
    for env_fn in [lake, cartpole] + [partial(coin, True), partial(coin, False)] * 20:
        for episodes in (2, 6):
            run = run_episodes(env_fn, still, episodes=episodes, seed=0, num_envs=2, workers=0)
            counts[run.summary().episodes] += 1
    assert counts == {2: 42, 6: 42}
