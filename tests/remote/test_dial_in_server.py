"""What a learner sees of clients that come and go. The clients are built from the .proto."""

import contextlib
import gc
import itertools
import multiprocessing
import random
import signal
import socket
import sys

import gymnasium as gym
import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_tools import protoc

from compare import assert_same, error_text
from dial_in_rigs import PROTOS, SECONDS, Auditor, Puppet, array, in_thread, results, serve
from rigs import eventually, run_script


@pytest.fixture
def episodes():
    return []


@pytest.fixture
def server(episodes):
    def hook(episode):  # Written in Python, as Ctrl-C cannot fall inside a built-in.
        episodes.append(episode)

    with serve(on_episode_end=hook) as server:
        yield server


@pytest.fixture
def puppet(server):
    with Puppet(server.address) as puppet:
        yield puppet.join()


def turn(server, auditor, n):
    batch = server.recv(n, SECONDS)
    server.send(auditor.answer(batch), batch.env_ids)
    return batch


def lose(server, puppet, identity="puppet"):
    puppet.leave()
    assert eventually(lambda: identity not in server.clients)


def has_ready(server, count):
    """A wait that takes no row."""

    def is_so():
        with pytest.raises(TimeoutError) as caught:
            server.recv(count + 1, 0)
        return f": {count} of" in str(caught.value)

    return eventually(is_so)


def test_the_shipped_description_is_that_of_the_proto_files(tmp_path):
    arguments = [f"-I{PROTOS}", f"-o{tmp_path / 'fresh'}", "dial_in.proto", "simulator.proto"]
    assert protoc.main(["protoc", *arguments]) == 0
    fresh, shipped = (
        path.read_bytes() for path in (tmp_path / "fresh", PROTOS / "protocols.binpb")
    )
    is_current = FileDescriptorSet.FromString(fresh) == FileDescriptorSet.FromString(shipped)
    assert is_current, "run the command in messages.py"


def test_a_generated_client_plays_an_episode(server, puppet, episodes):
    auditor = Auditor()
    first = turn(server, auditor, 2)
    expected = np.array([0, 1]), np.array([puppet.last[0], puppet.last[1]], float), np.zeros(2)
    assert_same(tuple(first), (*expected, np.zeros(2, bool), np.zeros(2, bool), {}))
    assert (server.clients, server.num_envs) == ({"puppet": [0, 1]}, 2)
    for ends in (False, True):
        puppet.obey(ends)
        turn(server, auditor, 2)
    found = [(e.env_id, e.number, e.reward, e.length, e.terminated, e.failure) for e in episodes]
    assert found == [(0, 1, 1 + 3, 2, True, None), (1, 2, 2 + 4, 2, True, None)]
    assert [episode.game_id for episode in episodes] == [0, 1]
    assert server.total_steps == episodes[0].total_steps == 4


def test_rows_come_in_order_of_readiness_and_a_timeout_loses_none(server, puppet):
    server.send([1, 2], server.recv(2, SECONDS).env_ids)
    puppet.hear()
    puppet.say(results([1]))
    with pytest.raises(multiprocessing.TimeoutError, match="of 2 rows are ready"):
        server.recv(2, 0.01)
    puppet.say(results([0]))
    assert [server.recv(1, SECONDS).env_ids.tolist() for _ in range(2)] == [[1], [0]]


def test_infos_of_several_clients_are_merged_as_gymnasium_does(server):
    def info(key, rows, values, dtype):
        return {"key": {"text": key}, "rows": rows, "column": {"array": array(values, dtype)}}

    words = {"key": {"text": "word"}, "rows": [0], "column": {"values": {"items": [{"text": "a"}]}}}
    nested = {"key": {"text": "inner"}, "rows": [1], "nested": [info("x", [1], [[1, 2]], "int8")]}
    own = [info("n", [0, 1], [1, 2], "int64"), words], [info("n", [1], [0.5], "float64"), nested]
    with Puppet(server.address) as first, Puppet(server.address) as second:
        for name, puppet, infos in zip("ab", (first, second), own, strict=True):
            puppet.start = lambda envs, p=puppet, i=infos: p.say(results([0, 1], infos=i))
            puppet.join(name)
            assert has_ready(server, 2 * len(server.clients))
        infos = server.recv(4, SECONDS).infos
    last = np.array([False, False, False, True])
    expected = {
        "n": np.array([1, 2, 0, 0.5]),
        "_n": np.array([True, True, False, True]),
        "word": np.array(["a", None, None, None], object),
        "_word": last[::-1],
        "inner": {"x": np.array([[0, 0]] * 3 + [[1, 2]], np.int8), "_x": last},
        "_inner": last,
    }
    assert_same(infos, expected)


