"""The server's side of dial_in.proto."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterator
from typing import Any

import grpc

from fastenv._common.errors import summary_of
from fastenv.remote._dial_in import messages, values
from fastenv.remote._dial_in.client_rows import ClientRows
from fastenv.remote._dial_in.messages import Refusal
from fastenv.remote._dial_in.registry import Link, Registry, ResetCommand, logger
from fastenv.remote._dial_in.spaces import Leaves
from fastenv.remote._dial_in.values import Array


class _Stream(Link):
    """``outbox`` ends with a refusal or None. It never holds more than one command per env."""

    def __init__(self, peer: str, actions: Leaves) -> None:
        super().__init__(peer)
        self.instance = b""
        self.outbox: queue.SimpleQueue[bytes | Refusal | None] = queue.SimpleQueue()
        self._actions = actions

    def step(self, envs: list[int], actions: list[Array]) -> None:
        message = messages.FromServer()
        message.step.envs.extend(envs)
        self._actions.write(message.step.actions, actions)
        self.post(message)

    def reset(self, commands: dict[int, ResetCommand]) -> None:
        # Commands that had to wait may come from different calls.
        alike: dict[tuple[int, bool], Any] = {}
        for env, (seed, options) in commands.items():
            key = id(options), seed is None
            if key not in alike:
                alike[key] = messages.FromServer(reset={"options": options})
            alike[key].reset.envs.append(env)
            alike[key].reset.seeds.extend([] if seed is None else [seed])
        for message in alike.values():
            self.post(message)

    def end(self, refusal: Refusal | None) -> None:
        if refusal is None:
            self.post(messages.FromServer(shutdown={}))
        self.outbox.put(refusal)

    def post(self, message: Any) -> None:
        self.outbox.put(message.SerializeToString())


def written_options(options: Any) -> Any:
    """As a ``ResetCommand`` holds them, which is also a copy that the learner cannot change."""
    message = messages.Value()
    try:
        values.write_value(message, options)
    except TypeError as error:
        raise TypeError(f"in options=, {error}") from None
    return message


class StreamService:
    def __init__(
        self, registry: Registry, observations: Leaves, actions: Leaves, link_timeout: float
    ) -> None:
        self._registry = registry
        self._observations = observations
        self._actions = actions
        self._link_timeout = min(link_timeout, threading.TIMEOUT_MAX)

    def play(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """Writes the stream, while a thread of its own reads it."""
        link = _Stream(context.peer(), self._actions)
        reader = threading.Thread(
            target=self._read, args=(link, requests), name="fastenv-stream", daemon=True
        )
        reader.start()
        try:
            item = link.outbox.get(timeout=self._link_timeout)
        except queue.Empty:
            late = Refusal("no Hello came in time", grpc.StatusCode.DEADLINE_EXCEEDED)
            self._registry.drop(link, "was late", late)
            item = late
        while isinstance(item, bytes):
            yield item
            item = link.outbox.get()
        if item is not None:
            context.abort(item.code, str(item))

    def _read(self, link: _Stream, requests: Iterator[bytes]) -> None:
        what_happened = "was lost"
        refusal = Refusal("the client ended the stream", grpc.StatusCode.CANCELLED)
        try:
            for data in requests:
                message = messages.parse(messages.FromClient, data)
                kind = message.WhichOneof("kind")
                if kind == "failure":
                    what_happened = f"failed: {messages.printable(message.failure)}"
                    break
                if kind != (due := "results" if link.remotes else "hello"):
                    raise Refusal(f"the message holds {kind or 'nothing'}, where {due} is due")
                if kind == "hello":
                    self._accept_hello(link, message.hello)
                else:
                    self._registry.accept(
                        link, ClientRows.read(message.results, self._observations)
                    )
        except grpc.RpcError:
            pass
        except Exception as error:
            refusal = as_refusal(error)
            what_happened = f"was refused: {refusal}"
            if not link.remotes:
                logger.warning("client %r %s", link.identity, what_happened)
        self._registry.drop(link, what_happened, refusal)

    def _accept_hello(self, link: _Stream, hello: Any) -> None:
        if hello.version != messages.VERSION:
            raise Refusal(
                f"the client speaks version {hello.version} of the protocol, and the server "
                f"version {messages.VERSION}; update the older one",
                grpc.StatusCode.FAILED_PRECONDITION,
            )
        messages.check_identity(hello.identity)
        link.identity, link.instance = hello.identity, hello.instance
        self._observations.check(hello.observation_space)
        self._actions.check(hello.action_space)
        registry = self._registry
        with registry.changed:
            if link.loss is not None:
                return
            old = registry.links.get(link.identity)
            if isinstance(old, _Stream) and link.instance and old.instance == link.instance:
                replaced = Refusal("the client has connected again", grpc.StatusCode.ABORTED)
                registry.drop(old, "was lost, and has connected again", replaced)
            registry.join(link, hello.num_envs)
            welcome = {"max_message_bytes": registry.limits.max_message_bytes}
            link.post(messages.FromServer(welcome=welcome))


def as_refusal(error: Exception) -> Refusal:
    """Whatever goes wrong with one client's message ends that client alone."""
    if isinstance(error, Refusal):
        return error
    logger.error("a client's message could not be handled", exc_info=error)
    return Refusal(f"the server failed: {summary_of(error)}", grpc.StatusCode.INTERNAL)
