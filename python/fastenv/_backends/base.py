"""A batch's shards behind one driver: building envs, calling them, waiting and closing."""

from __future__ import annotations

import copy
import enum
import multiprocessing
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import fastenv._core as _core
from fastenv._backends.rows import Rows
from fastenv._common.errors import add_note, name_envs
from fastenv._spaces.infos import merge_column
from fastenv._spaces.layout import Layout
from fastenv._worker.failure import Failure
from fastenv._worker.recipe import Description

Arguments = tuple[Any, ...] | list[tuple[Any, ...]]

# A wait returns to Python this often, to look at deadlines and at what other threads did.
SLICE_SECONDS = 0.05


class Feature(enum.Flag):
    """What a backend may be able to do. ``selection.py`` refuses requests for the rest."""

    PYTHON_ENVS = enum.auto()  # Transforms, given spaces and restarts.
    POOL = enum.auto()
    WORKERS = enum.auto()  # Deadlines, spares, recycling and environment variables.
    FORK = enum.auto()


class Rules(NamedTuple):
    """What the driver is made from."""

    driver_class: type[_core.Driver]  # The base class only makes calls, to hosted objects.
    autoreset: _core.Autoreset
    max_episode_steps: int = 0
    max_busy: int = 0


class Call(NamedTuple):
    """An ``EnvRunner`` method, with one tuple of arguments for all envs or a list of them."""

    method: str
    env_ids: Sequence[int]
    arguments: Arguments
    name: str  # For messages.
    shards: Sequence[int] | None = None  # Where to find each env, if not where it is assigned.
    rows: Sequence[int] | None = None  # The rows of these games that each want a result.

    def arguments_at(self, position: int) -> tuple[Any, ...]:
        return self.arguments[position] if isinstance(self.arguments, list) else self.arguments

    def only(self, positions: list[int]) -> Call:
        return self._replace(
            env_ids=[self.env_ids[position] for position in positions],
            arguments=[self.arguments_at(position) for position in positions],
            shards=self.shards and [self.shards[position] for position in positions],
            rows=None,
        )


class Build(NamedTuple):
    """What the global random streams of a rebuilt env's factory derive from."""

    rebuilds: int = 0
    script_seeds: tuple[int, ...] | None = None  # If not this batch's own.


class Fault(NamedTuple):
    env_ids: Sequence[int]
    error: BaseException


