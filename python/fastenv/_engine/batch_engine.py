"""What lock step and a pool share: spaces, episodes, the records and the scheduler."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import fastenv._core as _core
from fastenv._backends.base import Call, Fault, Rules
from fastenv._backends.native.backend import NativeBackend
from fastenv._backends.placement import usable_cpus
from fastenv._backends.selection import make_backend
from fastenv._common.errors import add_note, summary_of
from fastenv._common.options import Options
from fastenv._common.pickling import copy_if_possible
from fastenv._engine.engine import CALL, Abandon, Engine
from fastenv._engine.episodes import Episodes
from fastenv._engine.last_observations import LastObservations
from fastenv._engine.rebuilder import Rebuilder
from fastenv._engine.record import Records
from fastenv._engine.report import Report, Setup, Times, WorkerClocks, advise, split
from fastenv._engine.resets import ResetPlanner
from fastenv._engine.scheduler import Scheduler
from fastenv._engine.setup import ApiConfig, build_envs, checked_factories
from fastenv._worker.setters import is_setter


class BatchEngine(Engine):
    """Its two subclasses differ only in when they collect results."""

    driver_class: ClassVar[type[_core.Driver]]

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        options: Options,
        start_method: str | None,
        config: ApiConfig,
    ) -> None:
        self.env_fns = checked_factories(env_fns)
        self.config = config
        limit = int(options.get("max_episode_steps") or 0)
        rules = Rules(self.driver_class, config.autoreset, limit, config.max_busy)
        backend = make_backend(self.env_fns, rules, options, start_method, config.observation_space)
        super().__init__(backend, options)
        with self.closing_on_error():
            built = build_envs(backend, config, rules, options)
            self.descriptions = built.descriptions[: self.count]
            self.observation_space, self.layout, self._actions = built[1:]
            self.action_space = self.descriptions[0].action_space
            self.rows, self.ledger = backend.rows, self.driver.ledger
            self.records = records = Records()
            self.rebuilder = Rebuilder(backend, records, options)
            self.episodes = Episodes(self.driver, self.rows, records, options)
            self.resets = ResetPlanner(backend, records, self.rebuilder, self.episodes, options)
            self.last_observations = LastObservations(self.layout, self.rows)
            self.scheduler = Scheduler(
                backend, records, self.resets, self.last_observations, config.autoreset
            )
            self._note_logs([description.log_files for description in built.descriptions])
        self.driver.clear_times()
        self._start_up_times = self._times()  # The advice leaves them out.
        is_remote = options.get("cluster") is not None
        self._worker_clocks = WorkerClocks([] if is_remote else backend.worker_pids())
        self._restarts = self.rebuilder.restarts
        self._plans_steps = self._restarts or self.resets.plans_autoresets

    def _note_logs(self, log_files: list[tuple[str, ...]]) -> None:
        """``log_files`` has those of each env, and then those of each spare."""
        shared = []
        for number, own in enumerate(log_files):
            if own:
                record = self.records[number % self.count]
                if set(own) & set(record.log_files):
                    shared.append(number % self.count)
                record.log_files = tuple(dict.fromkeys(record.log_files + own))
        if self.resets.spares is not None:
            self.resets.spares.separate_logs(shared)

    def _times(self) -> Times:
        return Times(*self.driver.times())

    def report(self) -> Report:
        backend, times = self.backend, self._times()
        setup = Setup(
            workers=len(backend.worker_pids()),
            cpus=min(usable_cpus(), self.count),
            is_pool=isinstance(self.driver, _core.PoolDriver),
            has_spares=self.resets.spares is not None,
            is_native=isinstance(backend, NativeBackend),
            envs=self.count,
            cpu_share=self._worker_clocks.share_of(times.total_work, backend.worker_pids()),
            is_async=any(each.is_async for each in self.descriptions),
        )
        report = Report(
            steps=self.ledger.total_steps,
            seconds=split(times),
            placement=backend.placement(),
            fusion=self.call(Call("fusion", range(self.count), (), "report")),
            advice=advise(
                times.since(self._start_up_times), setup, has_steps=self.ledger.total_steps > 0
            ),
        )
        report.times, report.setup = times, setup
        report.times_after = self._times()
        return report

    def submit_may_block(self) -> bool:
        return self._plans_steps or super().submit_may_block()

    def ensure_idle(self, name: str, needs: Abandon = Abandon.ANY) -> None:
        super().ensure_idle(name, needs)
        if self.rebuilder.to_build:  # Ctrl-C cut a rebuild short.
            self._between_rounds(self.rebuilder.rebuild)

    def start_call(self, call: Call, abandon_by: Abandon) -> None:
        """A setter's arguments are kept as they are now, since the user may change them."""
        super().start_call(call, abandon_by)
        if _is_setter(call):
            given = [call.arguments_at(at) for at in range(len(call.env_ids))]
            distinct = {id(each): each for each in given}  # Envs share one copy of a large value.
            copies = {key: copy_if_possible(each) for key, each in distinct.items()}
            self._call = call._replace(arguments=[copies[id(each)] for each in given])

    def _after_call(
        self, call: Call, results: list[Any], faults: list[Fault], dead_workers: list[Fault]
    ) -> None:
        """Repeats the call where a worker died, and passes a setter on to future replacements."""
        is_set = _is_setter(call)
        if not (is_set or dead_workers):
            return
        self._abandon_by = Abandon.ANY
        lost = {env_id for fault in dead_workers for env_id in fault.env_ids}
        failed = lost.union(*(fault.env_ids for fault in faults))
        done = call.only([at for at, env_id in enumerate(call.env_ids) if env_id not in failed])
        if is_set:
            self.rebuilder.note_setter(done)
        self.rebuilder.restart(dead_workers)
        if is_set and self.resets.spares is not None:
            self.resets.spares.repeat_setter(done)
        if positions := [at for at, env_id in enumerate(call.env_ids) if env_id in lost]:
            for position, result in zip(positions, self.call(call.only(positions)), strict=True):
                results[position] = result

    def _abandon(self) -> None:
        call = self._call
        if call is not None and self.driver.pending() == CALL and _is_setter(call):
            # It takes effect although nobody waits for it, so replacements must get it too.
            dead_workers = self.backend.wait(None)
            self._call = None
            self._after_call(call, *self.backend.collect_call(), dead_workers)
        super()._abandon()

    def _announce_despite(self, error: BaseException) -> None:
        """Episodes that the ledger has counted reach the hooks, whatever ended the wait."""
        if self.backend.is_closed or not self.driver.has_events():
            return
        abandon_by = self._abandon_by
        try:
            self._between_rounds(self.episodes.announce)
        except Exception as hook_error:
            add_note(error, f"A hook then raised {summary_of(hook_error)}")
        self._abandon_by = abandon_by


def _is_setter(call: Call) -> bool:
    return len(call.env_ids) > 0 and is_setter(call.method, call.arguments_at(0))
