"""Rebuilding envs: after a failure, and to leave a worker that has done enough."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import sleep
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastenv._backends.base import Backend, Call, Fault, raise_first
from fastenv._backends.process.backend import ProcessBackend
from fastenv._common.episode import Episode
from fastenv._common.errors import WorkerError, name_envs, summary_of
from fastenv._common.options import Options
from fastenv._common.pickling import copy_if_possible
from fastenv._core import Command
from fastenv._engine.episodes import FAILURE_KEY
from fastenv._spaces.layout import Layout

logger = logging.getLogger("fastenv")

DEFAULT_MAX_RESTARTS = 5
DEFAULT_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 30.0
# An env that lasts this many steps, or finishes an episode, has its restarts forgiven.
HEALTHY_STEPS = 100
# The methods of `with_opponents` whose last call a rebuilt game needs, as it needs `set_attr`'s.
_SWAPS = ("set_opponents", "set_game")


@dataclass
class _History:
    """What a rebuilt env inherits."""

    setters: dict[tuple[str, str], Any] = field(default_factory=dict)
    seed: int | None = None
    rebuilds: int = 0
    scheduled_options: Any = None
    failures_in_a_row: int = 0
    failed_at_step: int = 0


def derived_seed(base: int | None, env_id: int, number: int) -> int:
    """A seed of 31 bits, which old simulators take too. With no base it is random."""
    return int(np.random.SeedSequence(base, spawn_key=(env_id, number)).generate_state(1)[0]) >> 1


class Recovery:
    def __init__(self, backend: Backend, layout: Layout, options: Options) -> None:
        self.restarts = options.get("on_failure") == "restart"
        self._backend = backend
        self._layout = layout
        self._max_restarts = options.get("max_restarts") or DEFAULT_MAX_RESTARTS
        backoff = options.get("restart_backoff")
        self._backoff = DEFAULT_BACKOFF_SECONDS if backoff is None else backoff
        self._histories = [_History() for _ in range(backend.count)]
        self._steps = np.zeros(backend.count, np.int64)
        self._last_leaves: list[Any] = []
        # Maps to whether the env failed. An entry lasts until its work is all done, so that
        # Ctrl-C cannot leave an env half built.
        self._unbuilt: dict[int, bool] = {}
        # Envs that were rebuilt, while their rows still show the old episode.
        self.causes: dict[int, str] = {}

    # What is remembered

    def note_call(self, call: Call, refused_by: set[int]) -> None:
        is_swap = call.name in _SWAPS and call.method in ("invoke", "get_or_invoke")
        if not is_swap and call.method not in ("set_outer", "set_inner"):
            return
        method = "invoke_again" if is_swap else call.method
        for position, env_id in enumerate(call.env_ids):
            if env_id in refused_by:
                continue
            name, *given = call.arguments_at(position)
            setters = self._histories[env_id].setters
            setters.pop((method, name), None)
            setters[method, name] = copy_if_possible(given if is_swap else given[0])

    def note_reset(self, env_id: int, seed: int | None, scheduled_options: Any) -> None:
        history = self._histories[env_id]
        history.scheduled_options = scheduled_options
        if seed is not None and seed != history.seed:
            history.seed, history.rebuilds = seed, 0

    def note_batch(self, *, was_step: bool) -> None:
        self._steps += was_step
        if self.restarts:
            self._last_leaves = self._backend.driver.copy_leaves()

    def note_rows(self, env_ids: list[int], rows: NDArray[np.int64], leaves: list[Any]) -> None:
        """As ``note_batch``, for the envs that a pool hands out."""
        self._steps[env_ids] += 1
        if not self.restarts:
            return
        count = self._backend.rows.count
        self._last_leaves = self._last_leaves or [
            {} if leaf.dtype is None else np.zeros((count, *leaf.shape), leaf.dtype)
            for leaf in self._layout.leaves
        ]
        for kept, column in zip(self._last_leaves, leaves, strict=True):
            if isinstance(kept, dict):
                kept.update(zip(rows.tolist(), column, strict=True))
            else:
                kept[rows] = column

    def note_ended(self, ended: list[Episode]) -> None:
        for episode in ended:
            if episode.failure is None:
                self._histories[self._backend.rows.env_ids[episode.env_id]].failures_in_a_row = 0

    def keeps_failing(self, env_id: int) -> bool:
        return self._histories[env_id].failures_in_a_row > 1

    def fresh_seed(self, env_id: int) -> int:
        history = self._histories[env_id]
        history.rebuilds += 1
        return derived_seed(history.seed, env_id, history.rebuilds)

    # Commands for the rows in `causes`

    def keep(self, env_id: int) -> tuple[Command, Any]:
        return Command.KEEP, (self._last_observation(env_id),)

    def abort(self, env_id: int) -> tuple[Command, Any]:
        backend, failure = self._backend, {FAILURE_KEY: self.causes[env_id]}
        info: Any = failure
        if backend.rows.has_games:
            is_out = backend.driver.ledger.finished()
            info = [None if is_out[row] else failure for row in backend.rows.of(env_id)]
        return Command.ABORT, (self._last_observation(env_id), info)

    def _last_observation(self, env_id: int) -> Any:
        """A game's is a list, with one for each row."""
        rows = self._backend.rows
        shown = [self._layout.row(self._last_leaves, row) for row in rows.of(env_id)]
        return shown if rows.has_games else shown[0]

    # Rebuilding

    def repair(self, faults: list[Fault]) -> None:
        self._admit(faults)
        self.mend()

    def remove(self, env_ids: list[int]) -> None:
        """Closes envs, which the next ``mend`` builds again wherever they are then assigned."""
        for env_id in env_ids:
            self.book_build(env_id)
        self._admit(self._faults_of(Call("remove", env_ids, (), "close")))

    def book_build(self, env_id: int) -> None:
        self._unbuilt.setdefault(env_id, False)

    def call_or_repair(self, call: Call) -> None:
        """Makes a call whose results do not matter. Lost workers are mended, and errors raised."""
        self._backend.start_call(call)
        losses = self._backend.wait(None)
        faults = self._backend.collect_call()[1]
        self.repair(losses)
        raise_first(faults)

    def mend(self) -> None:
        while self._unbuilt:
            self._admit(self._replace_workers() or self._rebuild(sorted(self._unbuilt)))

    def _admit(self, faults: list[Fault]) -> None:
        """Books the faults, and waits out the back-off."""
        if not self.restarts:
            raise_first(faults)
        # A worker with only resting twins is replaced when one of them is needed.
        faults = [fault for fault in faults if fault.env_ids]
        if not faults:
            return
        for fault in faults:
            for env_id in fault.env_ids:
                self._unbuilt[env_id] = True
                self.causes.setdefault(env_id, summary_of(fault.error).partition("\n\n")[0])
        worst = max(self._charge(fault) for fault in faults)
        if worst > 1:
            sleep(min(self._backoff * 2 ** min(worst - 2, 32), _MAX_BACKOFF_SECONDS))

    def _charge(self, fault: Fault) -> int:
        histories = [self._histories[env_id] for env_id in fault.env_ids]
        for env_id, history in zip(fault.env_ids, histories, strict=True):
            steps = int(self._steps[env_id])
            if steps - history.failed_at_step >= HEALTHY_STEPS:
                history.failures_in_a_row = 0
            history.failures_in_a_row += 1
            history.failed_at_step = steps
        count = max((history.failures_in_a_row for history in histories), default=0)
        envs = name_envs(fault.env_ids)
        if count > self._max_restarts:
            for history in histories:
                history.failures_in_a_row = 0
            raise WorkerError(
                f"{envs} failed again after {self._max_restarts} restarts in a row, so restarting "
                f"does not help; mend the cause, or raise max_restarts. The last failure was "
                f"{summary_of(fault.error)}",
                env_ids=fault.env_ids,
            ) from fault.error
        logger.warning(
            "restarting %s (%d of %d in a row) after a failure",
            envs,
            count,
            self._max_restarts,
            exc_info=fault.error,
        )
        return count

    def _replace_workers(self) -> list[Fault]:
        """Only a worker whose envs are all booked to be rebuilt is replaced."""
        backend = self._backend
        if not isinstance(backend, ProcessBackend):
            return []
        for index, lane in list(backend.lanes.items()):
            if lane.error is not None and self._unbuilt.keys() >= set(backend.envs_of(index)):
                try:
                    backend.add_worker(lane.place, index)
                except (OSError, WorkerError) as error:
                    return [Fault(backend.envs_of(index), error)]
        return []

    def _rebuild(self, env_ids: list[int]) -> list[Fault]:
        faults: list[Fault] = []
        stages = (
            self._backend.attach_call,
            self._backend.build_call,
            self._set_call,
            self._prime_call,
        )
        failed: set[int] = set()
        for stage in stages:
            # A pool's lost worker shows in every round, until it is replaced.
            faults += [
                each for each in self._faults_of(stage(env_ids)) if not failed >= {*each.env_ids}
            ]
            failed = {env_id for fault in faults for env_id in fault.env_ids}
            env_ids = [env_id for env_id in env_ids if env_id not in failed]
        for env_id in env_ids:
            del self._unbuilt[env_id]
        return faults

    def _faults_of(self, call: Call) -> list[Fault]:
        self._backend.start_call(call)
        losses = self._backend.wait(None)
        return losses + self._backend.collect_call()[1]

    def _set_call(self, env_ids: Sequence[int]) -> Call:
        setters = [(copy_if_possible(self._histories[env_id].setters),) for env_id in env_ids]
        return Call("set_all", env_ids, setters, "set_attr")

    def _prime_call(self, env_ids: Sequence[int]) -> Call:
        """A restarted env is reset at once, since calls may reach it before its row is reset."""
        primed = [env_id for env_id in env_ids if self._unbuilt[env_id]]
        keywords: list[tuple[Any, ...]] = []
        for env_id in primed:
            options = self._histories[env_id].scheduled_options
            extra = {} if options is None else {"options": options}
            keywords.append(({"seed": self.fresh_seed(env_id), **extra},))
        return Call("prime", primed, keywords, "reset")