class Backend(ABC):
    """The engine's interface to wherever the envs run. Only ``close`` is thread safe."""

    supports: ClassVar[Feature]
    rows: Rows  # Known once the envs have been built.
    runs_in_waits = False  # Whether the envs run on the thread that waits for them.
    script_seeds: tuple[int, ...] | None = None  # If envs have global streams of their own.
    is_foreign = False  # Whether this is a forked child's copy.

    def __init__(self, count: int, rules: Rules, codec: _core.Codec) -> None:
        self.count = count
        self.driver = rules.driver_class(count, *rules[1:], codec, merge_column)
        self.call_name = "a call"
        self.is_closed = False
        self.is_released = False
        self.restarts = False
        self.fatal_error: BaseException | None = None
        self._attachment: tuple[Any, ...] = ()
        self._warned_of: set[str] = set()

    @abstractmethod
    def start(self) -> None:
        """Starts the shards, with no envs yet. ``close`` cleans up after a failure here."""

    @abstractmethod
    def build_call(self, env_ids: Sequence[int], builds: Sequence[Build]) -> Call: ...

    @abstractmethod
    def _share_observations(self, layout: Layout) -> _core.Observations: ...

    @abstractmethod
    def _close_shards(self, timeout: float | None) -> bool: ...

    def worker_pids(self) -> list[int]:
        return []

    def local_envs(self) -> dict[int, Any] | None:
        """The envs by id, if they are in this process."""
        return None

    def for_every_copy(self, call: Call) -> Call:
        """A call to all envs, extended to their spares."""
        return call

    def build_all(self) -> list[Description]:
        """Builds each env for the first time, and then each spare."""
        return self.call(self.build_call(range(self.count), [Build()] * self.count))

    def placement(self) -> list[dict[str, Any]]:
        """For each env, the number of its worker and why it is there."""
        reason = "it runs in the main process"
        return [{"worker": None, "reason": reason} for _ in range(self.count)]

    def _dead_workers(self) -> list[Fault]:
        """The workers that this round has lost so far."""
        return []

    def _enforce_deadlines(self) -> None:
        return

    def attach(
        self,
        layout: Layout,
        mapping: type[dict[Any, Any]],
        action_shape: tuple[int, ...] | None,
        *,
        allows_lossy_casts: bool,
    ) -> None:
        assemble = None if layout.is_one_array else partial(layout.batch, mapping=mapping)
        first_rows = self.rows.firsts if self.rows.are_grouped else None
        if first_rows is not None:
            self.driver.assign_rows(first_rows, self.rows.has_blocks)
        self.driver.attach(self._share_observations(layout), assemble, action_shape)
        self._attachment = (layout.leaves, self.rows.count, allows_lossy_casts, first_rows)
        self._attachment += (self.rows.has_blocks,)
        self.call(self.for_every_copy(self.attach_call(range(self.count))))

    def attach_call(self, env_ids: Sequence[int]) -> Call:
        return Call("attach", env_ids, self._attachment, "construction")

    def wait(self, timeout: float | None) -> list[Fault]:
        """Waits until no shard is busy. Returns the dead workers if they restart, or raises."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            left = SLICE_SECONDS if deadline is None else deadline - time.monotonic()
            self.driver.wait(min(max(left, 0.0), SLICE_SECONDS))
            is_over = not self.driver.is_busy()
            dead_workers = self.find_dead_workers()
            if is_over:
                return dead_workers
            if left <= 0 and self.driver.is_busy():
                raise multiprocessing.TimeoutError(
                    f"the envs did not answer within {timeout} s; "
                    "wait again, or close the batch (env_timeout= ends envs that are stuck)"
                )

    def find_dead_workers(self) -> list[Fault]:
        """Ends the workers that are overdue, and then treats dead ones as ``wait`` does."""
        self._enforce_deadlines()
        dead = self._dead_workers()
        if dead and not self.restarts:
            # A copy, as a traceback kept here would keep a dropped batch alive.
            self.fatal_error = copy.copy(dead[0].error)
            raise_first(dead)
        return dead

    def start_call(self, call: Call) -> None:
        self.call_name = call.name
        self.driver.call(call.method, call.env_ids, call.arguments, call.shards)

    def collect_call(self) -> tuple[list[Any], list[Fault]]:
        results, failures, warned = self.driver.collect_call()
        return results, self._report(failures, warned) if failures or warned else []

    def call(self, call: Call) -> list[Any]:
        """Makes a call, and raises at any fault."""
        self.start_call(call)
        self.wait(None)
        results, faults = self.collect_call()
        raise_first(faults)
        return results

    def take_faults(self) -> list[Fault]:
        """What envs have raised in steps and resets since the last time."""
        return self._report(*self.driver.take_errors())

    def _report(self, failures: list[Failure], warned: list[tuple[int, str]]) -> list[Fault]:
        for env_id, message in warned:
            if message not in self._warned_of:
                self._warned_of.add(message)
                warnings.warn(f"{message} [env {env_id}]", RuntimeWarning, stacklevel=2)
        failures.sort(key=lambda failure: failure.env_id)
        return [Fault([each.env_id], each.exception(self.call_name)) for each in failures]

    def close(self, timeout: float | None) -> bool:
        """Returns whether every env had the time to close. It can be resumed after Ctrl-C."""
        if self.is_released:
            return True
        self.is_closed = True
        had_time = self._close_shards(timeout)
        self.is_released = True
        return had_time

    def close_implicitly(self) -> None:
        """For a batch that is dropped, or left open at exit. Ctrl-C has said not to wait again."""
        self.close(0.0 if self.is_closed else None)


def raise_first(faults: list[Fault]) -> None:
    if not faults:
        return
    first, *others = faults
    if others:
        failed = name_envs(env_id for fault in others for env_id in fault.env_ids)
        add_note(first.error, f"The same call also failed for {failed}.")
    raise first.error
