"""Serving a shard that has async envs: each has its requests served by a task of its own."""

from __future__ import annotations

import asyncio
import struct
from collections import deque
from collections.abc import Callable
from functools import partial

import fastenv._core as _core
from fastenv._adapters.asyncio.fibers import Fiber
from fastenv._worker.runner import EnvRunner

# The first bytes of the requests that one reply answers as a whole. See cpp/ipc/protocol.hpp.
_ADVANCE, _CALL = 0, 1
_EFFORT = struct.Struct("ff")  # It ends each reply.

Send = Callable[[bytes], None]


class _WholeReply:
    """Joins the replies to the parts of a request, in its order."""

    def __init__(self, count: int, send: Send) -> None:
        self._records = [b""] * count
        self._effort = 0.0, 0.0
        self._missing = count
        self._send = send

    def add(self, position: int, reply: bytes) -> None:
        self._records[position] = reply[1 : -_EFFORT.size]
        self._effort = max(self._effort, _EFFORT.unpack(reply[-_EFFORT.size :]))  # They overlap.
        self._missing -= 1
        if self._missing == 0:
            self._send(reply[:1] + b"".join(self._records) + _EFFORT.pack(*self._effort))


class _EnvTask:
    """One env's requests, in order. They share a task, as a client may be bound to one."""

    def __init__(self, env_id: int, runner: EnvRunner, board: _core.TurnBoard | None) -> None:
        self._env_id, self._runner, self._board = env_id, runner, board
        self._requests: deque[tuple[bytes, Send]] = deque()
        self._wake_up: asyncio.Future[None] | None = None
        self._is_serving = self._is_closing = False
        self.task = asyncio.create_task(self._work(), name=f"env {env_id}")

    def add(self, request: bytes, send: Send) -> None:
        self._requests.append((request, send))
        self._wake()

    def close(self) -> None:
        self._is_closing = True
        if self._is_serving:
            self.task.cancel()
        self._wake()

    def _wake(self) -> None:
        if self._wake_up is not None and not self._wake_up.done():
            self._wake_up.set_result(None)

    async def _work(self) -> None:
        board, env_id, serve = self._board, self._env_id, self._runner.stepper.serve
        fiber = (
            Fiber(partial(board.resume, env_id), partial(board.pause, env_id)) if board else Fiber()
        )
        loop = asyncio.get_running_loop()
        while not self._is_closing:
            if not self._requests:
                self._wake_up = loop.create_future()
                try:
                    await self._wake_up
                except (
                    asyncio.CancelledError
                ):  # An env's late timer, from a request that has ended.
                    self._forget_cancellation()
                continue
            request, send = self._requests.popleft()
            self._is_serving = True
            replies = await fiber.call(partial(serve, request))
            self._is_serving = False
            for reply in replies:
                send(reply)
        self._forget_cancellation()
        await fiber.call(partial(self._runner.remove, env_id))
        fiber.end()

    def _forget_cancellation(self) -> None:
        if uncancel := getattr(self.task, "uncancel", None):  # Python 3.11 counts them.
            uncancel()


class ConcurrentServer:
    """Takes requests at any time, and sends their replies. Use it on the envs' loop."""

    def __init__(self, runner: EnvRunner, send: Send, board: _core.TurnBoard | None = None) -> None:
        self._runner, self._send, self._board = runner, send, board
        self._tasks: dict[int, _EnvTask] = {}
        # Done if the shard cannot go on. An env's own errors are in the replies.
        self.broken: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()

    def submit(self, request: bytes) -> None:
        parts = _core.split_request(request)
        if request[0] in (_ADVANCE, _CALL):
            whole = _WholeReply(len(parts), self._send)
            for position, (env_id, part) in enumerate(parts):
                self._task_of(env_id).add(part, partial(whole.add, position))
        else:
            for env_id, part in parts:
                self._task_of(env_id).add(part, self._send)

    def _task_of(self, env_id: int) -> _EnvTask:
        env_task = self._tasks.get(env_id)
        if env_task is None:
            env_task = self._tasks[env_id] = _EnvTask(env_id, self._runner, self._board)
            env_task.task.add_done_callback(self._note_end)
        return env_task

    def _note_end(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self.broken.done():
            self.broken.set_result(error)

    async def close(self) -> None:
        """Cancels the requests in progress, drops the others, and closes all envs at once."""
        self._runner.pending_warnings.clear()
        env_tasks = [self._task_of(env_id) for env_id in {*self._runner.envs, *self._tasks}]
        for env_task in env_tasks:
            env_task.close()
        await asyncio.gather(*(env_task.task for env_task in env_tasks), return_exceptions=True)


async def serve(runner: EnvRunner, channel: _core.Channel) -> None:
    """Answers requests until the main process hangs up, and then closes the envs."""
    loop = asyncio.get_running_loop()
    server = ConcurrentServer(runner, channel.send, _core.TurnBoard(runner.stepper, channel))
    hung_up = loop.create_future()
    descriptor = channel.begin_sleep()

    def listen(is_readable: bool) -> None:
        if not channel.end_sleep(is_readable):
            loop.remove_reader(descriptor)
            hung_up.set_result(None)
            return
        channel.begin_sleep()
        while (request := channel.receive()) is not None:
            server.submit(request)
            channel.begin_sleep()

    loop.add_reader(descriptor, listen, True)
    try:
        listen(False)
        await asyncio.wait([hung_up, server.broken], return_when=asyncio.FIRST_COMPLETED)
    finally:
        loop.remove_reader(descriptor)
    if server.broken.done():
        raise server.broken.result()
    await server.close()
