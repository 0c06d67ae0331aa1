"""What the asyncio classes share: opening, queueing requests for a blocking batch, and closing."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError

from fastenv._backends.base import SLICE_SECONDS
from fastenv._common.errors import closed_error, foreign_error
from fastenv._common.limits import CLOSE_SECONDS
from fastenv._common.options import SECONDS
from fastenv._engine.polling import Poller, Status
from fastenv.aio._blocking_thread import BlockingThread, Outcome, outcome_of, unpacked
from fastenv.aio._watch import Watch

if TYPE_CHECKING:
    from typing_extensions import Self


class _Closable(Protocol):
    def close(self, *, timeout: float | None) -> None: ...


Blocking = TypeVar("Blocking", bound=_Closable)
Result = TypeVar("Result")
Work = Callable[[], Awaitable[Any]]

logger = logging.getLogger("fastenv")


@dataclass
class _Unclaimed:
    """A request whose outcome nobody has had yet."""

    name: str
    job: asyncio.Task[Outcome]
    wait: asyncio.Future[Outcome]
    was_left: bool = False

    @property
    def is_dropped(self) -> bool:
        """True from the moment of ``task.cancel()``, which the task itself learns of later."""
        return (self.was_left or self.wait.cancelled()) and not self.job.cancelled()


class AsyncBase(Generic[Blocking]):
    """Each request is a job: a task that no user's task can cancel, run in the order of asking."""

    def __init__(self, create: Callable[[BlockingThread], Blocking]) -> None:
        self._blocking_thread = BlockingThread()
        self._watch = Watch()
        self._create = partial(create, self._blocking_thread)
        self._opened: Blocking | None = None
        self._jobs: list[asyncio.Task[Outcome]] = []
        self._is_working = False  # Whether a job has the engine.
        self._claims: dict[asyncio.Task[Outcome], _Unclaimed] = {}
        self._closing: asyncio.Future[Outcome] | None = None
        self._owner = os.getpid()

    @property
    def _blocking(self) -> Blocking:
        if self._opened is None:
            raise AttributeError(
                f"the {type(self).__name__} is not open yet; await it, or use `async with`"
            )
        return self._opened

    def _poller(self) -> Poller:
        raise NotImplementedError

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self._require_open()
        if self._opened is None:
            try:
                unpacked(await asyncio.shield(self._begin(partial(asyncio.sleep, 0))))
            except BaseException:
                self._start_closing(None)  # Nobody will get it, to close it.
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    # Jobs

    def _begin(self, work: Work) -> asyncio.Task[Outcome]:
        self._require_open()
        before = self._jobs[-1] if self._jobs else None
        job = asyncio.create_task(self._job(work, before))
        self._jobs.append(job)
        job.add_done_callback(self._end)
        self._watch.wake()
        return job

    async def _job(self, work: Work, before: asyncio.Task[Outcome] | None) -> Outcome:
        try:
            if before is not None and not before.done():
                await asyncio.wait([before])
            self._require_open()
            self._is_working = True
            if self._opened is None:
                await self._blocking_thread.run(self._open)
                self._require_open()
            return await work(), None
        except asyncio.CancelledError:  # The loop is being shut down.
            if self._opened is not None:
                self._poller().note_interruption()
            raise
        except BaseException as error:
            return None, error
        finally:
            self._is_working = False

    def _open(self) -> None:
        self._opened = self._create()

    def _end(self, job: asyncio.Task[Outcome]) -> None:
        self._jobs.remove(job)
        self._watch.wake()

    def _require_open(self) -> None:
        if self._closing is not None:
            raise closed_error()
        if self._owner != os.getpid():
            raise foreign_error()

    def _refuse_in_hook(self, name: str) -> None:
        if self._blocking_thread.is_in_hook():
            raise AlreadyPendingCallError(
                f"a hook or a schedule cannot await a {name} on the batch that is waiting for it; "
                "have another task do that",
                name,
            )

    async def _ask(self, name: str, work: Work) -> Any:
        """If this is cancelled, ``_resume`` has the outcome."""
        self._refuse_in_hook(name)
        due = [each.name for each in self._claims.values() if each.is_dropped]
        if name == "step" and (due := [own for own in due if own != "call"]):
            raise AlreadyPendingCallError(
                f"the wait for a {due[0]} was cancelled; await {due[0]}_wait() for its results, "
                "or reset() to drop them",
                due[0],
            )
        job = self._begin(work)
        if name != "step":
            # A call takes the place of earlier calls, and a reset that of steps and resets.
            self._claims = {
                each: claim
                for each, claim in self._claims.items()
                if (claim.name == "call") != (name == "call")
            }
        return await self._claim(name, job)

    async def _resume(self, name: str) -> Any:
        self._refuse_in_hook(name)
        for _ in range(2):
            for claim in self._claims.values():
                if claim.name == name and claim.is_dropped:
                    return await self._claim(name, claim.job)
            # A task that was cancelled just as its outcome came has to run to say so.
            await asyncio.sleep(0)
        raise NoAsyncCallError(
            f"{name}_wait() has nothing to wait for: it continues a cancelled {name}()", name
        )

    async def _claim(self, name: str, job: asyncio.Task[Outcome]) -> Any:
        claim = self._claims[job] = _Unclaimed(name, job, asyncio.shield(job))
        try:
            outcome = await claim.wait
        except asyncio.CancelledError:
            claim.was_left = True
            raise
        self._claims.pop(job, None)
        return unpacked(outcome)

    async def _call(self, function: Callable[[], Result]) -> Result:
        work = partial(self._blocking_thread.run, function)
        if self._blocking_thread.is_in_hook():
            return await work()
        return await self._ask("call", work)  # type: ignore[no-any-return]

    async def call_wait(self) -> Any:
        """The outcome of the last call, if its wait was cancelled."""
        return await self._resume("call")

    # Inside jobs

    async def _round(self, start: Callable[[], None], finish: Callable[[], Result]) -> Result:
        """The two halves of a blocking batch's split call, with the wait between them awaited."""
        if is_plain := not self._poller().submit_may_block():
            start()
        else:
            await self._blocking_thread.run(start)
        if await self._await_replies() and is_plain:
            return unpacked(outcome_of(finish))  # type: ignore[no-any-return]
        return await self._blocking_thread.run(finish)

    async def _await_replies(self) -> bool:
        """Returns whether all have come, and need no attention."""
        self._require_open()
        poller, loop = self._poller(), asyncio.get_running_loop()
        # From then on the blocking wait takes over, since it keeps the deadlines.
        until = loop.time() + SLICE_SECONDS if poller.has_deadlines else None
        while (status := poller.poll()) is Status.WAITING and not (until and loop.time() >= until):
            if descriptors := poller.descriptors():
                await self._watch.sleep(descriptors, until)
                self._require_open()
        return status is Status.READY

    # The end

    async def close(self, timeout: float | None = None) -> None:
        """Closes each env once, and ends other tasks' waits. Problems are logged, never raised."""
        if self._owner != os.getpid():
            return
        closing = self._start_closing(timeout)
        if not closing.done() and closing.get_loop() is asyncio.get_running_loop():
            await asyncio.wait([closing])

    def _start_closing(self, timeout: float | None) -> asyncio.Future[Outcome]:
        """It needs no task, which a program that is shutting down would cancel."""
        if timeout is not None and not SECONDS.accepts(timeout):
            logger.warning("close(timeout=%r) is not valid: give %s", timeout, SECONDS.wanted)
            timeout = None
        if self._closing is not None:
            return self._closing
        self._watch.wake()
        own, close = self._blocking_thread, partial(self._close, timeout)
        if self._opened is not None and not self._poller().runs_in_waits:
            other = BlockingThread()  # Ours may be in a wait that only closing ends.
            with contextlib.suppress(RuntimeError):  # No more threads can be started.
                self._closing = other.start(close)
            other.end()
        if self._closing is None:
            # It has to follow the construction, or the step, that the thread is in.
            self._closing = own.start(close)
            if timeout is not None or self._is_working:
                limit = CLOSE_SECONDS if timeout is None else timeout
                timer = asyncio.get_running_loop().call_later(limit, self._give_up, limit)
                self._closing.add_done_callback(lambda _: timer.cancel())
        own.end()
        self._closing.add_done_callback(lambda _: own.end_waits())
        return self._closing

    def _give_up(self, timeout: float) -> None:
        logger.warning("the envs were still busy after %g s, and will close later", timeout)
        self._blocking_thread.end_waits()

    def _close(self, timeout: float | None) -> None:
        try:
            if self._opened is not None:
                self._opened.close(timeout=timeout)
        except BaseException as error:
            logger.warning("closing a batch went wrong", exc_info=error)
