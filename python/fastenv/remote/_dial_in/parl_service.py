"""The server's side of simulator.proto."""

from __future__ import annotations

import json
import queue
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import grpc

from fastenv.remote._dial_in import messages
from fastenv.remote._dial_in.client_rows import ClientRows
from fastenv.remote._dial_in.messages import Refusal
from fastenv.remote._dial_in.parl_format import FIRST, LAST_OBS, TIMEOUT, Flat, read_json
from fastenv.remote._dial_in.registry import Link, Registry, ResetCommand, logger
from fastenv.remote._dial_in.spaces import Leaves
from fastenv.remote._dial_in.streams import as_refusal
from fastenv.remote._dial_in.values import Array

_RESET = messages.ParlReply(extra=json.dumps({"reset": True})).SerializeToString()
_SHUTDOWN = messages.ParlReply(extra=json.dumps({"shutdown": True})).SerializeToString()
_LONGEST_CHECK_SECONDS = 1.0

Answer = queue.SimpleQueue[bytes | Refusal]


class _Request(NamedTuple):
    """With ``done``, a request is two rows: ``row`` ends an episode, and ``start`` is the next."""

    is_first: bool
    row: ClientRows
    start: ClientRows


class _ParlLink(Link):
    """The calls with one id. ``call`` is the one whose reply is being held, if any."""

    takes_seeds = False

    def __init__(self, number: int, peer: str, registry: Registry, actions: Flat) -> None:
        super().__init__(f"parl-{number}")
        self.peer = peer
        self.call: Answer | None = None
        self.silent_checks = 0
        self.is_resetting = False
        self.owes_shutdown = False
        self._registry = registry
        self._actions = actions
        self._next_start: ClientRows | None = None

    def take(self, request: _Request) -> None:
        is_start, self.is_resetting = self.is_resetting or request.is_first, False
        has_ended = request.row.terminated[0] or request.row.truncated[0]
        self._next_start = request.start if has_ended and not is_start else None
        self._registry.accept(self, request.start if is_start else request.row)

    def step(self, envs: list[int], actions: list[Array]) -> None:
        if self._next_start is None:
            reply = messages.ParlReply(action=self._actions.flatten(actions), extra="{}")
            self.reply(reply.SerializeToString())
        else:
            start, self._next_start = self._next_start, None
            self._registry.accept(self, start)

    def reset(self, commands: dict[int, ResetCommand]) -> None:
        self.is_resetting = True
        self.reply(_RESET)

    def end(self, refusal: Refusal | None) -> None:
        self.owes_shutdown = refusal is None and self.call is None
        self.reply(refusal or _SHUTDOWN)

    def reply(self, answer: bytes | Refusal) -> None:
        if self.call is not None:
            self.call.put(answer)
            self.call, self.silent_checks = None, 0


class ParlService:
    def __init__(
        self, registry: Registry, observations: Leaves, actions: Leaves, timeout: float
    ) -> None:
        self._registry = registry
        self._observations = Flat(observations)
        self._actions = Flat(actions)
        self._timeout = timeout
        self._links_by_id: dict[int, _ParlLink] = {}
        self._has_stopped = threading.Event()

    def send(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        answer = self._answer(requests, context)
        if isinstance(answer, Refusal):
            context.abort(answer.code, str(answer))
        return answer

    def _answer(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> bytes | Refusal:
        call: Answer = queue.SimpleQueue()
        gone = Refusal("the call ended before its reply", grpc.StatusCode.CANCELLED)
        if not context.add_callback(lambda: call.put(gone)):
            return gone
        peer, link = context.peer(), None
        try:
            message = messages.parse(messages.ParlRequest, next(requests, b""))
            link = self._links_by_id.get(message.id)
            link = self._take(message.id, peer, self._read(message), call)
        except grpc.RpcError:
            return gone
        except Exception as error:
            refusal = as_refusal(error)
            if link and link.peer == peer:
                self._registry.drop(link, f"was refused: {refusal}", refusal)
            else:
                logger.warning("client %r was refused: %s", peer, refusal)
            return refusal
        answer = call.get()
        if answer is gone:
            self._registry.drop(link, "was lost", gone)
        return answer

    def _read(self, message: Any) -> _Request:
        info = read_json(message.info, "the info")
        is_first, last, is_late = (info.pop(key, None) for key in (FIRST, LAST_OBS, TIMEOUT))
        observation = self._observations.columns(list(message.observation), "the observation")
        if not message.done:
            row = ClientRows.of_one(observation, info, message.reward)
            return _Request(bool(is_first), row, ClientRows.of_one(observation, info))
        if last is None:
            raise Refusal(f'the request has done, but its info has no "{LAST_OBS}"')
        last = self._observations.columns(last, f'info["{LAST_OBS}"]')
        row = ClientRows.of_one(last, info, message.reward, not is_late, bool(is_late))
        return _Request(bool(is_first), row, ClientRows.of_one(observation, {}))

    def _take(self, number: int, peer: str, request: _Request, call: Answer) -> _ParlLink:
        registry = self._registry
        with registry.changed:
            link = self._links_by_id.get(number)
            if link and link.owes_shutdown and not request.is_first:
                del self._links_by_id[number]
                call.put(_SHUTDOWN)
                registry.changed.notify_all()
                return link
            # Calls carry no count, so one on another connection may repeat a step or skip one.
            if link and not (link.loss or link.call or request.is_first) and link.peer == peer:
                link.call = call
                link.take(request)
                return link
            if link:
                replaced = Refusal("a later call has the same id", grpc.StatusCode.ABORTED)
                registry.drop(link, "was lost, and has connected again", replaced)
            link = _ParlLink(number, peer, registry, self._actions)
            registry.join(link, 1)
            self._links_by_id[number], link.call = link, call
            if request.is_first:
                link.take(request)
            else:
                link.reset({})  # The learner has not seen this episode begin.
            return link

    def drop_silent_clients(self) -> None:
        """Between its calls, only time can tell a dead client from a busy one.

        Checks are counted, not seconds: no call gets in while the learner holds the GIL.
        """
        pause = min(self._timeout / 4, _LONGEST_CHECK_SECONDS)
        while not self._has_stopped.wait(pause):
            with self._registry.changed:
                for number, link in list(self._links_by_id.items()):
                    is_late = not link.call and link.silent_checks * pause >= self._timeout
                    link.silent_checks += 1
                    if is_late:
                        silent = f"sent nothing for parl_timeout={self._timeout:g} s"
                        self._registry.drop(link, silent, Refusal(silent))
                    if is_late or (link.loss and not link.owes_shutdown):
                        del self._links_by_id[number]

    def stop(self, timeout: float) -> None:
        """Waits for clients that were in a step when they were told to shut down."""
        with self._registry.changed:
            links_by_id = self._links_by_id.values()
            self._registry.changed.wait_for(
                lambda: not any(link.owes_shutdown for link in links_by_id), timeout
            )
        self._has_stopped.set()
