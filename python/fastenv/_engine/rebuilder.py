"""Building envs again, and starting their workers: after a failure, or to recycle a worker."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from time import sleep

import numpy as np

from fastenv._backends.base import Backend, Build, Call, Fault, raise_first
from fastenv._backends.worker_backend import WorkerBackend
from fastenv._common.errors import WorkerError, name_envs, summary_of
from fastenv._common.interrupts import interrupts_deferred
from fastenv._common.limits import DEFAULT_MAX_RESTARTS
from fastenv._common.options import Options
from fastenv._engine.record import Phase, Records, Setter
from fastenv._worker.setters import setter_key

logger = logging.getLogger("fastenv")

_DEFAULT_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 30.0
# After this many steps, or a whole episode, an env's count of failures starts again.
_HEALTHY_STEPS = 100


class Rebuilder:
    def __init__(self, backend: Backend, records: Records, options: Options) -> None:
        self.restarts = backend.restarts = options.get("on_failure") == "restart"
        self.steps_since_failure = np.zeros(backend.count, np.int64)
        self._backend = backend
        self._workers = backend if isinstance(backend, WorkerBackend) else None
        self._records = records
        self._max_restarts = options.get("max_restarts") or DEFAULT_MAX_RESTARTS
        backoff = options.get("restart_backoff")
        self._backoff = _DEFAULT_BACKOFF_SECONDS if backoff is None else backoff
        # The work that is due. An entry lasts until it is done, so Ctrl-C leaves no env half built.
        self.to_build: dict[int, bool] = {}  # Whether the env failed.
        self._to_move: set[int] = set()
        self._pause: float | None = None  # The back-off.

    def note_setter(self, call: Call) -> None:
        """Keeps the call for the envs that will replace these."""
        for position, env_id in enumerate(call.env_ids):
            setter = Setter(call.method, call.arguments_at(position))
            setters, key = self._records[env_id].setters, setter_key(*setter)
            setters.pop(key, None)
            setters[key] = setter

    def restart(self, faults: list[Fault]) -> None:
        """Rebuilds the envs that failed. Unless the batch restarts, raises the first fault."""
        self.admit(faults)
        self.rebuild()

    def request(self, env_id: int, *, in_new_worker: bool = False) -> None:
        """Has the next ``rebuild`` replace this env."""
        self.to_build.setdefault(env_id, False)
        if in_new_worker:
            self._to_move.add(env_id)

    def rebuild(self) -> None:
        while self.to_build:
            pause, self._pause = self._pause, None
            if pause is not None:
                sleep(pause)
            self.admit(self._replace_dead_workers() or self._move() or self._build())

    def admit(self, faults: list[Fault]) -> None:
        """Records the faults for the next ``rebuild``. It does not block."""
        if not self.restarts:
            raise_first(faults)
        # A worker with only resting spares is replaced when one of them is needed.
        faults = [fault for fault in faults if fault.env_ids]
        for fault in faults:
            for env_id in fault.env_ids:
                self._note_failure(env_id, fault.error)
        worst = max(map(self._count_restart, faults), default=0)
        if worst > 1:
            self._pause = min(self._backoff * 2 ** min(worst - 2, 32), _MAX_BACKOFF_SECONDS)

    def _note_failure(self, env_id: int, error: BaseException) -> None:
        record, workers = self._records[env_id], self._workers
        self.to_build[env_id] = True
        # With no neighbour to disturb, the env also gets a process free of the old one's state.
        if workers and len(workers.slot_of(env_id).place.env_ids) == 1:
            self._to_move.add(env_id)
        if record.phase not in (Phase.REBUILT, Phase.STOPPED):
            record.failure = summary_of(error).partition("\n\n")[0]
            self._records.set_phase(env_id, Phase.REBUILT)
        if self.steps_since_failure[env_id] >= _HEALTHY_STEPS:
            record.failures_in_a_row = 0
        record.failures_in_a_row += 1
        self.steps_since_failure[env_id] = 0

    def _count_restart(self, fault: Fault) -> int:
        records = [self._records[env_id] for env_id in fault.env_ids]
        count, envs = max(each.failures_in_a_row for each in records), name_envs(fault.env_ids)
        if count > self._max_restarts:
            for record in records:
                record.failures_in_a_row = 0
            raise WorkerError(
                f"{envs} failed again after {self._max_restarts} restarts in a row, so restarting "
                f"does not help; fix the cause, or raise max_restarts. The last failure was "
                f"{summary_of(fault.error)}",
                env_ids=fault.env_ids,
            ) from fault.error
        message = "restarting %s (%d of %d in a row) after a failure"
        logger.warning(message, envs, count, self._max_restarts, exc_info=fault.error)
        return count

    def _replace_dead_workers(self) -> list[Fault]:
        """A worker is replaced only once all its envs are due to be built."""
        if (workers := self._workers) is None:
            return []
        for index, slot in list(workers.worker_slots.items()):
            if slot.error is None or not self.to_build.keys() >= set(workers.envs_of(index)):
                continue
            env_ids, twin = workers.envs_of(index), slot.place.twin
            try:
                workers.add_worker(slot.place, index)
            except (OSError, WorkerError) as error:
                if env_ids:
                    return [Fault(env_ids, error)]
            self._to_move.difference_update(env_ids)
            for record in (self._records[env_id] for env_id in env_ids):
                record.episodes_in_worker[twin], record.needs_recycling[twin] = 0, False
        return []

    def _move(self) -> list[Fault]:
        """Each env is closed first, as the new one may need its port."""
        workers, env_ids = self._workers, sorted(self._to_move)
        if workers is None or not env_ids:
            return []
        if faults := self._faults_of(Call("remove", env_ids, (), "close")):
            return faults
        for env_id in env_ids:
            workers.slot_of(env_id).is_draining = True
        for env_id in env_ids:
            with interrupts_deferred():  # Or a worker with no envs could be left running.
                old = workers.slot_of(env_id)
                try:
                    workers.assign(env_id, workers.shard_for(old.place))
                except (OSError, WorkerError) as error:
                    return [Fault([env_id], error)]
                self._to_move.discard(env_id)
                if not workers.envs_of(old.index):
                    workers.retire_worker(old.index)
        return []

    def _build(self) -> list[Fault]:
        backend, env_ids = self._backend, sorted(self.to_build)
        faults: list[Fault] = []
        failed: set[int] = set()
        for env_id in env_ids:
            self._records[env_id].rebuilds += 1
        for stage in (backend.attach_call, self._logs_call, self._build_call, self._set_up_call):
            # A pool's dead worker shows in every round, until it is replaced.
            found = self._faults_of(stage(env_ids))
            faults += [fault for fault in found if not failed.issuperset(fault.env_ids)]
            failed = {env_id for fault in faults for env_id in fault.env_ids}
            env_ids = [env_id for env_id in env_ids if env_id not in failed]
        for env_id in env_ids:
            del self.to_build[env_id]
        return faults

    def _faults_of(self, call: Call) -> list[Fault]:
        self._backend.start_call(call)
        dead_workers = self._backend.wait(None)
        return [each for each in dead_workers + self._backend.collect_call()[1] if each.env_ids]

    def _logs_call(self, env_ids: Sequence[int]) -> Call:
        records = [self._records[each] for each in env_ids]
        arguments = [(record.log_files, record.rebuilds, record.base_seed()) for record in records]
        return Call("move_logs_aside", env_ids, arguments, "construction")

    def _build_call(self, env_ids: Sequence[int]) -> Call:
        records = [self._records[each] for each in env_ids]
        builds = [Build(record.rebuilds, record.script_seeds) for record in records]
        return self._backend.build_call(env_ids, builds)

    def _set_up_call(self, env_ids: Sequence[int]) -> Call:
        arguments = []
        for env_id in env_ids:
            record = self._records[env_id]
            if self.to_build[env_id]:
                record.restart_seed = record.derive_seed(env_id)
            setters = [tuple(setter) for setter in record.setters.values()]
            arguments.append((setters, record.first_reset()))
        return Call("set_up_replacement", env_ids, arguments, "set_attr")
