"""Carrying on after failures, and recycling workers."""

import logging
import mmap
import os
import signal
import subprocess
from functools import partial

import numpy as np
import psutil
import pytest

import fastenv
from rigs import MODES, Clock, clocks, eventually, is_running, logged, zeros

batch = partial(fastenv.VectorEnv, workers=2, context="fork", restart_backoff=0)
restarting = partial(batch, on_failure="restart")
RAISE, KILL, HANG = Clock.ACTIONS


def rollout(envs, mode, faults, steps=12):
    """Each step's (observations, rewards, terminated, truncated, infos)."""
    envs.reset(seed=0)
    results = []
    for step in range(steps):
        results.append(envs.step(faults.get(step, zeros(envs))))
        if mode == "Disabled" and envs.finished.any():
            envs.reset(options={"reset_mask": envs.finished})
    return results


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("workers", "action", "affected", "cause"),
    [
        (0, RAISE, [2], "ZeroDivisionError: the simulator diverged [env 2, in step]"),
        (2, RAISE, [2], "ZeroDivisionError: the simulator diverged [env 2, in step]"),
        (2, KILL, [2, 3], "WorkerError: the worker of envs 2, 3"),
        (2, HANG, [2, 3], "EnvTimeoutError: env 2 did not finish step"),
    ],
)
def test_affected_rows_are_truncated_and_the_others_are_untouched(
    caplog, mode, workers, action, affected, cause
):
    ended = []
    options = {"workers": workers, "autoreset_mode": mode}
    with batch(clocks(4, rows=1000), **options) as envs:
        clean = rollout(envs, mode, {})
    timeout = 0.5 if action == HANG else None
    with restarting(
        clocks(4, rows=1000), env_timeout=timeout, on_episode_end=ended.append, **options
    ) as envs:
        faulty = rollout(envs, mode, {2: [0, 0, action, 0]})
        assert envs.total_steps == sum(e.length for e in ended) + sum(
            envs.episode_lengths[~envs.finished]
        )

    others = [env_id for env_id in range(4) if env_id not in affected]
    for own, expected in zip(faulty, clean, strict=True):
        for part in range(4):
            assert np.array_equal(own[part][others], expected[part][others])
    shown, rewards, terminated, truncated, infos = faulty[2]
    if mode == "SameStep":
        assert not shown[affected, :, 2].any()
        shown, infos = infos["final_obs"], infos["final_info"]
    for env_id in affected:
        assert (rewards[env_id], terminated[env_id], truncated[env_id]) == (0, False, True)
        assert np.array_equal(shown[env_id], clean[1][0][env_id])
        assert infos["env_failure"][env_id].startswith(cause)
    assert np.flatnonzero(infos["_env_failure"]).tolist() == affected
    failed = [episode for episode in ended if episode.failure]
    assert [(e.env_id, e.reward, e.length, e.truncated) for e in failed] == [
        (env_id, 3, 3, True) for env_id in affected
    ]
    assert failed[0].failure == failed[0].info["env_failure"] == infos["env_failure"][2]
    assert any(e.env_id == 2 and e.terminated and e.length == 5 for e in ended)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "restarting env" in caplog.text


@pytest.mark.parametrize("context", ["fork", None, "spawn"])
def test_a_rebuilt_env_has_a_fresh_repeatable_seed_and_what_was_set(context):
    def draws():
        with restarting(clocks(2, length=99), context=context, autoreset_mode="SameStep") as envs:
            envs.set_attr("gain", 5.0)
            envs.set_attr("gain", 7.0, indices=1)
            seen = [envs.reset(seed=3)[0][1, 0, 1]]
            seen += [envs.step([0, fault])[0][1, 0, 1] for fault in (KILL, RAISE)]
            assert envs.step([0, 0])[1].tolist() == [15, 7]
        return seen

    first = draws()
    assert len(set(first)) == 3
    assert draws() == first


def test_what_a_restart_replays_is_the_value_as_it_was_set():
    with restarting(clocks(1)) as envs:
        envs.reset()
        levels = {"easy": 1}
        envs.set_attr("levels", levels)
        levels["easy"] = 2
        envs.step([KILL])
        assert envs.get_attr("levels") == ({"easy": 1},)


