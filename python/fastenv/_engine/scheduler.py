"""What each env is told next, in lock step and in a pool alike."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from fastenv._backends.base import Backend
from fastenv._common.episode import FAILURE_KEY
from fastenv._common.interrupts import interrupts_deferred
from fastenv._core import Autoreset, Command
from fastenv._engine import blocks
from fastenv._engine.last_observations import LastObservations
from fastenv._engine.record import EnvRecord, Keywords, Phase, Records
from fastenv._engine.resets import ResetPlanner

Commands = dict[int, tuple[Command, Any]]


class Event(enum.Enum):
    STEP = enum.auto()  # The user steps the env.
    OTHERS_RESET = enum.auto()  # In lock step, the user resets or restores other envs.
    UNFILLED = enum.auto()  # A command has left its rows with nothing to hand out.
    UNFILLED_IN_RESET = enum.auto()  # Likewise, during a lock-step reset.


class Action(enum.Enum):
    NONE = enum.auto()  # No command: the driver steps the env, or repeats its last observation.
    RESET = enum.auto()  # An autoreset.
    RETRY = enum.auto()  # The reset that failed is sent again.
    ABORT = enum.auto()  # The episode ends as truncated, on the last good observation.
    KEEP = enum.auto()  # The new env shows the old one's last observation.


def next_action(record: EnvRecord, event: Event, is_finished: bool, autoreset: Autoreset) -> Action:
    """The one rule for retrying, aborting, keeping and resetting."""
    is_unfilled = event in (Event.UNFILLED, Event.UNFILLED_IN_RESET)
    if is_unfilled and record.is_rebuilt and record.sent_reset is not None:
        return Action.RETRY
    if event in (Event.OTHERS_RESET, Event.UNFILLED_IN_RESET):
        return Action.KEEP if record.phase is Phase.REBUILT else Action.NONE
    if not is_finished:
        return Action.ABORT if record.is_rebuilt else Action.NONE
    if autoreset is Autoreset.DISABLED:
        return Action.KEEP if record.phase is Phase.REBUILT else Action.NONE
    if event is Event.STEP or record.is_rebuilt or autoreset is Autoreset.SAME_STEP:
        return Action.RESET
    return Action.NONE


class Scheduler:
    """Turns ``next_action`` into commands. The driver does plain steps and autoresets itself."""

    def __init__(
        self,
        backend: Backend,
        records: Records,
        resets: ResetPlanner,
        last_observations: LastObservations,
        autoreset: Autoreset,
    ) -> None:
        self._rows = backend.rows
        self._driver = backend.driver
        self._may_retry = backend.restarts
        self._records = records
        self._resets = resets
        self._last_observations = last_observations
        self._autoreset = autoreset

    def plan(
        self,
        event: Event,
        env_ids: Collection[int],
        resets: Mapping[int, Keywords] | None = None,
    ) -> Commands:
        """Commands for those of ``env_ids`` that need one, and for the user's own ``resets``."""
        asked = dict(resets or {})
        actions = self._actions(event, env_ids, asked)
        asked |= {env_id: {} for env_id, action in actions.items() if action is Action.RESET}
        planned: dict[int, Keywords] = {}
        while asked:  # Planning a reset may lose a worker, which changes other envs' actions.
            planned |= self._resets.plan(asked)
            actions = self._actions(event, env_ids, planned)
            asked = {env_id: {} for env_id, action in actions.items() if action is Action.RESET}
        commands = {env_id: self._reset(env_id, own) for env_id, own in planned.items()}
        for env_id, action in actions.items():
            if action is Action.RETRY:
                commands[env_id] = self._reset(env_id, self._resets.retry(env_id))
            elif action is Action.ABORT:
                commands[env_id] = self._abort(env_id)
            elif action is Action.KEEP:
                commands[env_id] = Command.KEEP, (self._last_observations.of(env_id),)
        return commands

    def send(self, send: Callable[..., None], *arguments: Any, commands: Commands) -> None:
        """Calls ``send(*arguments, commands)``, and moves the envs to their next phases."""
        records = self._records
        if not (commands and (self._may_retry or records.not_running)):
            send(*arguments, commands)
            return
        with interrupts_deferred():  # Or the records could disagree with what was sent.
            send(*arguments, commands)
            for env_id, (command, value) in commands.items():
                if command is Command.RESET:
                    records[env_id].restart_seed = None
                    records.set_phase(env_id, self._phase_after_reset(env_id, value or {}))
                elif command is Command.ABORT:
                    records.set_phase(env_id, Phase.ABORTED)

    def _phase_after_reset(self, env_id: int, keywords: Keywords) -> Phase:
        """A new block of which only some rows are reset has yet to end the others' episodes."""
        if self._rows.has_blocks and "others" in keywords:
            is_idle = self._driver.ledger.finished()[self._rows.slice_of(env_id)] | keywords["mask"]
            if not np.all(is_idle if self._autoreset is Autoreset.DISABLED else keywords["mask"]):
                return Phase.REBUILT
        return Phase.RESET_SENT if self._may_retry else Phase.RUNNING

    def _actions(
        self, event: Event, env_ids: Collection[int], left_out: Collection[int]
    ) -> dict[int, Action]:
        records, ledger = self._records, self._driver.env_ledger
        is_new_request = event in (Event.STEP, Event.OTHERS_RESET)
        if is_new_request:
            # For any other env the action is NONE, or an autoreset that the driver makes.
            finished_ids = ledger.finished_rows() if self._resets.plans_autoresets else ()
            env_ids = [each for each in records.not_running.union(finished_ids) if each in env_ids]
        if not env_ids:
            return {}
        finished, actions = ledger.finished(), {}
        for env_id in sorted(each for each in env_ids if each not in left_out):
            record = records[env_id]
            if is_new_request:  # Its last command is over.
                record.sent_reset = None
                if record.phase is Phase.RESET_SENT:
                    records.set_phase(env_id, Phase.RUNNING)
            actions[env_id] = next_action(record, event, finished[env_id], self._autoreset)
        return actions

    def _reset(self, env_id: int, keywords: Keywords) -> tuple[Command, Any]:
        if self._may_retry:
            self._records[env_id].sent_reset = keywords
            if "mask" in keywords and self._rows.has_blocks and self._records[env_id].is_rebuilt:
                keywords = {**keywords, "others": self._last_observations.of(env_id)}
        return Command.RESET, self._resets.with_restart_seed(env_id, keywords) or None

    def _abort(self, env_id: int) -> tuple[Command, Any]:
        failure = {FAILURE_KEY: self._records[env_id].failure}
        if self._rows.has_blocks:
            step = blocks.aborted_step(self._last_observations, env_id, failure, self._autoreset)
            return Command.ABORT, step
        info: Any = failure
        if self._rows.has_games:  # A seat that is out has no episode to end.
            is_out = self._driver.ledger.finished()
            info = [None if is_out[row] else failure for row in self._rows.of(env_id)]
        return Command.ABORT, (self._last_observations.of(env_id), info)
