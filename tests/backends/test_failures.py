"""Every failure is named, and none leaves the main process waiting."""

import asyncio
import multiprocessing
import os
import pickle
import signal
import subprocess
import threading
import traceback
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium.error import ResetNeeded

import fastenv
from fastenv._common import limits
from rigs import Clock, clocks, eventually, is_running, zeros

batch = partial(fastenv.VectorEnv, workers=2, context="fork")


@pytest.mark.parametrize("context", ["fork", None, "spawn"])
@pytest.mark.parametrize(
    ("how", "exitcode", "words", "has_stack"),
    [
        ("segfault", -signal.SIGSEGV, "SIGSEGV", True),
        ("kill", -signal.SIGKILL, "out-of-memory killer", False),
        ("exit", 7, "exited with status 7", False),
        ("sys.exit", 5, "exited with status 5", True),
    ],
)
def test_a_dead_worker_is_named_while_another_is_stuck(context, how, exitcode, words, has_stack):
    envs = batch(clocks(4, {1: (how, "step", 1), 3: ("hang", "step", 1)}), context=context)
    pid = envs.worker_pids[0]
    envs.reset()
    with pytest.raises(fastenv.WorkerError, match=words) as caught:
        envs.step(zeros(envs))
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.env_ids, error.pid, error.exitcode) == ([0, 1], pid, exitcode)
        assert (error.env_id, error.call) == (1, "step")
        assert ("in misbehave" in error.stack) == ("in misbehave" in str(error)) == has_stack
    for use in (envs.reset, lambda: envs.step(zeros(envs)), envs.step_wait, envs.render):
        with pytest.raises(fastenv.WorkerError, match="close it and create a new one"):
            use()
    envs.close(terminate=True)


def test_a_death_in_construction_reset_or_a_call_says_which():
    with pytest.raises(fastenv.WorkerError, match="env 1 was in construction"):
        batch(clocks(2, {1: ("exit", "build", 0)}))
    with batch(clocks(2, {1: ("exit", "reset", 0)})) as envs:
        pytest.raises(fastenv.WorkerError, envs.reset).match("env 1 was in reset")
    with batch(clocks(2)) as envs, pytest.raises(fastenv.WorkerError, match="env 1 was in poke"):
        envs.call_on(1, "poke", "exit")


def test_a_worker_killed_while_idle_is_found_by_the_next_call():
    with batch(clocks(2)) as envs:
        os.kill(envs.worker_pids[1], signal.SIGKILL)
        with pytest.raises(fastenv.WorkerError, match="between calls") as caught:
            envs.reset()
        assert (caught.value.env_ids, caught.value.env_id) == ([1], None)


def test_a_death_shows_though_the_envs_own_fork_holds_the_socket():
    def fork_then_die():
        if os.fork() == 0:
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            signal.pause()
        os._exit(7)

    with batch(clocks(2, {0: (fork_then_die, "reset", 0)})) as envs:
        pytest.raises(fastenv.WorkerError, envs.reset).match("status 7")


def test_the_workers_go_with_their_supervisor():
    with batch(clocks(2)) as envs:
        pids = envs.worker_pids
        psutil.Process(pids[0]).parent().kill()
        assert eventually(lambda: not any(map(is_running, pids)))
        pytest.raises(fastenv.WorkerError, envs.reset).match("supervises")


class SeveralArguments(Exception):
    def __init__(self, joint, angle):
        super().__init__(f"{joint} is at {angle}")
        self.joint = joint


class FormatsItsMessage(Exception):
    def __init__(self, code):
        super().__init__(f"code {code}")


class HoldsALock(RuntimeError):
    def __init__(self):
        super().__init__("locked")
        self.lock, self.joint = threading.Lock(), "knee"


class RefusesPickling(KeyError):
    def __reduce__(self):
        raise TypeError("no")


class OwnText(Exception):
    def __init__(self, *, joint):
        self.joint = joint

    def __str__(self):
        return f"bad {self.joint}"


def throw(make):
    raise make()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "make",
    [
        partial(SeveralArguments, "knee", 3),
        partial(FormatsItsMessage, 3),
        HoldsALock,
        partial(RefusesPickling, "knee"),
        partial(OwnText, joint="knee"),
        partial(FileNotFoundError, 2, "No such file", "model.xml"),
        partial(subprocess.CalledProcessError, 3, "carla"),
        partial(UnicodeDecodeError, "utf-8", b"\xff", 0, 1, "bad byte"),
        AssertionError,
        StopIteration,
    ],
)
def test_an_exception_keeps_its_type_message_and_attributes(workers, make):
    original = make()
    with batch(clocks(2, {1: (partial(throw, make), "step", 2)}), workers=workers) as envs:
        envs.reset()
        envs.step(zeros(envs))
        with pytest.raises(type(original)) as caught:
            envs.step(zeros(envs))
        error = caught.value
        assert type(error) is type(original)
        assert str(error) in (str(original), f"{original} [env 1, in step]".lstrip())
        assert getattr(error, "joint", None) == getattr(original, "joint", None)
        printed = "".join(traceback.format_exception(error))
        assert "env 1, in step" in printed
        assert "in throw" in printed
        pytest.raises(ResetNeeded, envs.step, zeros(envs)).match(type(original).__name__)
        envs.reset()
        assert envs.step(zeros(envs))[1].tolist() == [1, 1]