@pytest.mark.parametrize("how", ["raise", "kill"])
@pytest.mark.parametrize("mode", MODES)
def test_a_failed_reset_is_repeated(tmp_path, how, mode):
    ended = []
    marker = tmp_path / "failed"
    mishaps = {0: ((how, marker), "reset", 0)}
    with restarting(clocks(2, mishaps), autoreset_mode=mode, on_episode_end=ended.append) as envs:
        assert envs.reset(seed=3)[0][0, 0, 1] == Clock().reset(seed=3)[0][0, 1]
        marker.unlink()
        results = [envs.step([0, 0]) for _ in range(3)]
        if mode == "SameStep":
            shown = results[-1][0]
        else:
            shown = envs.step([0, 0])[0] if mode == "NextStep" else envs.reset()[0]
        assert marker.exists()
        assert shown[0, 0, 2] == 0
        assert envs.step([0, 0])[1][0] == 1
    # A worker that dies in a same-step reset takes the last step's results with it.
    was_lost = (how, mode) == ("kill", "SameStep")
    assert (ended[0].length, ended[0].terminated, bool(ended[0].failure)) == (
        3,
        not was_lost,
        was_lost,
    )


def test_a_death_between_steps_repeats_the_call_and_truncates_at_the_next_step():
    with restarting(clocks(4)) as envs:
        envs.reset()
        before = envs.step(zeros(envs))[0]
        os.kill(envs.worker_pids[0], signal.SIGKILL)
        assert envs.call("poke") == (0, 1, 2, 3)
        shown = envs.reset(options={"reset_mask": np.array([False, True, False, False])})[0]
        assert np.array_equal(shown[0], before[0])
        shown, rewards, _, truncated, _ = envs.step(zeros(envs))
        assert np.array_equal(shown[0], before[0])
        assert (rewards.tolist(), truncated.tolist()) == ([0, 1, 2, 2], [True, False, False, False])


def test_an_exception_in_a_call_is_raised_and_restarts_nothing(caplog):
    with restarting(clocks(2)) as envs:
        envs.reset()
        pytest.raises(ZeroDivisionError, envs.call, "poke", "raise")
        assert envs.step([0, 0])[1].tolist() == [1, 1]
    assert not caplog.records


@pytest.mark.parametrize("context", ["fork", None])
def test_a_lost_supervisor_is_replaced(context):
    with restarting(clocks(2), context=context) as envs:
        envs.reset()
        pids = envs.worker_pids
        psutil.Process(pids[0]).parent().kill()
        assert eventually(lambda: not any(map(is_running, pids)))
        assert envs.step([0, 0])[3].all()
        envs.step([0, 0])
        assert envs.step([0, 0])[1].tolist() == [1, 1]


class Server(Clock):
    """Starts a simulator in a session of its own, and never ends it."""

    def __init__(self):
        super().__init__()
        self.server = subprocess.Popen(["sleep", "1000"], start_new_session=True)
        self.server_pid = self.server.pid


def test_a_dead_workers_simulators_are_ended_before_it_is_replaced():
    with restarting([Server] * 2) as envs:
        envs.reset()
        servers = envs.get_attr("server_pid")
        envs.step([KILL, 0])
        assert [is_running(pid) for pid in servers] == [False, True]


@pytest.mark.parametrize("how", ["raise", "kill"])
def test_a_crash_loop_backs_off_and_then_stops(monkeypatch, caplog, how):
    naps = []
    with restarting(clocks(2, {1: (how, "reset", 0)}), max_restarts=4, restart_backoff=0.5) as envs:
        monkeypatch.setattr("fastenv._engine.rebuilder.sleep", naps.append)
        with pytest.raises(
            fastenv.WorkerError, match="env 1 failed again after 4 restarts"
        ) as caught:
            envs.reset()
    assert isinstance(caught.value.__cause__, (ZeroDivisionError, fastenv.WorkerError))
    assert naps == [0.5, 1, 2]
    assert len(caplog.records) == 4