@pytest.mark.parametrize("when", ["before send", "in its step", "with its step queued"])
def test_a_lost_episode_ends_once_as_a_failure(server, puppet, episodes, when):
    auditor = Auditor()
    batch = server.recv(2, SECONDS)
    actions = auditor.answer(batch)
    batch.obs[:] = 77
    if when == "before send":
        lose(server, puppet)
    server.send(actions, batch.env_ids)
    if when == "with its step queued":
        puppet.obey()
        assert has_ready(server, 2)
    lose(server, puppet)
    auditor.play(server, lambda: len(auditor.failures) == 2)
    assert auditor.steps == (2 if when == "with its step queued" else 0)
    assert [(e.failure, e.truncated) for e in episodes] == [("client 'puppet' was lost", True)] * 2
    pytest.raises(TimeoutError, server.recv, None, 0)


def test_an_env_between_episodes_leaves_no_row(server, puppet, episodes):
    auditor = Auditor()
    turn(server, auditor, 2)
    puppet.obey(ends=True)
    turn(server, auditor, 2)
    puppet.start([0])
    assert has_ready(server, 1)
    lose(server, puppet)
    pytest.raises(TimeoutError, server.recv, None, 0)
    assert [episode.failure for episode in episodes] == [None, None]


def test_an_id_passes_on_only_after_its_last_row_is_answered():
    auditor = Auditor()
    with serve(max_envs=2) as server, Puppet(server.address) as old, Puppet(server.address) as new:
        old.join()
        held = server.recv(2, SECONDS)
        lose(server, old)
        new.join()
        assert server.clients == {"puppet": []}
        server.send(auditor.answer(held), held.env_ids)
        assert turn(server, auditor, 1).truncated.all()
        assert server.clients == {"puppet": [0]}
        mixed = turn(server, auditor, 2)
        assert (mixed.env_ids.tolist(), mixed.truncated.tolist()) == ([1, 0], [True, False])
        # Nothing that was meant for the old envs has reached the new.
        assert np.frombuffer(new.hear().step.actions[""].array.data, np.int64).tolist() == [5]


def test_a_client_that_comes_back_replaces_its_own_stream_and_no_other(server):
    auditor = Auditor()
    with Puppet(server.address) as old, Puppet(server.address) as new:
        old.join(instance=b"1")
        turn(server, auditor, 2)
        with Puppet(server.address) as other, pytest.raises(Exception, match="its own identity"):
            other.join(instance=b"2")
        new.join(instance=b"1")
        assert old.status()[0] == "ABORTED"
        assert turn(server, auditor, 4).truncated.tolist() == [True, True, False, False]


@pytest.mark.parametrize("when", ["held", "busy", "queued"])
def test_reset_drops_the_step_under_way(server, puppet, episodes, when):
    batch = server.recv(2, SECONDS)
    if when != "held":
        server.send([1, 2], batch.env_ids)
    if when == "queued":
        puppet.obey(ends=True)
        assert has_ready(server, 2)
    server.reset(seed=10, options={"level": 3})
    if when == "busy":
        puppet.obey(ends=True)
    order = puppet.hear().reset
    assert (order.envs, order.seeds, order.options.dict.items[1].whole) == ([0, 1], [10, 11], 3)
    puppet.start([0, 1])
    turn(server, Auditor(), 2)
    assert (episodes, server.total_steps) == ([], 0)


def test_reset_passes_over_envs_that_have_left(server, puppet):
    batch = server.recv(2, SECONDS)
    lose(server, puppet)
    server.reset(batch.env_ids)
    server.reset(batch.env_ids)
    pytest.raises(TimeoutError, server.recv, None, 0)


