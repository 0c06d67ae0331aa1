"""The engine of a pool: each env is stepped, reset and mended at its own pace."""

from __future__ import annotations

import enum
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from gymnasium.error import ResetNeeded

import fastenv._core as _core
from fastenv._backends.base import SLICE_SECONDS, Fault, raise_first
from fastenv._common.episode import Episode
from fastenv._common.errors import WaitTimeoutError, name_envs, summary_of
from fastenv._common.options import Options
from fastenv._core import Autoreset, Command
from fastenv._engine.engine import Engine
from fastenv._engine.resets import Commands
from fastenv._engine.setup import ApiConfig
from fastenv._spaces.actions import Actions


class State(enum.IntEnum):
    """As the core's roster has them."""

    IDLE = 0
    BUSY = 1
    HELD = 2
    READY = 3


class StreamEngine(Engine):
    """The core hands out whole rows by itself. It holds back any other env until ``attend`` has
    given it an order that completes its rows, or has put it aside to await a reset."""

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        options: Options,
        start_method: str | None,
        config: ApiConfig,
    ) -> None:
        super().__init__(env_fns, options, start_method, config)
        self.stream = cast("_core.Stream", self.driver)
        self._env_ledger = self.driver.env_ledger
        self._autoreset = config.autoreset
        self._plans_steps = self._recovery is not None or self.resets.are_ordered
        self._causes = self.scheduler.causes
        # Why each of these envs cannot step before a reset.
        self._put_aside = dict.fromkeys(range(self.count), "it has not been started yet")
        self._resets_due: dict[int, Mapping[str, Any]] = {}  # They wait for a step to end.
        self._resets_sent: Commands = {}  # To be sent again after a restart.
        self._aborted: dict[int, str] = {}
        self.recorded: dict[int, Episode] = {}  # By row, until that is handed out.

    # Sending

    def try_send(self, actions: Any, env_ids: Any) -> bool:
        is_plain = not (self._put_aside or self._plans_steps or self.backend.fatal_error)
        return is_plain and self.stream.try_send(actions, env_ids)

    def send(self, actions: Any, rows: list[int]) -> None:
        self.ensure_idle("send")
        env_ids = list(self.rows.whole_owners(rows, "send"))
        self._require_idle(env_ids)
        is_in_order = not self.rows.has_games or rows == self.rows.of_all(env_ids)
        if not (is_in_order and self.driver.fits_actions(actions, len(rows))):
            actions = Actions(self.action_space, len(rows), by_row=False).split(actions, rows)
        if not is_in_order:
            by_row = dict(zip(rows, actions, strict=True))
            actions = [by_row[row] for row in self.rows.of_all(env_ids)]
        orders = self._planned(lambda: self._step_orders(env_ids))
        self.stream.send(actions, env_ids, orders)
        self._note_sent(orders)

    def _require_idle(self, env_ids: list[int]) -> None:
        states = self.stream.states().tolist()
        if busy := [env_id for env_id in env_ids if states[env_id] != State.IDLE]:
            raise ValueError(
                f"cannot send to {name_envs(busy)}: the last results have not been received; "
                "send only to the env_ids that recv() returned, and once for each"
            )
        for env_id in env_ids:
            if reason := self._put_aside.get(env_id):
                raise ResetNeeded(
                    f"env {env_id} cannot step because {reason}; "
                    f"call reset({list(self.rows.of(env_id))}) or start(), and then recv()"
                )
        if self._autoreset is Autoreset.DISABLED:
            finished = self._env_ledger.finished()
            if over := [env_id for env_id in env_ids if finished[env_id]]:
                raise ResetNeeded(
                    f"{name_envs(over)} finished, and autoreset is disabled; "
                    "give the finished ids to reset() in place of send()"
                )

    def _step_orders(self, env_ids: list[int]) -> Commands:
        if not self._plans_steps:
            return {}
        finished = self._env_ledger.finished()
        resets = [
            each
            for each in env_ids
            if finished[each] and (self.resets.are_ordered or each in self._causes)
        ]
        orders = self.resets.automatic(resets)
        return orders | self._aborts(
            each for each in env_ids if each in self._causes and not finished[each]
        )

    def _aborts(self, env_ids: Iterable[int]) -> Commands:
        orders = {}
        for env_id in env_ids:
            assert self._recovery is not None
            orders[env_id] = self._recovery.abort(env_id)
            self._aborted[env_id] = self._causes[env_id]
        return orders

    def _order(self, orders: Commands) -> None:
        if orders:
            self.stream.order(orders)
            self._note_sent(orders)

    def _note_sent(self, orders: Commands) -> None:
        if self._recovery is not None:
            for env_id, order in orders.items():
                if order[0] is Command.RESET:
                    self._resets_sent[env_id] = order
                if order[0] is not Command.KEEP:
                    self._causes.pop(env_id, None)

    def reset(self, keywords: Mapping[int, Mapping[str, Any]]) -> None:
        """Resets these envs, each as soon as it is free, and drops their unreceived results."""
        self.ensure_idle("reset")
        self._planned(lambda: self._reset(keywords))

    def _reset(self, keywords: Mapping[int, Mapping[str, Any]]) -> None:
        if self.stream.has_events():
            self._take_events([])
        self._resets_due.update(keywords)
        self.stream.discard(list(keywords))
        states = self.stream.states().tolist()
        self._send_due([env_id for env_id in keywords if states[env_id] == State.IDLE])

    def _send_due(self, env_ids: list[int]) -> None:
        self._set_aside(env_ids, "its last reset did not start")
        self.episodes.clear_variables(env_ids)
        self._order(self.resets.orders({each: self._resets_due.pop(each) for each in env_ids}))
        for env_id in env_ids:
            del self._put_aside[env_id]

    def _set_aside(self, env_ids: list[int], reason: str) -> None:
        for env_id in env_ids:
            self._put_aside[env_id] = reason
            self._resets_sent.pop(env_id, None)
            self._aborted.pop(env_id, None)
            for row in self.rows.of(env_id):
                self.recorded.pop(row, None)
        self.stream.discard(env_ids)

    # Receiving

    def wait(self, rows: int, timeout: float | None) -> None:
        """Returns once that many rows are ready."""
        self.ensure_idle("recv")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            self.require_coming(rows)
            left = deadline - time.monotonic()
            if not self.stream.wait_for(rows, min(max(left, 0.0), SLICE_SECONDS)):
                return
            self.attend()
            if self.stream.ready_rows() >= rows:
                return
            if left <= 0:
                raise WaitTimeoutError(
                    f"only {self.stream.ready_rows()} of {rows} envs were ready within "
                    f"{timeout} s; nothing is lost, so call recv() again"
                )

    def require_coming(self, rows: int) -> None:
        if (coming := self.stream.coming_rows()) >= rows:
            return
        fix = "send() to the envs that were received, or ask for fewer"
        if self._put_aside:
            env_id, reason = next(iter(self._put_aside.items()))
            fix = f"env {env_id} needs start() or reset(), because {reason}"
        raise ValueError(
            f"recv() would wait for ever: it needs {rows} envs, and {coming} are running or "
            f"ready; {fix}"
        )

    def attend(self) -> None:
        """Deals with what the core cannot. After an exception, the next call does the rest."""
        self.require_open()
        self._planned(self._attend)

    def _attend(self) -> None:
        self._take_events(self.backend.find_losses())
        if held := self.stream.held_envs():
            self._release(held)

    def _take_events(self, losses: list[Fault]) -> None:
        faults = losses + self.backend.report(*self.driver.take_errors())
        recovery = self._recovery
        if recovery is not None and recovery.restarts:
            recovery.repair(faults)
            faults = []
        try:
            self._end_episodes()
        finally:
            for fault in faults:
                reason = f"its last call ended in {summary_of(fault.error):.200}"
                self._set_aside(
                    [each for each in fault.env_ids if each not in self._resets_due], reason
                )
            raise_first(faults)

    def _end_episodes(self) -> None:
        ended = self.episodes.take_ended(self._aborted)
        for episode in ended:
            self._aborted.pop(self.rows.env_ids[episode.env_id], None)
        if self.episodes.recorded:
            self.recorded |= {each.env_id: each for each in self.episodes.take_recorded()}
        if self._recovery is not None:
            self._recovery.note_ended(ended)
        self.episodes.announce(ended)

    def _release(self, held: list[int]) -> None:
        if due := [env_id for env_id in held if env_id in self._resets_due]:
            self._send_due(due)
        finished = self._env_ledger.finished()
        retries: Commands = {}
        resets, aborts, unexplained = [], [], []
        for env_id in sorted(set(held).difference(due)):
            was_rebuilt = env_id in self._causes
            if was_rebuilt and env_id in self._resets_sent:
                retries[env_id] = self.resets.again(env_id, self._resets_sent[env_id])
            elif was_rebuilt and not finished[env_id]:
                aborts.append(env_id)
            elif was_rebuilt and self._recovery and self._autoreset is Autoreset.DISABLED:
                retries[env_id] = self._recovery.keep(env_id)
            elif was_rebuilt or (finished[env_id] and self._autoreset is Autoreset.SAME_STEP):
                resets.append(env_id)
            else:
                unexplained.append(env_id)
        self._order(retries | self._aborts(aborts))
        self._order(self.resets.automatic(resets))
        if unexplained:
            self._set_aside(unexplained, "its last call was cut short")
            raise ResetNeeded(
                f"the last call of {name_envs(unexplained)} was cut short; "
                "call reset() for those, and the other envs go on"
            )

    def take(self, rows: int) -> tuple[Any, ...]:
        """Hands out the first ready envs, as the fields of a ``Batch``."""
        try:
            if self._recovery is not None:
                env_ids = self.stream.first_ready(rows)
                self._recovery.note_rows(env_ids, *self.stream.leaves_of(env_ids))
                for env_id in env_ids:
                    self._resets_sent.pop(env_id, None)
            return self.stream.take(rows)
        except Exception as error:
            self.require_open()
            # They would fail again, and stand in the way of all the others.
            reason = f"its results could not be read: {summary_of(error):.200}"
            self._set_aside(self.stream.first_ready(rows), reason)
            raise