@pytest.mark.parametrize(("length", "gap"), [(2, 4), (10**6, 101)])
def test_restarts_are_forgiven_once_an_env_has_proved_healthy(length, gap):
    with restarting(clocks(1, length=length), max_restarts=1, autoreset_mode="SameStep") as envs:
        envs.reset()
        for step in range(3 * gap + 1):
            envs.step([0 if step % gap else RAISE])
        pytest.raises(fastenv.WorkerError, envs.step, [RAISE]).match("max_restarts")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("limit", [{"recycle_after_episodes": 3}, {"recycle_above_bytes": 1}])
def test_recycling_loses_no_step(tmp_path, mode, limit):
    options = {
        "autoreset_mode": mode,
        "reset_schedule": lambda env_id, episode: {"seed": 100 * env_id + episode},
    }
    with batch(clocks(4), **options) as envs:
        envs.set_attr("gain", 2.0)
        expected = rollout(envs, mode, {}, 25)
    with batch(clocks(4, log=tmp_path / "log"), **options, **limit) as envs:
        envs.set_attr("gain", 2.0)
        first_pids = envs.worker_pids
        results = rollout(envs, mode, {}, 25)
        assert eventually(lambda: not any(map(is_running, first_pids)))
        assert set(envs.call("pid")) == set(envs.worker_pids)
    for own, other in zip(results, expected, strict=True):
        assert all(np.array_equal(own[part], other[part]) for part in range(4))
    built = logged(tmp_path / "log", "build")
    assert len(built) >= 8
    assert sorted(logged(tmp_path / "log", "close")) == sorted(built)


def test_a_worker_is_recycled_only_above_its_memory_limit():
    class Leaky(Clock):
        def step(self, action):
            if action:  # Fresh pages, as malloc may hand out some that are already resident.
                self.leak = mmap.mmap(-1, 80 * 10**6, mmap.MAP_PRIVATE)
                np.frombuffer(self.leak, np.uint8)[:] = 1
            return super().step(action)

    with batch([partial(Leaky, length=1)] * 2) as envs:
        baseline = psutil.Process(envs.worker_pids[0]).memory_info().rss
    limit = baseline + 40 * 10**6
    with batch(
        [partial(Leaky, length=1)] * 2, recycle_above_bytes=limit, autoreset_mode="SameStep"
    ) as envs:
        envs.reset(seed=0)
        before = envs.call("pid")
        draws = [envs.step(actions)[0][1, 0, 1] for actions in ([0, 1], [0, 0], [0, 1], [0, 0])]
        assert [old == new for old, new in zip(before, envs.call("pid"), strict=True)] == [
            True,
            False,
        ]
    assert len(set(draws)) == 4


def test_a_death_while_an_env_is_recycled_costs_no_other_worker_its_episodes():
    mishaps = {0: ("kill", "close", 3)}
    with restarting(clocks(2, mishaps), recycle_after_episodes=1) as envs:
        envs.reset()
        steps = [envs.step([0, 0]) for _ in range(6)]
    assert [step[1].tolist() for step in steps[2:]] == [[3, 3], [0, 4], [1, 0], [2, 1]]


def test_a_set_attr_that_one_env_refuses_is_replayed_for_the_others():
    class Fixed(Clock):
        gain = property(lambda _: 1.0, lambda _, value: 1 / (value == 1.0))

    with restarting([Clock, Fixed]) as envs:
        envs.reset()
        pytest.raises(ZeroDivisionError, envs.set_attr, "gain", 5.0)
        envs.step([KILL, KILL])
        assert envs.get_attr("gain") == (5, 1)


@pytest.mark.parametrize("end", ["recycling", "the supervisor's death"])
def test_simulators_do_not_outlive_their_worker(end):
    with restarting([Server], recycle_after_episodes=1) as envs:
        envs.reset()
        (server,) = envs.get_attr("server_pid")
        if end != "recycling":
            psutil.Process(envs.worker_pids[0]).parent().kill()
            assert eventually(lambda: not is_running(envs.worker_pids[0]))
        for _ in range(6):
            envs.step([0])
        assert eventually(lambda: not is_running(server))
