"""The order of requests to a backend, calls to its envs, and closing."""

from __future__ import annotations

import atexit
import contextlib
import enum
import multiprocessing
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NoReturn, TypeVar

from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError

from fastenv._backends.base import SLICE_SECONDS, Backend, Call, Fault, raise_first
from fastenv._common.errors import WorkerError, closed_error, foreign_error, summary_of
from fastenv._common.limits import CLOSE_SECONDS
from fastenv._common.options import SECONDS, Options
from fastenv._core import BusyError
from fastenv._engine.polling import Status

Result = TypeVar("Result")

# What Driver.pending() returns, when it is not 0.
STEP, RESET, CALL = range(1, 4)
REQUEST_NAMES = {STEP: "step", RESET: "reset", CALL: "call"}

_URGENT_CLOSE_SECONDS = 0.5


class Abandon(enum.IntEnum):
    """Which new requests may discard the pending one."""

    NONE = 0  # A split call, which its wait will finish.
    RESET = 1  # Its wait timed out.
    ANY = 2  # It was interrupted, or is blocking and so can only be found pending if it was.


BLOCKING, SPLIT = Abandon.ANY, Abandon.NONE

_open_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Engine:
    """Enough for hosted objects; ``BatchEngine`` adds envs' episodes. It is a ``Poller``.

    An API class makes each of its calls inside ``with engine.exclusive(...)``.
    """

    def __init__(self, backend: Backend, options: Options) -> None:
        self.backend = backend
        self.driver = backend.driver
        self.count = backend.count
        self.has_deadlines = "env_timeout" in options
        self._abandon_by = Abandon.NONE
        # A lock, because `with` releases one wherever Ctrl-C falls. Nothing ever waits for it.
        self._in_use = threading.Lock()
        self._hooks_thread: int | None = None  # Set between rounds, when hooks and schedules run.
        self._call: Call | None = None
        self._owner = os.getpid()
        _open_engines.add(self)

    def exclusive(self, name: str) -> AbstractContextManager[object]:
        """Refuses to start inside another call, as from a thread, a hook or a signal handler."""
        if not self._in_use.locked():
            self._hooks_thread = None  # Ctrl-C may have left it set.
            return self._in_use
        self.require_open()
        if self._hooks_thread != threading.get_ident():
            raise BusyError(
                f"cannot start a {name}: the batch is in the middle of another call; use it from "
                "one thread at a time, and have a signal handler only set a flag"
            )
        if name != "call":
            raise AlreadyPendingCallError(
                f"a hook or a schedule cannot start a {name} on the batch that is calling it; "
                "do that once step() has returned",
                "step",
            )
        return contextlib.nullcontext()

    def _between_rounds(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Runs work during which hooks and schedules may make calls to the envs."""
        self._abandon_by = Abandon.ANY
        try:
            self._hooks_thread = threading.get_ident()
            return work(*arguments)
        except Exception:
            self.require_open()  # Another thread may have closed the batch under the work.
            raise
        finally:
            self._hooks_thread = None

    # Polling

    @property
    def runs_in_waits(self) -> bool:
        return self.backend.runs_in_waits

    def submit_may_block(self) -> bool:
        return self.runs_in_waits or bool(self.driver.pending())

    def poll(self) -> Status:
        if self.runs_in_waits:
            return Status.NEEDS_ATTENTION
        if not self.driver.wait(0):
            return Status.READY
        is_waiting = self.driver.is_busy() and not self.driver.lost_shards()
        return Status.WAITING if is_waiting else Status.NEEDS_ATTENTION

    def descriptors(self) -> list[int]:
        return self.driver.descriptors_to_await()

    def note_interruption(self) -> None:
        self._abandon_by = Abandon.ANY

    # Calls

    def call(self, call: Call) -> list[Any]:
        self.start_call(call, BLOCKING)
        return self.finish_call()

    def start_call(self, call: Call, abandon_by: Abandon) -> None:
        if self._hooks_thread is None:
            self.ensure_idle("call")
            self._abandon_by = abandon_by
        self._call = call
        self.backend.start_call(call)

    def finish_call(self, timeout: float | None = None) -> list[Any]:
        call = self._call
        if call is None or self.driver.pending() != CALL or self.backend.fatal_error:
            self._refuse_wait(CALL)
        if timeout is not None:
            SECONDS.check("timeout", timeout)
        try:
            is_plain = timeout is None and not self.driver.wait(SLICE_SECONDS)
            dead_workers = [] if is_plain else self.backend.wait(timeout)
            self._call = None
            results, faults = self.backend.collect_call()
            self._after_call(call, results, faults, dead_workers)
        except BaseException as error:
            if self._hooks_thread is None:
                self._after_exception(error)
            raise
        raise_first(faults)
        return results if call.rows is None else self.backend.rows.by_row(call, call.rows, results)

    def _after_call(
        self, call: Call, results: list[Any], faults: list[Fault], dead_workers: list[Fault]
    ) -> None:
        """For an engine that replaces envs."""

    def _after_exception(self, error: BaseException) -> None:
        """Decides which requests may follow a wait that raised. A wait on workers can resume."""
        if self.backend.is_closed and isinstance(error, Exception):
            self.require_open()
        timed_out = type(error) is multiprocessing.TimeoutError and self.driver.is_busy()
        self._abandon_by = Abandon.RESET if timed_out else Abandon.ANY
        if self.runs_in_waits:
            self._call = None  # It was cut short, and will not go on by itself.

    # The order of requests

    def require_open(self) -> None:
        if self.backend.is_closed:
            raise foreign_error() if self.backend.is_foreign else closed_error()

    def _require_usable(self) -> None:
        self.require_open()
        if (error := self.backend.fatal_error) is not None:
            raise WorkerError(
                "the batch has lost a worker; close it and create a new one. "
                f"The cause was {summary_of(error)}",
                **{name: value for name, value in vars(error).items() if not name.startswith("_")},
            ) from error

    def _refuse_wait(self, kind: int) -> NoReturn:
        self._require_usable()
        name = REQUEST_NAMES[kind]
        raise NoAsyncCallError(
            f"{name}_wait() has nothing to wait for; call {name}_async() first", name
        )

    def ensure_idle(self, name: str, needs: Abandon = Abandon.ANY) -> None:
        """Raises unless a new request can start, first discarding one that was abandoned."""
        self._require_usable()
        if pending := self.driver.pending():
            if self._abandon_by < needs:
                raise AlreadyPendingCallError(
                    f"cannot start a {name} while a {REQUEST_NAMES[pending]} is pending; "
                    f"call {REQUEST_NAMES[pending]}_wait() first",
                    REQUEST_NAMES[pending],
                )
            self._abandon()

    def _abandon(self) -> None:
        """Lets what is pending run to its end, and drops the results."""
        if self.driver.pending() == CALL:
            self.backend.wait(None)  # The next request finds any dead worker again.
            self.driver.drop()
        self._call = None

    # Closing

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # Workers that are still building would only delay the error.
            is_urgent = self.driver.is_busy() or not isinstance(error, Exception)
            self.close(_URGENT_CLOSE_SECONDS if is_urgent else None, warns=False)
            raise

    def close(self, timeout: float | None, *, warns: bool = True) -> None:
        SECONDS.check("timeout", timeout)
        if not self.backend.close(timeout) and warns and timeout != 0:
            warnings.warn(
                f"some envs were still in a call {CLOSE_SECONDS:g} s after close(), so their "
                "workers were killed; wait for the call first, or pass close(timeout=...)"
                if timeout is None
                else f"some envs had not closed after {timeout:g} s, so their workers were "
                "killed; leave out timeout= to wait for them",
                RuntimeWarning,
                stacklevel=3,
            )

    def close_if_owned(self) -> None:
        """A forked child's copy must not close what its parent is using."""
        if getattr(self, "_owner", None) == os.getpid():
            self.backend.close_implicitly()

    def __del__(self) -> None:
        self.close_if_owned()


@atexit.register
def _close_all() -> None:
    for engine in list(_open_engines):
        engine.close_if_owned()