def test_shutdown_reaches_the_chosen_client(server, puppet):
    auditor = Auditor()
    with Puppet(server.address) as other:
        other.join("other")
        turn(server, auditor, 4)
        server.shutdown_clients(["other", "gone"])
        assert [other.hear().WhichOneof("kind") for _ in range(2)] == ["step", "shutdown"]
        assert other.status()[0] == "OK"
    turn(server, auditor, 2)
    assert auditor.failures == ["client 'other' was told to shut down"] * 2
    assert list(server.clients) == ["puppet"]


MISUSES = {
    "busy": (lambda s: s.send([1, 1], [1, 0]), ValueError, "env 0 is busy"),
    "repeated": (lambda s: s.send([1, 1], [1, 1]), ValueError, "repeats"),
    "unknown": (lambda s: s.send([1, 1], [1, 5]), ValueError, "env 5 is unknown"),
    "mask": (lambda s: s.send([1], np.array([True])), TypeError, "whole numbers"),
    "no ids": (lambda s: s.send([1], None), TypeError, "whole numbers"),
    "count": (lambda s: s.send([1, 2], [1]), ValueError, r"shape \(2,\)"),
    "text": (lambda s: s.send(["left"], [1]), ValueError, "give numbers"),
    "too many": (lambda s: s.recv(s.max_envs), ValueError, "send those first"),
    "none": (lambda s: s.recv(0), ValueError, "at least 1"),
    "timeout": (lambda s: s.recv(timeout=-1), ValueError, "seconds"),
    "reset unknown": (lambda s: s.reset([1, 2]), ValueError, "env 2 is unknown"),
    "seed": (lambda s: s.reset(seed=2**64), ValueError, "too large"),
    "options": (lambda s: s.reset(options={"f": len}), TypeError, "cannot be sent"),
    "identities": (lambda s: s.shutdown_clients([0]), TypeError, "not identities"),
}


def test_misuse_is_named_and_sends_nothing(server, puppet):
    server.recv(2, SECONDS)
    server.send([7], [0])
    for misuse, error, text in MISUSES.values():
        with pytest.raises(error, match=text):
            misuse(server)
    server.send([], [])
    server.send([8], 1)
    assert [puppet.hear().step.envs for _ in range(2)] == [[0], [1]]


def test_a_hook_that_raises_loses_no_row():
    heard = []
    hooks = [lambda episode: server.recv(), heard.append]
    with serve(on_episode_end=hooks) as server, Puppet(server.address) as puppet:
        puppet.join()
        turn(server, auditor := Auditor(), 2)
        puppet.obey(ends=True)
        with pytest.raises(RuntimeError, match="may not call recv") as caught:
            server.recv(2, SECONDS)
        assert "on_episode_end hook" in error_text(caught.value)
        assert turn(server, auditor, 2).terminated.all()
        assert (len(heard), server.total_steps) == (2, 2)


def test_close_ends_every_wait(server, puppet):
    waiting = in_thread(server.recv, 3)
    server.close()
    server.close()
    assert isinstance(waiting.exception(SECONDS), gym.error.ClosedEnvironmentError)
    assert puppet.status() == ("UNAVAILABLE", "the server has closed")


def test_random_comings_and_goings_never_mix_envs_up(episodes):
    choose, auditor, puppets = random.Random(0), Auditor(), {}

    def obey_for_ever(puppet):
        while True:
            puppet.obey()

    with serve(max_envs=8, on_episode_end=episodes.append) as server:
        for number in range(150):
            if server.num_envs <= 5:
                puppets[number] = Puppet(server.address).join(str(number), choose.randint(1, 3))
                in_thread(obey_for_ever, puppets[number])
            batch = server.recv(choose.choice([None, 1, 2]) if len(puppets) > 1 else None, SECONDS)
            if len(puppets) > 1 and choose.random() < 0.4:
                puppets.pop(choose.choice(list(puppets))).leave()
            assert batch.env_ids.max() < 8
            server.send(auditor.answer(batch), batch.env_ids)
        for puppet in puppets.values():
            puppet.leave()
        auditor.play(server, lambda: not auditor.running)
    assert min(auditor.steps, len(auditor.failures)) > 20
    assert sum(episode.length for episode in episodes) == auditor.steps + len(auditor.failures)


