"""Damaged messages get their client a status, and never reach the learner as an error."""

import contextlib
import json
import logging
import queue
import random

import grpc
import numpy as np
import pytest
from google.protobuf.message import Message

from dial_in_rigs import (
    SECONDS,
    Auditor,
    Puppet,
    array,
    hello,
    info,
    open_channel,
    parl_protocol,
    results,
    serve,
)
from rigs import eventually

pytestmark = pytest.mark.slow


def rich_results():
    one = {"scalar": array(1, "uint8")}
    items = [{}, {"flag": True}, {"whole": -3}, {"real": 0.5}, {"data": b"x"}, one]
    items += [{"array": array([[1, 0]], "bool")}, {"dict": {"items": [{"text": "a"}, one]}}]
    items += [{kind: {"items": [one] * 3}} for kind in ("list", "tuple", "graph")]
    infos = [
        info(rows=[0, 1], column={"values": {"items": [one, {"list": {"items": items}}]}}),
        info(key={"whole": 1}, column=None, nested=[info()]),
    ]
    return results([0, 1], infos=infos, rewards=[0.25] * 2, terminated=[True, False])


def parts_of(message):
    yield message
    for _, value in message.ListFields():
        if isinstance(value, Message):
            yield from parts_of(value)
        elif hasattr(value, "add") or hasattr(value, "get_or_create"):
            for each in value if hasattr(value, "add") else map(value.get, sorted(value)):
                yield from parts_of(each)


def mutated(message, choose):
    """Either one field gets an odd value, or the bytes are damaged."""
    if choose.random() < 0.3:
        data = bytearray(message.SerializeToString(deterministic=True))
        place = choose.randrange(len(data))
        data[place : place + choose.choice([0, 1, 1, 1, 999])] = choose.randbytes(
            choose.randint(0, 2)
        )
        return bytes(data)
    mutate_field(message, choose)
    return message.SerializeToString(deterministic=True)


def mutate_field(message, choose):
    part = choose.choice(list(parts_of(message)))
    field = choose.choice(list(part.DESCRIPTOR.fields))
    numbers = [0, 1, 2, 3, 2**31, 2**32 - 1]
    odd = {
        field.TYPE_STRING: ["", "O", "bool", "float16", "complex64", "k", "_k", "é" * 9000],
        field.TYPE_BYTES: [b"", b"\x02", bytes(48)],
        field.TYPE_DOUBLE: [np.nan, -np.inf, 1e308, 0],
        field.TYPE_BOOL: [True, False],
    }.get(field.type, numbers)
    value = getattr(part, field.name)
    if choose.random() < 0.2 or hasattr(value, "get_or_create"):
        part.ClearField(field.name)
    elif hasattr(value, "add"):
        value.add().MergeFrom(choose.choice([*value, value.add()]))
    elif isinstance(value, Message):
        value.SetInParent()
    elif hasattr(value, "extend"):
        value[:] = choose.choices(odd, k=choose.choice([1, 2, 3, 40]))
    else:
        setattr(part, field.name, choose.choice(odd))


class Arena:
    """A server with one sound client, which takes a step in every round."""

    def __init__(self, server, bystander, channel):
        self.server, self.bystander, self.channel = server, bystander.join("bystander"), channel
        self.auditor, self.rounds, self.rows_taken = Auditor(), 0, 0

    def turn(self, n=None, timeout=SECONDS):
        batch = self.server.recv(n, timeout)
        actions = np.zeros(len(batch.env_ids), int)
        for row in np.flatnonzero(batch.env_ids < 2):
            actions[row] = self.auditor.check(*(column[row].tolist() for column in batch[:5]), None)
        self.server.send(actions, batch.env_ids)
        return batch

    def end_round(self):
        with contextlib.suppress(TimeoutError):
            while True:
                self.rows_taken += np.count_nonzero(self.turn(timeout=0).rewards == 0.25)
        self.bystander.obey()
        self.rounds += 1

    def open_stream(self, *messages):
        outbox = queue.SimpleQueue()
        for message in messages:
            outbox.put(message)
        play = self.channel.stream_stream("/fastenv.dial_in.v1.Learner/Play")
        return outbox, play(iter(outbox.get, None), timeout=SECONDS)


@pytest.fixture
def arena(caplog):
    with (
        serve(on_episode_end=repr, parl=True) as server,
        Puppet(server.address) as bystander,
        open_channel(server.address) as channel,
    ):
        arena = Arena(server, bystander, channel)
        yield arena
    assert arena.auditor.steps == 2 * (arena.rounds - 1)
    assert not [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]


def final_code(outbox, call):
    outbox.put(None)
    with contextlib.suppress(grpc.RpcError):
        list(call)
    return call.code().name


def test_streams(arena):
    choose, codes = random.Random(0), set()
    for _ in range(150):
        start = results([0, 1]).SerializeToString()
        streams = [
            arena.open_stream(hello(identity=name).SerializeToString(), start) for name in "abcd"
        ]
        arena.turn(2 + 2 * len(streams))
        for outbox, _ in streams:
            message = rich_results()
            for _ in range(choose.randint(0, 1)):
                mutate_field(message, choose)
            outbox.put(mutated(message, choose))
        streams.append(arena.open_stream(mutated(hello(), choose)))
        codes |= {final_code(*stream) for stream in streams}
        arena.end_round()
    assert codes == {"INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE", "CANCELLED"}
    assert arena.rows_taken > 100


def odd_json(choose, depth=0):
    scalars = [None, True, 0, 2**70, 0.5, float("nan"), "", "\ud800", [1, 2, 3], [[1], [2, 3]]]
    if depth > 2 or choose.random() < 0.6:
        return choose.choice(scalars)
    if choose.random() < 0.5:
        return [odd_json(choose, depth + 1) for _ in range(3)]
    return {key: odd_json(choose, depth + 1) for key in choose.sample(["k", "_k", "x"], 2)}


def test_parl_calls(arena):
    choose, codes, request = random.Random(0), set(), parl_protocol()[0].Request
    send = arena.channel.unary_unary("/simulator.Simulator/Send")
    for round_number in range(60):
        ids = range(10 + 4 * round_number, 14 + 4 * round_number)
        firsts = [request(observation=[0] * 3, info='{"first": true}', id=each) for each in ids]
        calls = [send.future(each.SerializeToString(), timeout=SECONDS) for each in firsts]
        arena.turn(2 + len(calls))
        for number, call in zip(ids, list(calls), strict=True):
            call.result()
            keys = choose.sample(["last_obs", "timeout", "env_failure", "final_obs", "k"], 2)
            own = {"last_obs": [1, 2, 3]} | {key: odd_json(choose) for key in keys}
            text = choose.choice([json.dumps(own)] * 9 + ["[" * 10**5])
            done = choose.random() < 0.5
            message = request(observation=[1] * 3, reward=0.25, done=done, info=text, id=number)
            is_whole = choose.random() < 0.6
            data = message.SerializeToString() if is_whole else mutated(message, choose)
            calls.append(send.future(data, timeout=SECONDS))

        def are_answered(calls=calls):
            with contextlib.suppress(TimeoutError):
                arena.rows_taken += np.count_nonzero(arena.turn(timeout=0.005).rewards == 0.25)
            return all(call.done() for call in calls)

        assert eventually(are_answered)
        codes |= {call.code().name for call in calls}
        arena.end_round()
    assert codes - {"ABORTED"} == {"OK", "INVALID_ARGUMENT"}
    assert arena.rows_taken > 50
