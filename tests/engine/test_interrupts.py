"""Ctrl-C at any line of a step or a recv loses no episode and no row."""

import gc
import itertools
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import fastenv
from fastenv._common.interrupts import interrupts_deferred
from rigs import Clock, clocks, zeros

PACKAGE = str(Path(fastenv.__file__).parent)
RAISE, *_ = Clock.ACTIONS
ONE_WORKER = {"workers": 1, "start_method": "fork"}


def interrupted_at(line, function):
    """Calls it with a SIGINT before that line of fastenv's. Returns (was interrupted, result)."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        # Python takes no signal between a with block and its exit, where a line event also fires.
        is_exit = frame.f_lineno in seen.setdefault(frame, set())
        seen[frame].add(frame.f_lineno)
        if event == "line" and not is_exit and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace

    seen = {}
    gc.disable()  # Python drops an interrupt that lands in an earlier batch's __del__.
    sys.settrace(trace)
    try:
        return False, function()
    except KeyboardInterrupt:
        return True, None
    finally:
        sys.settrace(None)
        gc.enable()


@pytest.mark.parametrize("where", [{"workers": 0}, ONE_WORKER], ids=str)
@pytest.mark.parametrize("options", [{}, {"reset_schedule": lambda *_: None}], ids=list)
def test_every_counted_episode_reaches_every_hook_once(where, options):
    first, second = [], []
    hooks = {"on_episode_end": [first.append, second.append], "autoreset_mode": "SameStep"}
    with fastenv.VectorEnv(clocks(3, length=1), **hooks, **where, **options) as envs:
        for line in itertools.count():
            envs.reset()
            was_interrupted, _ = interrupted_at(line, partial(envs.step, zeros(envs)))
            numbers = list(range(1, envs.episode_counts.sum() + 1))
            assert [each.number for each in first] == [each.number for each in second] == numbers
            if not was_interrupted:
                break
    assert line > 50


def test_ctrl_c_still_works_after_another_signal_cuts_a_deferral_short(monkeypatch):
    install = signal.signal

    def raise_in_place_of_restoring(number, handler):
        if handler is signal.default_int_handler:
            raise TimeoutError
        return install(number, handler)

    with monkeypatch.context() as patch:
        patch.setattr(signal, "signal", raise_in_place_of_restoring)
        with pytest.raises(TimeoutError), interrupts_deferred():
            pass
    pytest.raises(KeyboardInterrupt, signal.raise_signal, signal.SIGINT)
    with interrupts_deferred():
        pass
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_hook_that_exits_keeps_no_episode_from_the_others():
    def leave(episode):
        if episode.number == 1:
            sys.exit(3)

    ended = []
    hooks = {"on_episode_end": [leave, ended.append]}
    with fastenv.VectorEnv(clocks(3, length=1), workers=0, **hooks) as envs:
        envs.reset()
        pytest.raises(SystemExit, envs.step, zeros(envs))
        pytest.raises(ResetNeeded, envs.step, zeros(envs))
    assert len(ended) == 3


def test_a_second_ctrl_c_leaves_a_hook_at_once():
    def stubborn(_):
        for press in range(3):
            signal.raise_signal(signal.SIGINT)
            survived.append(press)

    survived = []
    with fastenv.VectorEnv(clocks(1, length=1), workers=0, on_episode_end=stubborn) as envs:
        envs.reset()
        pytest.raises(KeyboardInterrupt, envs.step, [0])
    assert survived == [0]


@pytest.mark.parametrize("resets", [False, True])
def test_after_ctrl_c_in_recv_no_row_is_lost_and_send_takes_it(resets):
    ended = []
    options = {"autoreset_mode": "SameStep", "record_episodes": True, **ONE_WORKER}
    with fastenv.Pool([partial(Clock, length=1)], on_episode_end=ended.append, **options) as pool:
        pool.start()
        pool.recv()
        for line in itertools.count():
            pool.send(np.zeros(1, int), np.arange(1))
            if resets:
                pool.reset([0])  # It waits for the step, and is sent from inside recv().
            was_interrupted, batch = interrupted_at(line, pool.recv)
            batch = batch or pool.recv(timeout=20)
            assert ("episode" in batch.infos, batch.terminated[0]) == (not resets, not resets)
            assert len(ended) == line + 1
            if not was_interrupted:
                break
    assert line > 30


def test_ctrl_c_in_recv_does_not_lose_a_restart(caplog):
    caplog.set_level("ERROR", "fastenv")
    options = {"on_failure": "restart", "restart_backoff": 0, "max_restarts": 10**6}
    with fastenv.Pool(clocks(2), autoreset_mode="SameStep", **options, **ONE_WORKER) as pool:
        pool.start()
        pool.recv(2)
        for line in itertools.count(step=2):
            pool.send([RAISE], [0])
            was_interrupted, batch = interrupted_at(line, pool.recv)
            batch = batch or pool.recv(timeout=20)
            assert (batch.truncated[0], batch.obs[0, 0, 2]) == (True, 0)
            if not was_interrupted:
                break
    assert line > 100