@pytest.mark.slow
def test_a_script_may_fork_and_may_end_without_closing(tmp_path):
    script = """
        import atexit
        # Runs after the server closes. Any later, gRPC's __del__ may wait for a frozen thread.
        atexit.register(lambda: delattr(puppet, "call"))
        import sys, fastenv.remote
        assert "grpc" not in sys.modules
        import multiprocessing
        from dial_in_rigs import Puppet, serve

        server = serve(parl=True)
        puppet = Puppet(server.address).join()
        batch = server.recv(2)
        child = multiprocessing.get_context("fork").Process(target=server.close)
        child.start()
        child.join()
        server.send([1, 2], batch.env_ids)
        puppet.obey()
        print(child.exitcode, server.recv(2).rewards)
    """
    environ = {"GRPC_VERBOSITY": "ERROR", "GRPC_ENABLE_FORK_SUPPORT": "1"}
    assert run_script(tmp_path, script, env=environ) == "0 [1. 2.]\n"


def with_ctrl_c(count, function, *arguments):
    """Presses it at one of the points where Python heeds signals. Gives a result, and if it did."""
    points, pressed = itertools.count(), []

    def watch(frame, event, _):
        if frame.f_code is with_ctrl_c.__code__ or event not in ("call", "c_return"):
            return
        if next(points) == count:
            pressed.append(True)
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()  # Python drops a KeyboardInterrupt that falls in a finalizer.
    sys.setprofile(watch)
    try:
        result = function(*arguments)
    except KeyboardInterrupt:
        return None, True
    finally:
        sys.setprofile(None)
        gc.enable()
        signal.signal(signal.SIGINT, handler)
    assert not pressed, "Ctrl-C was swallowed"
    return result, False


def test_ctrl_c_anywhere_in_send_orders_every_env_or_none(server, puppet):
    auditor = Auditor()
    with Puppet(server.address) as other:
        other.join("other")
        for count in itertools.count():
            batch = server.recv(4, 10)
            actions = auditor.answer(batch)
            _, pressed = with_ctrl_c(count, server.send, actions, batch.env_ids)
            with contextlib.suppress(ValueError):  # It had been sent.
                server.send(actions, batch.env_ids)
            puppet.obey()
            other.obey()
            if not pressed:
                break
    assert count > 30


def test_ctrl_c_anywhere_in_reset_orders_every_env_or_none(server, puppet):
    for count in itertools.count():
        server.recv(2, 10)
        _, pressed = with_ctrl_c(count, server.reset)
        with pytest.raises(TimeoutError, match=r"and [02] await") as caught:
            server.recv(1, 0)
        if "2 await" in str(caught.value):
            server.reset()
        assert puppet.hear().reset.envs == [0, 1]
        puppet.start([0, 1])
        if not pressed:
            break
    assert count > 20


def test_ctrl_c_anywhere_in_a_wait_frees_the_lock(server):
    with pytest.raises(TimeoutError):  # noqa: PT012
        for count in itertools.count():
            assert with_ctrl_c(count, server.recv, 1, 0.05) == (None, True)
            assert in_thread(lambda: server.clients).result(10) == {}
    assert count > 20


def test_ctrl_c_in_close_leaves_no_port_open():
    for count in range(0, 80, 3):
        with serve() as server:
            assert with_ctrl_c(count, server.close) == (None, True)
        with socket.socket() as probe:
            assert probe.connect_ex(("127.0.0.1", int(server.address.rpartition(":")[2]))) != 0


def test_ctrl_c_anywhere_in_recv_loses_no_row_and_no_episode(server, puppet, episodes):
    auditor, rewards = Auditor(), []
    for count in itertools.count():
        turn(server, auditor, 2)
        puppet.obey(ends=True)
        assert has_ready(server, 2)
        batch, pressed = with_ctrl_c(count, server.recv, 2, 10)
        batch = batch or server.recv(2, 10)
        rewards += batch.rewards.tolist()
        server.send(auditor.answer(batch), batch.env_ids)
        puppet.hear()
        puppet.start([0, 1])
        if not pressed:
            break
    assert count > 30
    assert [(each.reward, each.length) for each in episodes] == [(own, 1) for own in rewards]
    assert [each.number for each in episodes] == list(range(1, server.total_steps + 1))
