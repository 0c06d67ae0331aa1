"""The engine of ``Pool``: each env's results are collected as soon as it has answered."""

from __future__ import annotations

import enum
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

import fastenv._core as _core
from fastenv._backends.base import SLICE_SECONDS, Fault, raise_first
from fastenv._common.batch import Batch
from fastenv._common.errors import WaitTimeoutError, name_envs, summary_of
from fastenv._common.interrupts import interrupts_deferred
from fastenv._common.options import Options
from fastenv._core import Autoreset
from fastenv._engine.batch_engine import BatchEngine
from fastenv._engine.episodes import add_episode_infos
from fastenv._engine.polling import Status
from fastenv._engine.record import Keywords, Phase
from fastenv._engine.scheduler import Event
from fastenv._engine.setup import ApiConfig
from fastenv._spaces.actions import Actions


class _State(enum.IntEnum):
    """As in cpp/batch/roster.hpp."""

    IDLE = 0
    BUSY = 1
    HELD = 2
    READY = 3


class PoolEngine(BatchEngine):
    """The driver hands out filled rows by itself. It holds back any other env until the scheduler
    has given it a command that fills its rows, or it has been stopped. It is a ``PoolPoller``."""

    driver_class = _core.PoolDriver
    driver: _core.PoolDriver

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        options: Options,
        start_method: str | None,
        config: ApiConfig,
    ) -> None:
        super().__init__(env_fns, options, start_method, config)
        self._stop(list(range(self.count)), "it has not been started yet")

    # Sending

    def try_send(self, actions: Any, env_ids: Any) -> bool:
        is_plain = not (self.records.not_running or self._plans_steps or self.backend.fatal_error)
        return is_plain and self.driver.try_send(actions, env_ids)

    def send(self, actions: Any, rows: list[int]) -> None:
        self.ensure_idle("send")
        env_ids = list(self.rows.whole_owners(rows, "send"))
        self._require_steppable(env_ids)
        is_in_order = not self.rows.has_games or rows == self.rows.of_all(env_ids)
        if not (is_in_order and self.driver.fits_actions(actions, len(rows))):
            by_rows = self.config.takes_action_rows
            actions = Actions(self.action_space, len(rows), by_row=by_rows).split(actions, rows)
        if not is_in_order:
            by_row = dict(zip(rows, actions, strict=True))
            actions = [by_row[row] for row in self.rows.of_all(env_ids)]
        commands = {}
        with self.resets.until_sent():
            if self._plans_steps:
                commands = self._between_rounds(self.scheduler.plan, Event.STEP, set(env_ids))
            self.scheduler.send(self.driver.send, actions, env_ids, commands=commands)

    def _require_steppable(self, env_ids: list[int]) -> None:
        states = self.driver.states().tolist()
        if busy := [env_id for env_id in env_ids if states[env_id] != _State.IDLE]:
            raise ValueError(
                f"cannot send to {name_envs(busy)}: the last results have not been received; "
                "send only to the env_ids that recv() returned, and once for each"
            )
        for env_id in sorted(self.records.not_running.intersection(env_ids)):
            if (record := self.records[env_id]).phase is Phase.STOPPED:
                raise ResetNeeded(
                    f"env {env_id} cannot step because {record.stop_reason}; "
                    f"call reset({list(self.rows.of(env_id))}) or start(), and then recv()"
                )
        if self.config.autoreset is Autoreset.DISABLED:
            finished = self.driver.env_ledger.finished()
            if over := [env_id for env_id in env_ids if finished[env_id]]:
                raise ResetNeeded(
                    f"{name_envs(over)} finished, and autoreset is disabled; "
                    "give the finished ids to reset() in place of send()"
                )

    def reset(self, keywords: Mapping[int, Keywords]) -> None:
        """Resets these envs, each as soon as it is free, and drops their unreceived results."""
        self.ensure_idle("reset")
        self._between_rounds(self._reset, keywords)

    def _reset(self, keywords: Mapping[int, Keywords]) -> None:
        if self.driver.has_events():
            self._take_events([])
        for env_id, own in keywords.items():
            self.records[env_id].queued_reset = own
        self.driver.discard(list(keywords))
        states = self.driver.states().tolist()
        self._send_queued_resets([each for each in keywords if states[each] == _State.IDLE])

    def _send_queued_resets(self, env_ids: list[int]) -> None:
        with interrupts_deferred():  # Or a reset that the user has asked for could be lost.
            self._stop(env_ids, "its last reset did not start")
            keywords = {env_id: self.records[env_id].queued_reset or {} for env_id in env_ids}
            self.episodes.clear_variables(keywords)
            for env_id in env_ids:
                self.records[env_id].queued_reset = None
            commands = self.scheduler.plan(Event.UNFILLED, (), keywords)
            self.scheduler.send(self.driver.send_commands, commands=commands)

    def _stop(self, env_ids: list[int], reason: str) -> None:
        for env_id in env_ids:
            self.records[env_id].stop_reason = reason
            self.records.set_phase(env_id, Phase.STOPPED)
        self.driver.discard(env_ids)

    def recycle(self, env_ids: Iterable[int]) -> None:
        if self.resets.recycler is not None:
            for env_id in env_ids:
                self.resets.recycler.request(env_id)

    # Waiting

    def receive(self, rows: int | None, timeout: float | None) -> Batch:
        """``wait``, and then ``collect``. Wherever Ctrl-C falls, the rows stay in the pool."""
        exclusive, takes = self.exclusive("recv"), self.driver.takes()
        try:
            with exclusive:
                self._wait(rows or 1, timeout)
                return self.collect(rows)
        except BaseException:
            if self.driver.takes() != takes and not self.backend.is_closed:
                self.driver.put_back()
            raise

    def wait(self, rows: int, timeout: float | None) -> None:
        with self.exclusive("recv"):
            self._wait(rows, timeout)

    def _wait(self, rows: int, timeout: float | None) -> None:
        self.ensure_idle("recv")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        try:
            while True:
                self.require_coming(rows)
                left = deadline - time.monotonic()
                if not self.driver.wait_for(rows, min(max(left, 0.0), SLICE_SECONDS)):
                    return
                self._between_rounds(self._attend)
                if self.ready_rows() >= rows:
                    return
                if left <= 0:
                    raise WaitTimeoutError(
                        f"only {self.ready_rows()} of {rows} envs were ready within "
                        f"{timeout} s; nothing is lost, so call recv() again"
                    )
        except BaseException as error:
            self._announce_despite(error)
            raise

    def require_coming(self, rows: int) -> None:
        if (coming := self.driver.coming_rows()) >= rows:
            return
        fix = "send() to the envs that were received, or ask for fewer"
        for env_id in sorted(self.records.not_running, reverse=True):
            if (record := self.records[env_id]).phase is Phase.STOPPED:
                fix = f"env {env_id} needs start() or reset(), because {record.stop_reason}"
        raise ValueError(
            f"recv() would wait for ever: it needs {rows} envs, and {coming} are running or "
            f"ready; {fix}"
        )

    def ready_rows(self) -> int:
        return self.driver.ready_rows()

    def coming_rows(self) -> int:
        return self.driver.coming_rows()

    def count_not_ready(self, env_ids: Iterable[int]) -> int:
        states, ready = self.driver.states().tobytes(), int(_State.READY)
        return sum(states[env_id] != ready for env_id in env_ids)

    def poll_rows(self, rows: int) -> Status:
        driver = self.driver
        if driver.ready_rows() < rows:
            if self.runs_in_waits and driver.busy_shards():
                return Status.NEEDS_ATTENTION
            driver.wait_for(rows, 0)
        if self.backend.fatal_error or driver.has_events() or driver.held_envs():
            return Status.NEEDS_ATTENTION
        return Status.READY if driver.ready_rows() >= rows else Status.WAITING

    def attend(self, rows: int) -> None:
        with self.exclusive("recv"):
            self.ensure_idle("recv")
            try:
                self.driver.wait_for(rows, 0)
                self._between_rounds(self._attend)
            except BaseException as error:
                self._announce_despite(error)
                raise

    def _attend(self) -> None:
        """Deals with what the driver cannot. After an exception, the next call does the rest."""
        self.require_open()
        self._take_events(self.backend.find_dead_workers())
        if not (held := self.driver.held_envs()):
            return
        if queued := [each for each in held if self.records[each].queued_reset is not None]:
            self._send_queued_resets(queued)
            held = self.driver.held_envs()
        with self.resets.until_sent():
            commands = self.scheduler.plan(Event.UNFILLED, held)
            self.scheduler.send(self.driver.send_commands, commands=commands)
        if cut_short := [env_id for env_id in held if env_id not in commands]:
            self._stop(cut_short, "its last call was cut short")
            raise ResetNeeded(
                f"the last call of {name_envs(cut_short)} was cut short; "
                "call reset() for those, and the other envs go on"
            )

    def _take_events(self, dead_workers: list[Fault]) -> None:
        if not (dead_workers or self.driver.has_events()):
            return
        with interrupts_deferred():  # The driver reports an env's exception only once.
            faults = dead_workers + self.backend.take_faults()
            if not (faults and self._restarts):
                self._announce_and_raise(faults)
                return
            self.rebuilder.admit(faults)
        self.rebuilder.rebuild()
        self.episodes.announce()

    def _announce_and_raise(self, faults: list[Fault]) -> None:
        try:
            self.episodes.announce()
        finally:
            for fault in faults:
                failed = [each for each in fault.env_ids if self.records[each].queued_reset is None]
                self._stop(failed, f"its last call ended in {summary_of(fault.error):.200}")
            raise_first(faults)

    # Collecting

    def collect(self, rows: int | None) -> Batch:
        driver = self.driver
        rows, takes = rows or driver.ready_rows(), driver.takes()
        try:
            if self._restarts:
                env_ids = driver.first_ready(rows)
                self.rebuilder.steps_since_failure[env_ids] += 1
                self.last_observations.save_rows(*driver.leaves_of(env_ids))
            batch = Batch(*driver.take(rows, self.config.gives_info_dicts))
        except Exception as error:
            self.require_open()
            if driver.takes() == takes:  # They would fail again, and block all the others.
                reason = f"its results could not be read: {summary_of(error):.200}"
                self._stop(driver.first_ready(rows), reason)
            raise
        if (recorded := self.episodes.recorded) and not self.config.gives_info_dicts:
            positions = np.flatnonzero(batch.terminated | batch.truncated).tolist()
            if ended := {at: recorded[batch.env_ids[at]] for at in positions}:
                add_episode_infos(batch.infos, ended, len(batch.env_ids), self.config.autoreset)
        return batch
