"""PARL's Simulator.Send, each way against a peer made with plain grpcio."""

import contextlib
import ctypes
import json
import queue
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import fastenv.remote
from compare import assert_same
from dial_in_rigs import (
    SECONDS,
    Auditor,
    Puppet,
    Traced,
    command,
    connecting,
    in_thread,
    open_channel,
    parl_protocol,
    serve,
)
from rigs import eventually


def legacy_client(address, ident, env):
    """Returns its steps when it is told to shut down."""
    messages, stubs = parl_protocol()
    with open_channel(address) as channel:
        stub, steps = stubs.SimulatorStub(channel), 0
        obs, reward, done, info = env.reset(seed=ident)[0], 0, False, {"first": True}
        while True:
            fields = {"observation": obs, "reward": reward, "done": done, "id": ident}
            reply = stub.Send(messages.Request(info=json.dumps(info), **fields))
            extra = json.loads(reply.extra)
            if extra.get("reset"):
                obs, reward, done, info = env.reset()[0], 0, False, {}
                continue
            if extra.get("shutdown"):
                return steps
            obs, reward, terminated, truncated, info = env.step(int(reply.action[0]))
            steps += 1
            if done := terminated or truncated:
                info |= {"last_obs": obs.tolist(), "timeout": truncated}
                obs = env.reset()[0]


@contextlib.contextmanager
def connection(server):
    messages, stubs = parl_protocol()
    with open_channel(server.address) as channel:

        def call(obs=(1, 0, 0), info="{}", **fields):
            request = messages.Request(observation=obs, info=info, id=5, **fields)
            return stubs.SimulatorStub(channel).Send.future(request, timeout=SECONDS)

        yield call


FIRST = '{"first": true}'


def test_legacy_clients_drive_a_server_beside_a_stream():
    auditor, episodes = Auditor(), []
    envs = [Traced(3), gym.wrappers.TimeLimit(Traced(), 2)]
    with serve(parl=True, on_episode_end=episodes.append) as server:
        clients = [in_thread(legacy_client, server.address, *each) for each in enumerate(envs)]
        clients.append(connecting(server.address, [Traced], identity="stream"))
        auditor.play_steps(server, 60, n=3)
        assert sorted(server.clients) == ["parl-0", "parl-1", "stream"]
        with pytest.raises(ValueError, match="carries no seed"):
            server.reset(seed=0)
        server.reset()
        auditor.running.clear()
        auditor.play_steps(server, 20, n=3)
        server.shutdown_clients()
    assert min(client.result(SECONDS) for client in clients[:2]) > 15
    assert clients[2].result(SECONDS) is None
    ends = {(e.length, e.terminated, e.truncated, e.failure, *e.info.items()) for e in episodes}
    assert ends == {(n, n != 2, n == 2, None, ("t", n)) for n in (2, 3, 5)}


def test_a_client_in_its_step_still_hears_of_the_shutdown():
    with serve(parl=True) as server, connection(server) as call:
        first = call(info=FIRST)
        server.send([1], server.recv(1, SECONDS).env_ids)
        assert (first.result().action, first.result().extra) == ([1], "{}")
        server.shutdown_clients()
        closing = in_thread(server.close)
        assert json.loads(call().result().extra) == {"shutdown": True}
        closing.result(SECONDS)


@pytest.mark.parametrize("how", ["cancels", "falls silent", "starts again", "reconnects"])
def test_a_lost_clients_episode_is_a_failure_and_is_never_continued(how):
    auditor, timeout = Auditor(), 0.5 if how == "falls silent" else SECONDS
    with (
        serve(parl=True, parl_timeout=timeout) as server,
        connection(server) as call,
        connection(server) as other_connection,
    ):
        first = call(info=FIRST)
        batch = server.recv(1, SECONDS)
        if how == "cancels":
            first.cancel()
            assert eventually(lambda: not server.clients)
        server.send(auditor.answer(batch), batch.env_ids)
        if how == "falls silent":
            assert eventually(lambda: not server.clients)
        if how == "starts again":
            again = call((2, 0, 0), FIRST)
        else:
            call = other_connection if how == "reconnects" else call
            assert json.loads(call((1, 1, 1), reward=1).result().extra) == {"reset": True}
            again = call((2, 0, 0))
        auditor.play(server, lambda: auditor.failures and again.done())
        assert (auditor.steps, len(auditor.failures), auditor.seen) == (0, 1, {(1, 0), (2, 0)})


def test_a_held_reply_has_no_deadline():
    with serve(parl=True, parl_timeout=0.05) as server, connection(server) as call:
        first = call(info=FIRST)
        batch = server.recv(1, SECONDS)
        pytest.raises(TimeoutError, server.recv, None, 0.3)
        server.send([4], batch.env_ids)
        assert first.result().action == [4]


