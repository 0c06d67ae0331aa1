"""Serving a shard that has async envs: each takes its turns in a task of its own."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial

import fastenv._core as _core
from fastenv._adapters.asyncio.fibers import Fiber
from fastenv._worker.runner import EnvRunner

# The first bytes of the requests that one reply answers as a whole. See cpp/ipc/protocol.hpp.
_ADVANCE, _CALL = 0, 1

Send = Callable[[bytes], None]


class _WholeReply:
    """Joins the replies to the parts of a request, in its order."""

    def __init__(self, count: int, send: Send) -> None:
        self._records = [b""] * count
        self._missing = count
        self._send = send

    def add(self, position: int, reply: bytes) -> None:
        self._records[position] = reply[1:]
        self._missing -= 1
        if self._missing == 0:
            self._send(reply[:1] + b"".join(self._records))


class _Seat:
    """One env's turns, in order. They share a task, as a client may be bound to one."""

    def __init__(self, env_id: int, runner: EnvRunner, board: _core.TurnBoard | None) -> None:
        self._env_id, self._runner, self._board = env_id, runner, board
        self._turns: deque[tuple[bytes, Send]] = deque()
        self._bell: asyncio.Future[None] | None = None
        self._is_in_turn = self._is_closing = False
        self.task = asyncio.create_task(self._work(), name=f"env {env_id}")

    def add(self, request: bytes, send: Send) -> None:
        self._turns.append((request, send))
        self._ring()

    def close(self) -> None:
        self._is_closing = True
        if self._is_in_turn:
            self.task.cancel()
        self._ring()

    def _ring(self) -> None:
        if self._bell is not None and not self._bell.done():
            self._bell.set_result(None)

    async def _work(self) -> None:
        board, env_id, serve = self._board, self._env_id, self._runner.stepper.serve
        fiber = (
            Fiber(partial(board.resume, env_id), partial(board.pause, env_id)) if board else Fiber()
        )
        loop = asyncio.get_running_loop()
        while not self._is_closing:
            if not self._turns:
                self._bell = loop.create_future()
                try:
                    await self._bell
                except asyncio.CancelledError:  # An env's late timer, which has missed its turn.
                    self._forget_cancellation()
                continue
            request, send = self._turns.popleft()
            self._is_in_turn = True
            replies = await fiber.call(partial(serve, request))
            self._is_in_turn = False
            for reply in replies:
                send(reply)
        self._forget_cancellation()
        await fiber.call(partial(self._runner.remove, env_id))
        fiber.end()

    def _forget_cancellation(self) -> None:
        if uncancel := getattr(self.task, "uncancel", None):  # Python 3.11 counts them.
            uncancel()


class Overlap:
    """Takes requests at any time, and sends their replies. Use it on the envs' loop."""

    def __init__(self, runner: EnvRunner, send: Send, board: _core.TurnBoard | None = None) -> None:
        self._runner, self._send, self._board = runner, send, board
        self._seats: dict[int, _Seat] = {}
        # Done if the shard cannot go on. An env's own errors are in the replies.
        self.broken: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()

    def take(self, request: bytes) -> None:
        parts = _core.split_request(request)
        if request[0] in (_ADVANCE, _CALL):
            whole = _WholeReply(len(parts), self._send)
            for position, (env_id, part) in enumerate(parts):
                self._seat(env_id).add(part, partial(whole.add, position))
        else:
            for env_id, part in parts:
                self._seat(env_id).add(part, self._send)

    def _seat(self, env_id: int) -> _Seat:
        seat = self._seats.get(env_id)
        if seat is None:
            seat = self._seats[env_id] = _Seat(env_id, self._runner, self._board)
            seat.task.add_done_callback(self._note_end)
        return seat

    def _note_end(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self.broken.done():
            self.broken.set_result(error)

    async def close(self) -> None:
        """Cancels the turns in flight, drops the others, and closes all envs at once."""
        self._runner.notices.clear()
        seats = [self._seat(env_id) for env_id in {*self._runner.envs, *self._seats}]
        for seat in seats:
            seat.close()
        await asyncio.gather(*(seat.task for seat in seats), return_exceptions=True)


async def serve(runner: EnvRunner, channel: _core.Channel) -> None:
    """Answers requests until the caller hangs up, and then closes the envs."""
    loop = asyncio.get_running_loop()
    overlap = Overlap(runner, channel.send, _core.TurnBoard(runner.stepper, channel))
    hung_up = loop.create_future()
    descriptor = channel.begin_sleep()

    def listen(is_readable: bool) -> None:
        if not channel.end_sleep(is_readable):
            loop.remove_reader(descriptor)
            hung_up.set_result(None)
            return
        channel.begin_sleep()
        while (request := channel.receive()) is not None:
            overlap.take(request)
            channel.begin_sleep()

    loop.add_reader(descriptor, listen, True)
    try:
        listen(False)
        await asyncio.wait([hung_up, overlap.broken], return_when=asyncio.FIRST_COMPLETED)
    finally:
        loop.remove_reader(descriptor)
    if overlap.broken.done():
        raise overlap.broken.result()
    await overlap.close()
