"""What each env of a lock-step batch is told when a plain step will not serve, round by round."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from gymnasium.error import ResetNeeded

from fastenv._backends.base import Backend, Fault, raise_first
from fastenv._common.errors import name_envs
from fastenv._core import Autoreset, Command
from fastenv._engine.episodes import Episodes
from fastenv._engine.recovery import Recovery
from fastenv._engine.resets import Commands, Resets


class Scheduler:
    """The core plans ordinary steps and autoresets. This adds schedules, restarts and recycling.

    A batch takes one round of requests, unless failed envs need another to fill their rows, or
    same-step resets have to wait for something that only the caller can do.
    """

    def __init__(
        self,
        backend: Backend,
        episodes: Episodes,
        resets: Resets,
        autoreset: Autoreset,
        *,
        skips_finished: bool,
    ) -> None:
        self._backend = backend
        self._ledger = backend.driver.env_ledger
        self._episodes = episodes
        self._resets = resets
        self._autoreset = autoreset
        self._skips_finished = skips_finished
        self.recovery = resets.recovery
        self.causes = self.recovery.causes if self.recovery else {}
        self.plans_steps = (
            self.recovery is not None or resets.are_ordered or autoreset is Autoreset.DISABLED
        )
        self._is_step = False
        self._round: Commands = {}
        self._is_first_round = True
        self._aborted: dict[int, str] = {}

    def step_orders(self) -> Commands:
        if not self.plans_steps:
            return {}
        finished = self._ledger.finished_rows()
        orders: Commands = {}
        if self._autoreset is not Autoreset.DISABLED:
            orders = self._resets.automatic(finished) if self._resets.are_ordered else {}
        elif finished and not self._skips_finished:
            raise ResetNeeded(
                f"{name_envs(finished)} finished, and autoreset is disabled; call "
                'reset(options={"reset_mask": envs.finished}) first, or pass skip_finished=True'
            )
        self._is_step = True
        return self._begin(orders)

    def reset_orders(self, keywords: Mapping[int, Mapping[str, Any]]) -> Commands:
        orders = self._resets.orders(keywords)
        self._is_step = False
        return self._begin(orders)

    def show_orders(self, observations: Mapping[int, Any]) -> Commands:
        """For a reset that only shows these observations."""
        self._is_step = False
        return self._begin({each: (Command.KEEP, (shown,)) for each, shown in observations.items()})

    def next_orders(self, losses: list[Fault]) -> Commands:
        """Deals with a finished round. No orders means that the batch is complete."""
        faults = losses + self._backend.report(*self._backend.driver.take_errors())
        recovery = self.recovery
        if recovery is not None and recovery.restarts:
            if orders := self._repair(recovery, faults):
                return self._continue(orders)
        elif faults:
            try:
                self._end_episodes()
            finally:
                raise_first(faults)
        self._end_episodes()
        deferred = self._resets.are_ordered and self._autoreset is Autoreset.SAME_STEP
        if deferred and (finished := self._ledger.finished_rows()):
            return self._continue(self._resets.automatic(finished))
        if recovery is not None:
            recovery.note_batch(was_step=self._is_step)
        return {}

    def _repair(self, recovery: Recovery, faults: list[Fault]) -> Commands:
        """Rebuilds what failed, and returns orders for the rows that it left unfilled."""
        for env_id, (order, _) in self._round.items():
            if order is not Command.KEEP:
                recovery.causes.pop(env_id, None)
        if not faults:
            return {}
        recovery.repair(faults)
        failed = [env_id for fault in faults for env_id in fault.env_ids]
        unfilled = [each for each in failed if self._is_first_round or each in self._round]
        # An abort may have ended its episode before the failure, so it is planned afresh.
        retries = {
            env_id: self._resets.again(env_id, self._round[env_id])
            for env_id in unfilled
            if env_id in self._round and self._round[env_id][0] is not Command.ABORT
        }
        return self._with_rebuilt(retries, unfilled)

    def _end_episodes(self) -> None:
        ended = self._episodes.take_ended(self._aborted)
        if self.recovery is not None:
            self.recovery.note_ended(ended)
        self._episodes.announce(ended)

    def _begin(self, orders: Commands) -> Commands:
        self._aborted = {}
        if self.causes:
            orders = self._with_rebuilt(orders, self.causes)
        self._round, self._is_first_round = orders, True
        return orders

    def _continue(self, orders: Commands) -> Commands:
        self._round, self._is_first_round = orders, False
        return orders

    def _with_rebuilt(self, orders: Commands, rebuilt: Iterable[int]) -> Commands:
        """Adds an order for each rebuilt env that has none."""
        assert self.recovery is not None
        finished = self._ledger.finished()
        for env_id in set(rebuilt) - orders.keys():
            if self._is_step and not finished[env_id]:
                orders[env_id] = self.recovery.abort(env_id)
                self._aborted[env_id] = self.recovery.causes[env_id]
            elif self._is_step and self._autoreset is not Autoreset.DISABLED:
                orders |= self._resets.automatic([env_id])
            else:
                orders[env_id] = self.recovery.keep(env_id)
        return orders
