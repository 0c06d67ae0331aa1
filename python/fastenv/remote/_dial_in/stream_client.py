"""The client's side of dial_in.proto."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import grpc

from fastenv._common.batch import Batch
from fastenv._common.errors import summary_of
from fastenv.remote._dial_in import messages, values
from fastenv.remote._dial_in.client_rows import ClientRows
from fastenv.remote._dial_in.dialer import Dialer, LinkLost, logger
from fastenv.remote._dial_in.local_envs import LocalEnvs
from fastenv.remote._dial_in.messages import Refusal

_FAILURE_REPORT_SECONDS = 2.0

Inbox = queue.SimpleQueue[bytes | LinkLost]


class StreamClient:
    def __init__(self, envs: LocalEnvs, dialer: Dialer, identity: str) -> None:
        self._envs = envs
        self._dialer = dialer
        self._identity = identity
        message = messages.FromClient()
        hello = message.hello
        hello.version, hello.identity = messages.VERSION, identity
        hello.instance, hello.num_envs = os.urandom(16), envs.count
        envs.observations.describe(hello.observation_space)
        envs.actions.describe(hello.action_space)
        self._hello = message.SerializeToString()

    def play(self) -> None:
        """One connection. It returns when told to shut down, and raises LinkLost otherwise."""
        outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        inbox: Inbox = queue.SimpleQueue()
        outbox.put(self._hello)
        with self._dialer.open(self._dialer.link_timeout) as channel:
            play: Any = channel.stream_stream(messages.PLAY)
            call = play(iter(outbox.get, None), metadata=self._dialer.metadata)
            post = partial(self._envs.post, inbox)
            reader = threading.Thread(target=_read, args=(call, post), daemon=True)
            reader.start()
            try:
                for data in self._replies(inbox):
                    outbox.put(data)
            except LinkLost:
                raise
            except Exception as error:
                failure = messages.printable(summary_of(error))
                outbox.put(messages.FromClient(failure=failure).SerializeToString())
                reader.join(_FAILURE_REPORT_SECONDS)
                raise
            finally:
                outbox.put(None)

    def _replies(self, inbox: Inbox) -> Iterator[bytes]:
        envs = self._envs
        # Not among the events, which would hold rows from the last link until the envs are reset.
        max_bytes = _parsed(inbox.get(), "welcome")[1].max_message_bytes
        self._dialer.succeeded()
        logger.info("connected to %s as %r", self._dialer.address, self._identity)
        envs.begin(list(range(envs.count)))
        for event in envs.events(inbox):
            if isinstance(event, Batch):
                results = ClientRows.of_batch(event, envs.observations)
                yield from results.written(envs.observations, max_bytes)
                continue
            kind, command = _parsed(event, "step", "reset", "shutdown")
            if kind == "shutdown":
                return
            chosen = list(command.envs)
            if kind == "step":
                columns = envs.actions.read(command.actions, len(chosen))
                envs.step(chosen, envs.actions.join([column.copy() for column in columns]))
            else:
                envs.reset(chosen, list(command.seeds) or None, values.read_value(command.options))


def _parsed(item: bytes | LinkLost, *expected: str) -> tuple[str, Any]:
    if isinstance(item, LinkLost):
        raise item
    message = messages.parse(messages.FromServer, item)
    kind = message.WhichOneof("kind")
    if kind not in expected:
        raise Refusal(f"the server sent {kind or 'nothing'}, where {' or '.join(expected)} is due")
    return kind, getattr(message, kind)


def _read(call: Any, post: Callable[[bytes | LinkLost], None]) -> None:
    try:
        for data in call:
            post(data)
    except grpc.RpcError:
        pass
    post(LinkLost(call.code(), call.details()))