@pytest.mark.slow
def test_a_learner_that_holds_the_gil_loses_no_client():
    with serve(parl=True, parl_timeout=1) as server, connection(server) as call:
        first = call(info=FIRST)
        server.send([4], server.recv(1, SECONDS).env_ids)
        first.result()
        ctypes.PyDLL(None).usleep(1_100_000)
        pytest.raises(TimeoutError, server.recv, None, 0.05)
        second = call((1, 1, 4), reward=4)
        assert server.recv(1, SECONDS).rewards.tolist() == [4]
        assert not second.done()


def test_a_bad_request_is_named():
    cases = [
        ({"obs": [1]}, "has 1 numbers"),
        ({"info": "{"}, "not JSON"),
        ({"info": "[]"}, "not a JSON object"),
        ({"done": True}, "last_obs"),
        ({"done": True, "info": '{"last_obs": "abc"}'}, "not a list of numbers"),
    ]
    with (
        serve(parl=True) as server,
        connection(server) as call,
        Puppet(server.address) as bystander,
    ):
        bystander.join()
        for fields, text in cases:
            refused = call(**fields)
            assert (refused.code().name, text in refused.details()) == ("INVALID_ARGUMENT", True)
        assert list(server.clients) == ["puppet"]
    bytes_space = spaces.Box(0, 255, (3,), np.uint8)
    with (
        fastenv.remote.Server(0, bytes_space, bytes_space, parl=True) as server,
        connection(server) as call,
    ):
        assert "uint8 cannot hold" in call([1, 2, 300], FIRST).details()


class LegacyServer:
    """Holds each call until the test answers it."""

    def __init__(self):
        self.messages, stubs = parl_protocol()
        self.calls = queue.SimpleQueue()
        self.server = grpc.server(ThreadPoolExecutor(4))
        stubs.add_SimulatorServicer_to_server(self, self.server)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def Send(self, request, context):
        answer = queue.SimpleQueue()
        context.add_callback(lambda: answer.put(None))
        self.calls.put((request, answer))
        return answer.get() or context.abort(grpc.StatusCode.UNAVAILABLE, "restarting")

    def answer(self, action=(), fails=False, **extra):
        """Returns the request that it answered, with its info."""
        request, answer = self.calls.get(timeout=SECONDS)
        answer.put(None if fails else self.messages.Reply(action=action, extra=json.dumps(extra)))
        return request, json.loads(request.info)


@pytest.fixture
def legacy():
    legacy = LegacyServer()
    yield legacy
    legacy.server.stop(0).wait()


@pytest.mark.parametrize("is_timeout", [False, True])
def test_connect_feeds_a_legacy_server(legacy, is_timeout):
    limit = {"max_episode_steps": 2} if is_timeout else {}
    factory = partial(Traced, 9 if is_timeout else 2)
    client = connecting(legacy.address, [factory], parl=True, retry_for=SECONDS, **limit)
    replies = [{"action": [4]}, {"action": [5]}, {"reset": True, "shutdown": True}]
    replies += [{"fails": True}, {"shutdown": True}]
    requests, infos = zip(*(legacy.answer(**reply) for reply in replies), strict=True)
    assert client.result(SECONDS) is None
    episodes = [request.observation[0] for request in requests]
    assert (episodes[0], len(set(episodes))) == (episodes[1], 4)
    rest = [(request.observation[1:], request.reward, request.done) for request in requests]
    start = [0, 0], 0, False
    assert rest == [start, ([1, 4], 4, False), ([0, 0], 5, True), start, start]
    assert [info.get("first") for info in infos] == [True, None, None, None, True]
    assert infos[1:3] == (
        {"t": 1},
        {"t": 2, "last_obs": [episodes[0], 2, 5], "timeout": is_timeout},
    )
    assert len({request.id for request in requests}) == 1


@pytest.mark.slow
def test_the_command_gives_each_env_its_own_id_and_ends_with_the_last(legacy):
    with command(legacy.address, "-n", "3", "-w", "1", "--parl") as client:
        ids = {legacy.answer(shutdown=True)[0].id for _ in range(3)}
        assert (client.wait(SECONDS), len(ids)) == (0, 3)


def test_nested_spaces_cross_flat_and_come_back_whole():
    class Nested(gym.Env):
        observation_space = action_space = spaces.Dict(
            a=spaces.Box(0, 1, (2, 2)), b=spaces.Tuple([spaces.Discrete(5), spaces.MultiBinary(2)])
        )

        def reset(self, **_):
            return self.action_space.sample(), {}

        def step(self, action):
            return action, 1, True, False, {"cells": np.eye(2)}

    space = Nested.action_space
    with fastenv.remote.Server(0, space, space, parl=True) as server:
        client = connecting(server.address, [Nested], parl=True)
        actions = gym.vector.utils.batch_space(space, 1).sample()
        server.send(actions, server.recv(1, SECONDS).env_ids)
        batch = server.recv(1, SECONDS)
        server.shutdown_clients()
        client.result(SECONDS)
    assert_same(batch.obs, actions)
    assert batch.infos["cells"][0] == [[1, 0], [0, 1]]
