"""The engine of ``VectorEnv`` and ``VecEnv``: results are collected when every env has answered."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NoReturn

from gymnasium.error import ResetNeeded

import fastenv._core as _core
from fastenv._backends.base import SLICE_SECONDS, Fault
from fastenv._common.errors import name_envs, summary_of
from fastenv._common.options import SECONDS, Options
from fastenv._core import Autoreset, Command
from fastenv._engine.batch_engine import BatchEngine
from fastenv._engine.engine import BLOCKING, CALL, REQUEST_NAMES, STEP, Abandon, Result
from fastenv._engine.record import Keywords
from fastenv._engine.scheduler import Commands, Event
from fastenv._engine.setup import ApiConfig


class LockStepEngine(BatchEngine):
    """A step or a reset takes one round of requests. More follow if failed envs have left rows
    unfilled, or if same-step resets have to wait for the hooks, a schedule or a spare."""

    driver_class = _core.LockStepDriver
    driver: _core.LockStepDriver

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        options: Options,
        start_method: str | None,
        config: ApiConfig,
    ) -> None:
        super().__init__(env_fns, options, start_method, config)
        # It has an entry for each thing that is reset as one: an env, a game, or a block's row.
        self.reset_ledger = self.ledger if self.rows.has_blocks else self.driver.env_ledger
        self._reset_reason: str | None = "it has not been reset yet"
        self._steps_directly = False  # Whether no step can need more than the driver.
        is_disabled = config.autoreset is Autoreset.DISABLED
        self._checks_finished = is_disabled or self.resets.plans_autoresets
        self._must_complete = self._restarts  # Even if the driver has nothing to report.
        self._round: Collection[int] = range(self.count)  # The envs in the latest round.

    # Starting

    def start_step(self, actions: Any, abandon_by: Abandon) -> None:
        is_plain = self._steps_directly or self._is_next_step_plain()
        if is_plain and self.driver.try_step(actions, abandon_by is BLOCKING):
            self._abandon_by = abandon_by
            return
        self.ensure_idle("step")
        self.require_reset_done("step")
        if not self.driver.fits_actions(actions, self.rows.count):
            split = self._actions.split_blocks if self.rows.has_blocks else None
            actions = split(actions, self.rows.firsts) if split else self._actions.split(actions)
        needs_resets = (
            self.config.autoreset is Autoreset.DISABLED and not self.config.skips_finished
        )
        if needs_resets and (finished := self.reset_ledger.finished_rows()):
            raise ResetNeeded(
                f"{name_envs(finished)} finished, and autoreset is disabled; call "
                'reset(options={"reset_mask": envs.finished}) first'
                + ("" if self.rows.has_blocks else ", or pass skip_finished=True")
            )
        with self.resets.until_sent():
            commands = self._between_rounds(self.scheduler.plan, Event.STEP, range(self.count))
            self._abandon_by = abandon_by
            self.scheduler.send(self.driver.step, actions, commands=commands)

    def _is_next_step_plain(self) -> bool:
        if self._reset_reason or self.records.not_running or self.rebuilder.to_build:
            return False
        return not (self._checks_finished and self.reset_ledger.finished_rows())

    def start_reset(
        self, keywords: Mapping[int, Keywords], abandon_by: Abandon, *, abandons: bool = False
    ) -> None:
        """Resets the envs in ``keywords``. With ``abandons``, whatever is pending is discarded."""
        self.ensure_idle("reset", Abandon.NONE if abandons else Abandon.RESET)
        has_masks = self.rows.has_blocks and any("mask" in own for own in keywords.values())
        if len(keywords) < self.count or has_masks:
            self.require_reset_done("reset only some envs")
        self.episodes.clear_variables(keywords)
        self._start_reset(keywords, {}, abandon_by)

    def start_showing(self, observations: Mapping[int, Any], abandon_by: Abandon) -> None:
        """Starts a reset that resets no env, and only puts these observations into their rows."""
        self.last_observations.restored = observations
        shown = {env_id: (Command.KEEP, (own,)) for env_id, own in observations.items()}
        self._start_reset({}, shown, abandon_by)

    def _start_reset(
        self, keywords: Mapping[int, Keywords], commands: Commands, abandon_by: Abandon
    ) -> None:
        if self._restarts or self.resets.replaces_envs:
            self.set_reset_reason("its last reset did not start")  # Planning may replace envs.
        self._round = everyone = range(self.count)
        planned = self._between_rounds(self.scheduler.plan, Event.OTHERS_RESET, everyone, keywords)
        self._abandon_by = abandon_by
        self.scheduler.send(self.driver.reset, commands=planned | commands)
        self.set_reset_reason(None)

    # Finishing

    def finish(
        self, kind: int, collect: Callable[[], Result], timeout: float | None = None
    ) -> Result:
        """Waits for the pending ``STEP`` or ``RESET``, and returns ``collect()``."""
        driver = self.driver
        if driver.pending() != kind or self._reset_reason:
            self._refuse_wait(kind)
        if timeout is not None:
            SECONDS.check("timeout", timeout)
        try:
            if timeout is not None or driver.wait(SLICE_SECONDS) or self._must_complete:
                self._complete(kind, timeout)
            if kind != STEP and not self.ledger.total_steps:
                self._start_up_times = self._times()
            return collect()
        except BaseException as error:
            self._after_exception(error)
            raise

    def _complete(self, kind: int, timeout: float | None) -> None:
        is_open = True
        while is_open:
            dead_workers = self.backend.wait(timeout)
            self._hooks_thread = threading.get_ident()  # An exception leaves it set, as a sign.
            is_open = self._send_next_round(kind, dead_workers)
            self._hooks_thread = None
        if self._restarts:
            self.rebuilder.steps_since_failure += kind == STEP
            self.last_observations.save_all(self.driver.copy_leaves())
        self._must_complete, self._round = self._restarts, range(self.count)

    def _send_next_round(self, kind: int, dead_workers: list[Fault]) -> bool:
        """Deals with a finished round. Returns False once every row is filled."""
        commands: Commands = {}
        if faults := dead_workers + self.backend.take_faults():
            self.rebuilder.restart(faults)
            failed = [each for fault in faults for each in fault.env_ids if each in self._round]
            event = Event.UNFILLED if kind == STEP else Event.UNFILLED_IN_RESET
            commands = self.scheduler.plan(event, failed)
        if not commands:
            self.episodes.announce()
            if self._plans_steps and self.config.autoreset is Autoreset.SAME_STEP:
                finished = self.driver.env_ledger.finished_rows()
                commands = self.scheduler.plan(Event.UNFILLED, finished)
        if commands:
            self._round = commands
            self.scheduler.send(self.driver.amend, commands=commands)
        return bool(commands)

    def _after_exception(self, error: BaseException) -> None:
        """A wait on workers can be resumed. Anything else has lost the batch's results."""
        was_between_rounds, self._hooks_thread = self._hooks_thread is not None, None
        super()._after_exception(error)
        if self.backend.is_closed:
            return
        if was_between_rounds:
            self._abandon_by = Abandon.ANY
        was_waiting = self.driver.is_busy() or not isinstance(error, Exception)
        open_batch = self.driver.open_batch()
        if self.backend.fatal_error is not None:
            self.set_reset_reason("it has lost a worker")
        elif open_batch and (was_between_rounds or self.runs_in_waits or not was_waiting):
            name = REQUEST_NAMES[open_batch]
            self.set_reset_reason(f"its last {name} ended in {summary_of(error):.200}")
        self._must_complete = True
        self._announce_despite(error)

    def _abandon(self) -> None:
        super()._abandon()
        if self._reset_reason and self.driver.pending():
            self.backend.wait(None)  # The next request finds any dead worker again.
            self._between_rounds(self.episodes.announce)
            self.driver.drop()
        elif pending := self.driver.pending():
            self.finish(pending, self.driver.drop)
        self.episodes.recorded.clear()

    # Whether the batch needs a reset

    def set_reset_reason(self, reason: str | None) -> None:
        self._reset_reason = reason
        needs_scheduler = self._restarts or self._checks_finished or self.records.not_running
        self._steps_directly = reason is None and not needs_scheduler

    def require_reset_done(self, action: str) -> None:
        if self._reset_reason is not None:
            raise ResetNeeded(
                f"the batch cannot {action} because {self._reset_reason}; "
                "call reset() for all envs first"
            )

    def _refuse_wait(self, kind: int) -> NoReturn:
        self._require_usable()
        if kind != CALL and self.driver.open_batch() == kind:
            self.require_reset_done(f"finish its {REQUEST_NAMES[kind]}")
        super()._refuse_wait(kind)
