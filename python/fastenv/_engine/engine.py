"""The order of calls on a batch, and what is left after one fails or is interrupted."""

from __future__ import annotations

import atexit
import contextlib
import enum
import multiprocessing
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from gymnasium.error import (
    AlreadyPendingCallError,
    NoAsyncCallError,
    ResetNeeded,
)

from fastenv._backends.base import SLICE_SECONDS, Call, Fault, raise_first
from fastenv._common.errors import WorkerError, closed_error, foreign_error, summary_of
from fastenv._common.limits import CLOSE_SECONDS
from fastenv._common.options import SECONDS, Options
from fastenv._core import BusyError
from fastenv._engine.episodes import Episodes
from fastenv._engine.resets import Commands, Resets
from fastenv._engine.scheduler import Scheduler
from fastenv._engine.setup import ApiConfig, build_envs, checked_factories, make_backend

Result = TypeVar("Result")

# What Driver.pending() returns, when it is not 0.
STEP, RESET, CALL = range(1, 4)
_NAMES = {STEP: "step", RESET: "reset", CALL: "call"}

_URGENT_CLOSE_SECONDS = 0.5


class Abandon(enum.IntEnum):
    """Which new requests may discard the pending one."""

    NONE = 0  # A split call, which its wait will finish.
    RESET = 1  # Its wait timed out.
    ANY = 2  # It was interrupted, or is blocking and so can only be found pending if it was.


BLOCKING, SPLIT = Abandon.ANY, Abandon.NONE