def test_an_exception_class_that_cannot_travel_keeps_its_name_and_base():
    def throw_local():
        class Diverged(ArithmeticError):
            lock = threading.Lock()

        raise Diverged("at the knee")

    with batch(clocks(2, {1: (throw_local, "reset", 0)})) as envs:
        caught = pytest.raises(ArithmeticError, envs.reset)
        assert caught.match("at the knee")
        assert caught.typename == "Diverged"


@pytest.mark.parametrize("how", ["hang", "hang holding the GIL", "stop"])
@pytest.mark.parametrize("call", ["construction", "reset", "step", "poke"])
def test_a_missed_deadline_names_the_env_and_shows_where_it_is_stuck(how, call):
    mishap = {"construction": ("build", 0), "reset": ("reset", 0), "step": ("step", 1)}.get(call)

    def use():
        with batch(clocks(4, mishap and {3: (how, *mishap)}), env_timeout=0.5) as envs:
            envs.reset()
            envs.step(zeros(envs))
            envs.call_on(3, "poke", how)

    with pytest.raises(fastenv.EnvTimeoutError, match=f"env 3 did not finish {call}") as caught:
        use()
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, TimeoutError)
    assert isinstance(error, multiprocessing.TimeoutError)
    assert (error.env_id, error.env_ids, error.call) == (3, [2, 3], call)
    assert ("in misbehave" in str(error)) == (how != "stop")
    assert not is_running(error.pid)


def test_the_deadline_is_for_each_env_not_for_its_whole_worker():
    nap = partial(threading.Event().wait, 0.1)
    with batch(
        clocks(15, dict.fromkeys(range(15), (nap, "step", 1))), workers=1, env_timeout=1
    ) as envs:
        envs.reset()
        assert envs.step(zeros(envs))[1].tolist() == [1] * 15


def test_a_deadline_holds_across_short_waits():
    with batch(clocks(1, {0: ("hang", "step", 1)}), env_timeout=0.3) as envs:
        envs.reset()
        envs.step_async(zeros(envs))
        errors = []
        while not errors or not isinstance(errors[-1], fastenv.EnvTimeoutError):
            errors.append(pytest.raises(multiprocessing.TimeoutError, envs.step_wait, 0.01).value)
        assert len(errors) > 1


@pytest.mark.parametrize("option", ["env_timeout", "recycle_after_episodes"])
def test_what_needs_a_process_is_refused_without_one(option):
    with pytest.raises(ValueError, match=f"{option}.*workers=0"):
        fastenv.VectorEnv(clocks(1), workers=0, **{option: 1})


class Spaced(Clock):
    def __init__(self, space):
        super().__init__()
        self.observation_space = space


def test_a_batch_past_a_limit_is_refused():
    with pytest.raises(ValueError, match=f"limit of {limits.MAX_ENVS}"):
        fastenv.make_vec("CartPole-v1", 10**12)
    with pytest.raises(ValueError, match=f"limit of {limits.MAX_ENVS}"):
        batch([Clock] * (limits.MAX_ENVS + 1))
    with pytest.raises(ValueError, match="bytes a batch"):
        batch([partial(Spaced, gym.spaces.MultiBinary(2**34))] * 4)
    deep = gym.spaces.Discrete(2)
    for _ in range(limits.MAX_SPACE_DEPTH + 1):
        deep = gym.spaces.Tuple([deep])
    with pytest.raises(ValueError, match="nests deeper"):
        batch([partial(Spaced, deep)])


class Informative(Clock):
    def step(self, action):
        return *super().step(action)[:4], {"extra": self.extra()}


@pytest.mark.parametrize("workers", [0, 1])
def test_an_info_past_the_limit_is_refused(workers):
    def make():
        env = Informative()
        env.extra = lambda: np.broadcast_to(np.uint8(0), (2**40,))
        return env

    with batch([make], workers=workers) as envs:
        envs.reset()
        pytest.raises(ValueError, envs.step, zeros(envs)).match("limit of 1 GiB.*env 0")
        envs.reset()


def test_an_info_that_cannot_leave_its_worker_is_named_by_key():
    def make():
        env = Informative()
        env.extra = threading.Lock
        return env

    with batch([make]) as envs:
        envs.reset()
        pytest.raises(TypeError, envs.step, zeros(envs)).match(r"info\['extra'\].*env 0")
    with batch([make], workers=0) as envs:
        envs.reset()
        assert not envs.step(zeros(envs))[4]["extra"][0].locked()


def test_an_env_that_is_cancelled_does_not_end_its_worker():
    with batch(clocks(2, {1: (partial(throw, asyncio.CancelledError), "step", 1)})) as envs:
        envs.reset()
        pytest.raises(asyncio.CancelledError, envs.step, [0, 0]).match("env 1")
        assert envs.reset()[0][1, 0, 0] == 1


def test_a_list_of_flags_is_not_taken_for_true():
    class Teams(Clock):
        def step(self, action):
            return self.observation, 0.0, [False, False], False, {}

    with batch([Teams], workers=0) as envs:
        envs.reset()
        pytest.raises(ValueError, envs.step, [0]).match("terminated=.*one bool")
