"""What cannot be captured, or does not fit, is refused by name."""

import contextlib
import ctypes
import multiprocessing
import socket
import sqlite3
import threading

import gymnasium as gym
import numpy as np
import pytest

import fastenv
from fastenv._common.errors import SnapshotError
from fastenv._snapshot.state import capture, prepare
from state_envs import Bomber, EzWalk, SavableBomber, Walk, atari, bomber, play, started


class HidesHandle:
    def __init__(self):
        self.handle = ctypes.pointer(ctypes.c_int(1))

    def __getstate__(self):
        return {}


class FreesHandle:
    def __del__(self):
        pass


class HidesNativeState(np.random.RandomState):
    def __reduce__(self):
        return HidesNativeState, ()


def open_for_reading(stack):
    return stack.enter_context(open(__file__))


def pipe_end(stack):
    return [stack.enter_context(end) for end in multiprocessing.Pipe()]


UNCAPTURABLE = {
    "TextIOWrapper": open_for_reading,
    "socket": lambda stack: [stack.enter_context(end) for end in socket.socketpair()],
    "multiprocessing.connection.Connection": pipe_end,
    "sqlite3.Connection": lambda s: s.enter_context(
        contextlib.closing(sqlite3.connect(":memory:"))
    ),
    "CDLL": lambda _: ctypes.CDLL(None),
    "c_void_p": lambda _: ctypes.c_void_p(8),
    "LP_c_int": lambda _: HidesHandle(),
    "Thread": lambda _: threading.Thread(),
    "generator": lambda _: EzWalk(moves=(x for x in ())),
    "FreesHandle": lambda _: FreesHandle(),
    "HidesNativeState": lambda _: HidesNativeState(),
    "MjModel": lambda _: gym.make("Hopper-v5"),
    "two classes": lambda _: [type("Piece", (), {"size": size})() for size in (1, 2)],
}


@pytest.mark.parametrize("culprit", UNCAPTURABLE)
def test_what_cannot_be_captured_is_named_however_deep_it_lies(culprit):
    with contextlib.ExitStack() as stack:
        env = gym.wrappers.TimeLimit(EzWalk(parts={"deep": UNCAPTURABLE[culprit](stack)}), 5)
        with pytest.raises(SnapshotError, match=rf"EzWalk\.parts .*{culprit}.*get_snapshot_state"):
            capture(env)


@pytest.mark.filterwarnings("ignore:builtin type .* has no __module__:DeprecationWarning")
def test_box2d_is_refused_and_goes_on_unharmed():
    env, twin = (started(lambda: gym.make("LunarLander-v3")) for _ in range(2))
    with pytest.raises(SnapshotError, match=r"LunarLander\.world .*get_snapshot_state"):
        capture(env)
    assert play(env, 20) == play(twin, 20)
    with pytest.raises(SnapshotError, match=r"Walk\.inner "):
        capture(Walk(inner=env.unwrapped))


def test_an_adapted_object_is_named():
    with pytest.raises(SnapshotError, match=r"Bomber\.turns holds"):
        capture(fastenv.adapt(Bomber()))


def test_an_env_with_a_native_base_is_refused():
    class Listed(Walk, list):
        pass

    with pytest.raises(SnapshotError, match=r"Listed: its base builtins\.list"):
        capture(Listed())


def test_atari_sound_and_leftover_pictures_are_refused():
    with pytest.raises(SnapshotError, match="tic_tac_toe_3d shows parts of earlier frames"):
        capture(atari("TicTacToe3D"))
    with pytest.raises(SnapshotError, match="sound_obs"):
        capture(atari("Pong", sound_obs=True))


def test_half_a_pair_of_functions_is_refused():
    with pytest.raises(SnapshotError, match=r"Walk has get_snapshot_state\(\) but no set_snapshot"):
        capture(Walk(get_snapshot_state=dict))


def test_own_functions_must_return_something_picklable():
    env = Walk(get_snapshot_state=lambda: EzWalk(lock=threading.Lock()), set_snapshot_state=print)
    with pytest.raises(SnapshotError, match=r"Walk\.get_snapshot_state\(\) returned _thread\.lock"):
        capture(env)


def cartpole(**keywords):
    return gym.make("CartPole-v1", **keywords)


def hopper(**keywords):
    return gym.make("Hopper-v5", **keywords).unwrapped


MISMATCHES = {
    "CartPoleEnv, but .* AcrobotEnv": (cartpole, lambda: gym.make("Acrobot-v1")),
    "but this env is ClipReward > ": (cartpole, lambda: gym.wrappers.ClipReward(cartpole(), 0, 1)),
    "id is 'FrozenLake8x8-v1'": (
        lambda: gym.make("FrozenLake8x8-v1"),
        lambda: gym.make("FrozenLake-v1"),
    ),
    "observation shape": (
        lambda: gym.wrappers.FrameStackObservation(cartpole(), 2),
        lambda: gym.wrappers.FrameStackObservation(cartpole(), 3),
    ),
    "MuJoCo model is 'walker2d'": (lambda: hopper(xml_file="walker2d_v5.xml"), hopper),
    "ROM hash": (lambda: atari("Pong"), lambda: atari("Breakout")),
    "repeat_action_probability is 0.0": (
        lambda: atari("Pong", repeat_action_probability=0.0),
        lambda: atari("Pong"),
    ),
    "saved by get_snapshot_state": (
        lambda: Walk(get_snapshot_state=dict, set_snapshot_state=print),
        Walk,
    ),
    "own_global_rng=False": (
        lambda: fastenv.adapt(type(bomber().adapted)(SavableBomber())),
        bomber,
    ),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_another_envs_state_is_refused_and_changes_nothing(message):
    make_source, make_target = MISMATCHES[message]
    source = make_source()
    source.reset()
    env, twin = started(make_target, steps=3), started(make_target, steps=3)
    with pytest.raises(SnapshotError, match=message):
        prepare(env, capture(source))
    assert play(env, 5) == play(twin, 5)


def test_another_simulator_version_is_refused(monkeypatch):
    state = capture(hopper())
    monkeypatch.setattr("mujoco.__version__", "99.0")
    with pytest.raises(SnapshotError, match=r"MuJoCo version .*99\.0"):
        prepare(hopper(), state)


def test_old_mujoco_releases(monkeypatch):
    env, fork = started(hopper), hopper()
    monkeypatch.delattr("mujoco.mj_copyData")  # As before 3.5.
    prepare(fork, capture(env))()
    assert play(fork, 20) == play(env, 20)
    monkeypatch.setattr("mujoco.mj_version", lambda: 316)
    pytest.raises(SnapshotError, capture, env).match("3.2 or later")


def test_a_class_that_has_gone_is_named(monkeypatch):
    state = capture(Walk(twin=EzWalk()))
    monkeypatch.delattr("state_envs.EzWalk")
    with pytest.raises(SnapshotError, match=r"Walk\.twin .*EzWalk"):
        prepare(Walk(), state)


def test_bytes_that_are_not_a_whole_state_are_refused():
    env = started(Walk)
    state = capture(env)
    flipped = state[:200] + bytes([state[200] ^ 1]) + state[201:]
    for data, message in [
        (b"", "not the saved state"),
        (b"something else entirely", "not the saved state"),
        (state[:-9], "damaged"),
        (flipped, "damaged"),
        (state[:8] + b"\x09\x00" + state[10:], "format 9.*Upgrade"),
    ]:
        with pytest.raises(SnapshotError, match=message):
            prepare(env, data)