_open_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Engine:
    """A face makes each of its calls inside ``with engine.turn(...)``."""

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        options: Options,
        start_method: str | None,
        config: ApiConfig,
    ) -> None:
        self.env_fns = checked_factories(env_fns)
        self.count = len(self.env_fns)
        self.config = config
        self.has_deadlines = "env_timeout" in options
        self.backend = backend = make_backend(self.env_fns, options, start_method, config)
        self.driver = backend.driver
        self.ledger = backend.driver.ledger
        self._owner = os.getpid()
        _open_engines.add(self)
        with self.closing_on_error():
            built = build_envs(backend, config)
        self.descriptions, self.observation_space, self.layout, self._actions = built
        self.action_space = built.descriptions[0].action_space
        self.rows = backend.rows
        self.episodes = Episodes(self.driver, self.rows, options)
        self.resets = Resets(backend, self.layout, self.episodes, options)
        self.scheduler = Scheduler(
            backend,
            self.episodes,
            self.resets,
            config.autoreset,
            skips_finished=config.skips_finished,
        )
        self._recovery = self.scheduler.recovery
        self._reset_reason: str | None = "it has not been reset yet"
        self._steps_directly = False
        self._abandon_by = Abandon.NONE
        # A lock, because `with` releases one wherever Ctrl-C falls. Nothing ever waits for it.
        self._turn = threading.Lock()
        self._hooks_thread: int | None = None  # Set between rounds, when hooks and schedules run.
        self._call: Call | None = None

    def turn(self, name: str) -> AbstractContextManager[object]:
        """Refuses to start inside another call, as from a thread, a hook or a signal handler."""
        if not self._turn.locked():
            self._hooks_thread = None  # Ctrl-C may have left it set.
            return self._turn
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

    # Steps and resets

    def start_step(self, actions: Any, abandon_by: Abandon) -> None:
        if self._steps_directly and self.driver.try_step(actions):
            self._abandon_by = abandon_by
            return
        self.ensure_idle("step")
        self.require_reset_done("step")
        if not self.driver.is_action_array(actions):
            actions = self._actions.split(actions)
        orders = self._planned(self.scheduler.step_orders)
        self._abandon_by = abandon_by
        self.driver.step(actions, orders)

    def start_reset(
        self,
        keywords: Mapping[int, Mapping[str, Any]],
        abandon_by: Abandon,
        *,
        abandons: bool = False,
    ) -> None:
        """Resets the envs in ``keywords``. With ``abandons``, whatever is pending is discarded."""
        self.ensure_idle("reset", Abandon.NONE if abandons else Abandon.RESET)
        if len(keywords) < self.count:
            self.require_reset_done("reset only some envs")
        self.episodes.clear_variables(keywords)
        self.start_orders(lambda: self.scheduler.reset_orders(keywords), abandon_by)

    def start_orders(self, plan: Callable[[], Commands], abandon_by: Abandon) -> None:
        if self._recovery is not None:
            self.set_reset_reason("its last reset did not start")  # Planning may replace envs.
        orders = self._planned(plan)
        self._abandon_by = abandon_by
        self.driver.reset(orders)
        self.set_reset_reason(None)

    def _planned(self, plan: Callable[[], Result]) -> Result:
        self._abandon_by = Abandon.ANY  # For the calls that planning makes.
        try:
            self._hooks_thread = threading.get_ident()
            return plan()
        finally:
            self._hooks_thread = None

    def finish(
        self, kind: int, collect: Callable[[], Result], timeout: float | None = None
    ) -> Result:
        driver = self.driver
        if driver.pending() != kind or self._reset_reason:
            self._refuse_wait(kind)
        if timeout is not None:
            SECONDS.check("timeout", timeout)
        try:
            if timeout is not None or driver.wait(SLICE_SECONDS) or self._recovery:
                self._complete(timeout)
            return collect()
        except BaseException as error:
            self._after_exception(error)
            raise

    def _complete(self, timeout: float | None) -> None:
        while True:
            losses = self.backend.wait(timeout)
            self._hooks_thread = threading.get_ident()
            if orders := self.scheduler.next_orders(losses):
                self.driver.amend(orders)
            self._hooks_thread = None
            if not orders:
                return

    def _after_exception(self, error: BaseException) -> None:
        """A wait on workers can be resumed. Anything else has lost the batch's results."""
        was_between_rounds, self._hooks_thread = self._hooks_thread is not None, None
        if self.backend.is_closed:
            if isinstance(error, Exception):
                self.require_open()
            return
        was_waiting = self.driver.is_busy() or not isinstance(error, Exception)
        is_local = self.backend.works_in_waits
        timed_out = type(error) is multiprocessing.TimeoutError and self.driver.is_busy()
        self._abandon_by = Abandon.RESET if timed_out and not was_between_rounds else Abandon.ANY
        if is_local:
            self._call = None  # It was cut short, and will not go on by itself.
        if self.backend.fatal_error is not None:
            self.set_reset_reason("it has lost a worker")
        elif self.driver.open_batch() and (was_between_rounds or is_local or not was_waiting):
            self.episodes.recorded.clear()
            self.set_reset_reason(
                f"its last {_NAMES[self.driver.open_batch()]} ended in {summary_of(error):.200}"
            )

    def note_interruption(self) -> None:
        self._abandon_by = Abandon.ANY

    def set_reset_reason(self, reason: str | None) -> None:
        self._reset_reason = reason
        self._steps_directly = reason is None and not self.scheduler.plans_steps

    # Calls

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
        assert call is not None
        if timeout is not None:
            SECONDS.check("timeout", timeout)
        try:
            is_plain = timeout is None and not self.driver.wait(SLICE_SECONDS)
            losses = [] if is_plain else self.backend.wait(timeout)
            self._call = None
            results, faults = self.backend.collect_call()
            if losses:
                self._repeat_for_lost(call, losses, results)
        except BaseException as error:
            if self._hooks_thread is None:
                self._after_exception(error)
            raise
        if self._recovery is not None:
            self._pass_on(call, {each for fault in faults for each in fault.env_ids})
        raise_first(faults)
        return results if call.rows is None else self.rows.by_row(call, call.rows, results)

    def _pass_on(self, call: Call, refused_by: set[int]) -> None:
        """A setter must also reach the envs that will take these ones' places."""
        assert self._recovery is not None
        self._recovery.note_call(call, refused_by)
        if self.resets.spares is not None:
            self._abandon_by = Abandon.ANY
            self.resets.spares.set_twins(call, refused_by)

    def _repeat_for_lost(self, call: Call, losses: list[Fault], results: list[Any]) -> None:
        assert self._recovery is not None
        self._recovery.repair(losses)
        lost = {env_id for loss in losses for env_id in loss.env_ids}
        positions = [at for at, env_id in enumerate(call.env_ids) if env_id in lost]
        for position, result in zip(positions, self.call(call.only(positions)), strict=True):
            results[position] = result

    def call(self, call: Call) -> list[Any]:
        self.start_call(call, Abandon.ANY)
        return self.finish_call()

    # Call order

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

    def require_reset_done(self, action: str) -> None:
        if self._reset_reason is not None:
            raise ResetNeeded(
                f"the batch cannot {action} because {self._reset_reason}; "
                "call reset() for all envs first"
            )

    def _refuse_wait(self, kind: int) -> None:
        self._require_usable()
        name = _NAMES[kind]
        if kind != CALL and self._reset_reason and self.driver.open_batch() == kind:
            self.require_reset_done(f"finish its {name}")
        raise NoAsyncCallError(
            f"{name}_wait() has nothing to wait for; call {name}_async() first", name
        )

    def ensure_idle(self, name: str, needs: Abandon = Abandon.ANY) -> None:
        """Raises unless a new request can start, first discarding one that was abandoned."""
        self._require_usable()
        if pending := self.driver.pending():
            if self._abandon_by < needs:
                raise AlreadyPendingCallError(
                    f"cannot start a {name} while a {_NAMES[pending]} is pending; "
                    f"call {_NAMES[pending]}_wait() first",
                    _NAMES[pending],
                )
            self._abandon()
        if self._recovery is not None:
            self._planned(self._recovery.mend)

    def _abandon(self) -> None:
        """Lets what is pending run to its end, with its episodes counted, and drops the results."""
        while pending := self.driver.pending():
            if pending == CALL or self._reset_reason:
                # A worker that is lost here is found again by the next request.
                self.backend.wait(None)
                self.driver.drop()
            else:
                self.finish(pending, self.driver.drop)
        self._call = None
        self.episodes.recorded.clear()

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # Workers that are still building would only delay the news.
            is_urgent = self.driver.is_busy() or not isinstance(error, Exception)
            self.close(_URGENT_CLOSE_SECONDS if is_urgent else None, warns=False)
            raise

    def close(self, timeout: float | None, *, warns: bool = True) -> None:
        SECONDS.check("timeout", timeout)
        self._steps_directly = False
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
