import gc
import multiprocessing
import os
import random
import signal
import weakref
from collections import Counter
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import ClosedEnvironmentError, ResetNeeded

import fastenv
from placements import IN_MAIN, IN_WORKERS, in_main_and_workers
from rigs import MODES, Clock, clocks, eventually

ONE_WORKER = {"workers": 1, "start_method": "fork"}


class Gated(Clock):
    """The action 5 holds its step until a file exists."""

    def __init__(self, env_id, folder, **keywords):
        super().__init__(env_id, **keywords)
        self.gate = Path(folder, "open")

    def step(self, action):
        if action == 5:
            assert eventually(self.gate.exists, 100)
        return super().step(action)


def gated(count, folder):
    return [partial(Gated, env_id, folder) for env_id in range(count)]


def started(env_fns, **options):
    pool = fastenv.Pool(env_fns, **options)
    pool.start(seed=0)
    pool.recv(pool.num_envs)
    return pool


def cell(value, row):
    """One row's part of nested observations or infos, as plain data."""
    if isinstance(value, dict):
        present = [key for key in value if f"_{key}" not in value or value[f"_{key}"][row]]
        return {key: cell(value[key], row) for key in present if not key.startswith("_")}
    return repr(value[row])


def rows_of(*columns):
    return [[cell(each, row) for each in columns] for row in range(len(columns[1]))]


class Wordy(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        text = gym.spaces.Text(40, charset="0123456789.-e")
        self.observation_space = gym.spaces.Dict(state=env.observation_space, text=text)

    def observation(self, observation):
        return {"state": observation, "text": str(observation[0])}


def cartpole():
    return Wordy(gym.make("CartPole-v1"))


def lock_step(env_fns, mode, actions, **options):
    with fastenv.VectorEnv(env_fns, autoreset_mode=mode, workers=0, **options) as envs:
        nothing = np.zeros(envs.num_envs, bool)
        blank = (np.zeros(envs.num_envs), nothing, nothing)
        observations, infos = envs.reset(seed=3)
        played = [[row] for row in rows_of(observations, *blank, infos)]
        for batch in actions:
            for own, row in zip(played, rows_of(*envs.step(batch)), strict=True):
                own.append(row)
            if mode == "Disabled" and (mask := envs.finished).any():
                observations, infos = envs.reset(options={"reset_mask": mask})
                for env_id in np.flatnonzero(mask):
                    played[env_id].append(rows_of(observations, *blank, infos)[env_id])
    return played


@in_main_and_workers
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("env_fns", "options"),
    [
        ([cartpole] * 5, {"max_episode_steps": 15}),
        (clocks(5), {"reset_schedule": lambda env_id, episode: {"options": {"at": episode}}}),
        (clocks(5, rows=2000), {"transform_reward": abs, "on_failure": "restart"}),
    ],
    ids=["cartpole", "scheduled", "large"],
)
def test_each_envs_trajectory_is_its_lock_step_one(where, mode, env_fns, options):
    actions = np.random.default_rng(0).integers(2, size=(40, 5))
    expected = lock_step(env_fns, mode, actions, **options)
    choices, played, steps = random.Random(1), [[] for _ in env_fns], np.zeros(5, int)
    with fastenv.Pool(env_fns, autoreset_mode=mode, **where, **options) as pool:
        pool.start(seed=3)
        running = 5
        while running:
            batch = pool.recv(choices.choice([None, choices.randint(1, running)]))
            for env_id, row in zip(batch.env_ids, rows_of(*batch[1:]), strict=True):
                played[env_id].append(row)
            ended = (batch.terminated | batch.truncated) & (mode == "Disabled")
            pool.reset(batch.env_ids[ended], options={})
            waiting = batch.env_ids[~ended]
            going = waiting[steps[waiting] < len(actions)]
            running -= len(waiting) - len(going)
            pool.send(actions[steps[going], going], going)
            steps[going] += 1
    assert played == expected


def test_an_env_is_ready_while_its_neighbour_in_the_worker_still_steps(tmp_path):
    with started(gated(3, tmp_path), **ONE_WORKER) as pool:
        pool.send([0, 5], [2, 0])
        assert pool.recv(1).env_ids.tolist() == [2]
        pool.send([0], [1])
        with pytest.raises(TimeoutError, match="only 0 of 1") as caught:
            pool.recv(1, timeout=0.02)
        assert isinstance(caught.value, multiprocessing.TimeoutError)
        (tmp_path / "open").touch()
        batch = pool.recv(2)
        assert batch.env_ids.tolist() == [0, 1]
        assert batch.obs[:, 0, [0, 2]].tolist() == [[0, 1], [1, 1]]


def test_envs_come_in_the_order_that_they_finished_whichever_worker_has_them(tmp_path):
    log = tmp_path / "log"
    with started(clocks(4, log=log), **IN_WORKERS) as pool:
        order = [3, 0, 2, 1]
        for env_id in order:
            pool.send([0], [env_id])
            pool.call_on(env_id, "poke")  # It queues behind the step.
        assert [pool.recv(1).env_ids[0] for _ in order] == order


@in_main_and_workers
def test_no_env_starves(where):
    with started(clocks(6, length=10**6), **where) as pool:
        pool.send(np.zeros(6, int), np.arange(6))
        for _ in range(60):
            pool.call("poke")  # Every env is ready after this.
            pool.send([0], pool.recv(1).env_ids)
        pool.recv(6)
        assert pool.episode_lengths.tolist() == [11] * 6


def test_work_that_is_sent_goes_on_while_the_main_process_is_elsewhere(tmp_path):
    log = tmp_path / "log"
    with started(clocks(4, log=log), **ONE_WORKER) as pool:
        pool.send([0, 0], [0, 1])
        pool.send([0, 0], [2, 3])
        assert eventually(lambda: log.read_text().count("step") == 4)


@in_main_and_workers
@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda pool: pool.send([0], [0]), ValueError, "cannot send to env 0"),
        (lambda pool: pool.send(np.zeros(2, int), np.array([1, 0])), ValueError, "to env 0"),
        (lambda pool: pool.send(np.zeros(2, int), np.array([1, 1])), ValueError, "repeats env 1"),
        (lambda pool: pool.send(np.zeros(2, int), np.array([1, 3])), ValueError, "no env 3"),
        (lambda pool: pool.send(np.zeros(1, int), np.array([-1])), ValueError, "no env -1"),
        (lambda pool: pool.send([0], [1.0]), TypeError, "whole numbers"),
        (lambda pool: pool.send([0], np.array([False, True, False])), TypeError, "flatnonzero"),
        (lambda pool: pool.send([0], None), TypeError, "env_ids is None"),
        (lambda pool: pool.send(np.zeros(1, int), np.array([1, 2])), ValueError, "1 entries"),
        (lambda pool: pool.send([0, [0, 1]], [1, 2]), ValueError, "for env 2 has shape"),
        (lambda pool: pool.recv(2), ValueError, "for ever.*1 are running"),
        (lambda pool: pool.recv(4), ValueError, "for ever"),
        (lambda pool: pool.recv(0), ValueError, "at least 1"),
        (lambda pool: pool.recv(1.5), ValueError, "whole number"),
        (lambda pool: pool.recv(1, timeout=-1), ValueError, "seconds"),
        (lambda pool: pool.reset([1, 2], seed=[4]), ValueError, "1 seeds for 2"),
        (lambda pool: pool.get_attr("missing"), AttributeError, "missing"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(where, misuse, error, words):
    with started(clocks(3), **where) as pool:
        pool.send([0], [0])
        with pytest.raises(error, match=words):
            misuse(pool)
        pool.send([0, 0], [1, 2])
        assert pool.recv(3).obs[:, 0, 2].tolist() == [1, 1, 1]


def test_a_pool_says_what_it_needs_before_a_start_after_an_end_and_once_closed():
    with fastenv.Pool(clocks(1, length=1), autoreset_mode="Disabled", workers=0) as pool:
        with pytest.raises(ValueError, match=r"start\(\)"):
            pool.recv()
        with pytest.raises(ResetNeeded, match="not been started"):
            pool.send([0], [0])
        pool.start()
        pool.send([0], pool.recv().env_ids)
        with pytest.raises(ResetNeeded, match="autoreset is disabled"):
            pool.send(np.zeros(1, int), pool.recv().env_ids)
    for call in (pool.recv, pool.start, partial(pool.send, np.zeros(1, int), np.zeros(1, int))):
        pytest.raises(ClosedEnvironmentError, call)
    with pytest.raises(ValueError, match="never waits for a reset"):
        fastenv.Pool(clocks(1), spare_fns=clocks(1))


def test_a_start_does_not_wait_and_drops_what_was_running(tmp_path):
    ended = []
    env_fns = [partial(Gated, env_id, tmp_path, length=1) for env_id in range(3)]
    with started(env_fns, on_episode_end=ended.append, record_episodes=True, **IN_WORKERS) as pool:
        pool.send([5, 0], [0, 2])
        pool.start(seed=10, options={"level": 2})
        (tmp_path / "open").touch()
        batch = pool.recv(3)
        assert (batch.infos["seed"] == 10 + batch.env_ids).all()
        assert batch.infos["options"]["level"].tolist() == [2, 2, 2]
        assert not batch.terminated.any()
        assert not batch.rewards.any()
        assert batch.infos.keys() == {"seed", "_seed", "options", "_options"}
        assert sorted(episode.env_id for episode in ended) == [0, 2]


@in_main_and_workers
@pytest.mark.parametrize("mode", MODES[:2])
def test_hooks_and_recorded_episodes_match_their_rows(where, mode):
    ended = []
    options = {"on_episode_end": ended.append, "record_episodes": True, "autoreset_mode": mode}
    with fastenv.Pool(clocks(3), **options, **where) as pool:
        pool.start()
        recorded = []
        while len(recorded) < 12:
            batch = pool.recv(2)
            for at in np.flatnonzero(batch.terminated):
                recorded.append((batch.env_ids[at], batch.infos["episode"]["l"][at]))
            assert np.array_equal(batch.infos.get("_episode", [False] * 2), batch.terminated)
            pool.send([0, 0], batch.env_ids)
    assert all(length == 3 + env_id for env_id, length in recorded)
    hooked = Counter((each.env_id, each.length) for each in ended)
    assert hooked >= Counter(recorded)
    assert len(ended) <= len(recorded) + 1  # One env has not been received.
    assert [each.number for each in ended] == list(range(1, len(ended) + 1))


@in_main_and_workers
def test_an_env_that_raises_is_put_aside_and_the_others_go_on(where):
    with started(clocks(3), **where) as pool:
        pool.send([0, 7, 0], [0, 1, 2])
        with pytest.raises(ZeroDivisionError, match=r"env 1, in step"):
            pool.recv(3)
        with pytest.raises(ValueError, match=r"env 1 needs.*ZeroDivisionError"):
            pool.recv(3)
        assert sorted(pool.recv(2).env_ids) == [0, 2]
        with pytest.raises(ResetNeeded, match="ZeroDivisionError"):
            pool.send(np.zeros(1, int), np.array([1]))
        pool.reset(1)
        pool.send([0], pool.recv().env_ids)
        assert pool.recv().obs[0, 0, [0, 2]].tolist() == [1, 1]


def test_a_hook_that_raises_loses_no_row():
    def hook(episode):
        raise KeyError("hook")

    options = {"on_episode_end": hook, "reset_schedule": lambda *_: None, **IN_MAIN}
    with started(clocks(2, length=1), autoreset_mode="SameStep", **options) as pool:
        pool.send([0, 0], [0, 1])
        pytest.raises(KeyError, pool.recv, 2)
        batch = pool.recv(2)
        assert batch.terminated.all()
        assert batch.obs[:, 0, 2].tolist() == [0, 0]


def test_ctrl_c_inside_an_env_costs_only_that_env_its_episode():
    def interrupt():
        raise KeyboardInterrupt

    with started(clocks(3, {1: (interrupt, "step", 1)}), **IN_MAIN) as pool:
        pool.send([0, 0, 0], [0, 1, 2])
        pytest.raises(KeyboardInterrupt, pool.recv, 3)
        with pytest.raises(ResetNeeded, match="env 1 was cut short"):
            pool.recv(3)
        assert pool.recv(2).obs[:, 0, [0, 2]].tolist() == [[0, 1], [2, 1]]


def test_a_dead_worker_is_noticed_though_other_envs_keep_recv_busy():
    def play(pool):
        while True:
            pool.send([0], pool.recv(1).env_ids)

    with started(clocks(2), **IN_WORKERS) as pool:
        pool.send([8, 0], [0, 1])
        with pytest.raises(fastenv.WorkerError, match="SIGKILL while env 0 was in step"):
            play(pool)
        with pytest.raises(fastenv.WorkerError, match="has lost a worker"):
            pool.send(np.zeros(1, int), np.array([1]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("action", [7, 8, 9], ids=["raise", "kill", "hang"])
def test_a_restart_ends_the_episode_on_its_last_observation(mode, action):
    ended = []
    options = {"on_failure": "restart", "env_timeout": 1 if action == 9 else None}
    options |= {"autoreset_mode": mode, "on_episode_end": ended.append, **IN_WORKERS}
    with started(clocks(4, length=9), **options) as pool:
        pool.send([0] * 4, range(4))
        batch = pool.recv(4)
        last = batch.obs[np.argsort(batch.env_ids)]
        pool.send([action, 0], [0, 2])  # Env 1 shares the worker, and is idle.
        batch = pool.recv(2)
        pool.send([0], [1])
        rows = {env_id: (batch, at) for at, env_id in enumerate(batch.env_ids)}
        rows[1] = pool.recv(1), 0
        cut = [0] if action == 7 else [0, 1]
        for env_id, (own, at) in rows.items():
            assert own.truncated[at] == (env_id in cut)
            if env_id in cut:
                final = own.infos["final_obs"][at] if mode == "SameStep" else own.obs[at]
                assert np.array_equal(final, last[env_id])
        assert [(each.env_id, each.length, bool(each.failure)) for each in ended] == [
            (env_id, 2, True) for env_id in cut
        ]


def test_a_reset_that_fails_is_made_again_with_its_seed(tmp_path):
    mishaps = {1: (("kill", tmp_path / "once"), "reset", 0)}
    with fastenv.Pool(clocks(4, mishaps), on_failure="restart", **IN_WORKERS) as pool:
        pool.start(seed=20)
        batch = pool.recv(4)
        assert (batch.infos["seed"] == 20 + batch.env_ids).all()


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES[:2])
def test_rows_stay_true_while_workers_are_killed_and_recycled(mode):
    choices, shown, ended = random.Random(0), {}, []
    options = {"on_failure": "restart", "restart_backoff": 0, "max_restarts": 1000}
    options |= {"recycle_after_episodes": 40, "on_episode_end": ended.append, **IN_WORKERS}
    with fastenv.Pool(clocks(6, rows=500), autoreset_mode=mode, **options) as pool:
        pool.start(seed=0)
        for turn in range(900):
            if turn % 45 == 44:
                os.kill(choices.choice(pool.worker_pids), signal.SIGKILL)
            batch = pool.recv(choices.randint(1, 6))
            for at, env_id in enumerate(batch.env_ids):
                done = batch.terminated[at] or batch.truncated[at]
                resets = done and mode == "SameStep"
                stepped = batch.infos["final_obs"][at] if resets else batch.obs[at]
                assert (stepped == stepped[0]).all()
                if env_id in shown:
                    assert (stepped[0] == shown[env_id] + [0, 0, not batch.truncated[at]]).all()
                if env_id not in shown or resets:
                    assert (batch.obs[at][:, [0, 2]] == [env_id, 0]).all()
                shown[env_id] = batch.obs[at, 0]
                if done and not resets:
                    del shown[env_id]
            pool.send(np.zeros(len(batch.env_ids), int), batch.env_ids)
    assert sum(episode.failure is not None for episode in ended) >= 10


def test_objects_that_are_never_pickled_are_freed_while_other_envs_are_in_flight():
    class Token:
        def __init__(self):
            tokens.add(self)

        def __deepcopy__(self, memo):
            return Token()

    class Giving(Clock):
        def step(self, action):
            return *super().step(action)[:4], {"token": Token()}

    tokens = weakref.WeakSet()
    with started([partial(Giving, length=10**6)] * 4, **IN_MAIN) as pool:
        pool.send([0] * 4, range(4))
        for _ in range(100):
            batch = pool.recv(2)
            pool.call("poke")
            assert all(isinstance(each, Token) for each in batch.infos["token"])
            pool.send([0, 0], batch.env_ids)
        gc.collect()
        assert len(tokens) <= 10


def test_closing_does_not_wait_for_steps_that_have_not_begun(tmp_path):
    with started(gated(2, tmp_path), **ONE_WORKER) as pool:
        pool.send([5], [0])
        pool.send([9], [1])  # It would hang, and the close would warn of that.
        pool._engine.backend.worker_slots[0].worker.channel.hang_up()
        (tmp_path / "open").touch()


@in_main_and_workers
def test_a_reset_gets_its_options_as_they_were_when_it_was_asked_for(where):
    options = {}
    with started(clocks(2), **where) as pool:
        pool.send([0], [0])
        for env_id in range(2):
            options["level"] = env_id
            pool.reset([env_id], options=options)
        batch = pool.recv(2)
    assert batch.infos["options"]["level"].tolist() == batch.env_ids.tolist()


def test_variables_that_are_first_used_just_after_an_end_belong_to_the_new_episode():
    with started(clocks(1, length=2), autoreset_mode="SameStep", **IN_MAIN) as pool:
        for step in range(3):
            if step == 2:
                pool.variables[0]["mood"] = "keen"
            pool.send([0], [0])
            pool.recv()
        assert pool.variables == [{"mood": "keen"}]
