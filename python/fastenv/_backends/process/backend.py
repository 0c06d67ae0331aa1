"""A backend whose shards are worker processes."""

from __future__ import annotations

import copy
import itertools
import os
import pickle
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import fastenv._core as _core
from fastenv._backends.base import Backend, Call, Fault, Rules
from fastenv._backends.placement import Place
from fastenv._backends.process import diagnosis
from fastenv._backends.process.inheritance import Inheritance
from fastenv._backends.process.launcher import START_SECONDS, Launcher
from fastenv._backends.process.supervisor_client import Worker
from fastenv._common.pickling import dumps_for_worker
from fastenv._spaces.layout import Layout
from fastenv._worker.deadline import UNTIMED_TICKET
from fastenv._worker.recipe import Description, Recipe

# A longer gap between two looks means that the caller was away, or the job suspended.
_LONGEST_COUNTED_GAP = 0.25
_RETIREMENT_SECONDS = 10.0

_backends: weakref.WeakSet[ProcessBackend] = weakref.WeakSet()


@dataclass
class WorkerSlot:
    index: int
    worker: Worker
    place: Place
    error: BaseException | None = None  # Why the worker is gone. Only copies are raised.
    ticket: int = -1
    looked_at: float = 0.0
    stalled_for: float = 0.0
    episodes: int = 0
    needs_recycling: bool = False


class ProcessBackend(Backend):
    """``recipes`` has one for each env, and then one for each spare."""

    def __init__(
        self,
        recipes: Sequence[Recipe],
        rules: Rules,
        places: list[Place],
        start_method: str | None,
        env_timeout: float | None,
    ) -> None:
        codec = _core.Codec.between_processes(dumps_for_worker, pickle.loads)
        super().__init__(places[-1].env_ids.stop, rules, codec)
        self.lanes: dict[int, WorkerSlot] = {}
        self.lane_of = [0] * self.count
        # With spares, where each of an env's two copies was last known to be.
        self._twins: list[list[WorkerSlot]] = [[] for _ in range(self.count) if places[-1].twin]
        self.is_foreign = False
        self._places = places
        self._env_timeout = env_timeout
        self._inheritance = None if start_method == "fork" else Inheritance()
        self._pickles = self._inheritance.pickle_recipes(recipes) if self._inheritance else None
        _fill_standard_descriptors()
        self._slots_file = _core.anonymous_file()
        source = self._inheritance or recipes
        self._launcher = Launcher(self._slots_file, source, places, start_method, env_timeout)
        _backends.add(self)

    def start(self) -> None:
        for place in self._places:
            lane = self.add_worker(place)
            for env_id in place.env_ids:
                if place.twin == 0:
                    self.assign(env_id, lane)
                if self._twins:
                    self._twins[env_id].append(self.lanes[lane])

    def add_worker(self, place: Place, lane: int | None = None) -> int:
        """Starts a worker with no envs, in ``lane`` or in a free one."""
        if lane is None:
            lane = next(index for index in itertools.count() if index not in self.lanes)
        worker = self._start_worker(place)
        self.lanes[lane] = WorkerSlot(lane, worker, place)
        self.driver.connect(lane, worker.channel)
        return lane

    def _start_worker(self, place: Place) -> Worker:
        return self._launcher.start_worker(place)

    def lane_for(self, place: Place) -> int:
        """The lane that takes this place's envs in from now on, started if need be."""
        for index, lane in self.lanes.items():
            if lane.place is place and not lane.needs_recycling:
                return index
        return self.add_worker(place)

    def retire_worker(self, lane: int) -> None:
        self.driver.disconnect(lane)
        self.lanes.pop(lane).worker.retire(_RETIREMENT_SECONDS)

    def assign(self, env_id: int, lane: int) -> None:
        self.lane_of[env_id] = lane
        self.driver.assign(env_id, lane)

    def worker_pids(self) -> list[int]:
        return [lane.worker.pid for _, lane in sorted(self.lanes.items())]

    def envs_of(self, lane: int) -> list[int]:
        return [env_id for env_id in self.lanes[lane].place.env_ids if self.lane_of[env_id] == lane]

    def switch_twin(self, env_id: int, twin: int) -> bool:
        """Assigns an env to one of its two copies. Returns whether that copy still exists."""
        playing = self.lanes[self.lane_of[env_id]]
        if playing.place.twin == twin:
            return True
        self._twins[env_id][playing.place.twin] = playing
        resting = self.resting_lane(env_id)
        place = self._twins[env_id][twin].place
        self.assign(env_id, resting.index if resting else self.lane_for(place))
        return resting is not None

    def resting_lane(self, env_id: int) -> WorkerSlot | None:
        """Where the copy that is not playing is, unless it has gone with its worker."""
        lane = self._twins[env_id][1 - self.lanes[self.lane_of[env_id]].place.twin]
        return lane if self.lanes.get(lane.index) is lane and lane.error is None else None

    def for_every_copy(self, call: Call) -> Call:
        if not self._twins:
            return call
        lanes = [copies[twin].index for twin in (0, 1) for copies in self._twins]
        return call._replace(env_ids=[*call.env_ids] * 2, lanes=lanes)

    def build_all(self) -> list[Description]:
        return self.call(
            self._with_recipes(self.for_every_copy(self.build_call(range(self.count))))
        )

    def build_call(self, env_ids: Sequence[int]) -> Call:
        return self._with_recipes(Call("load_and_build", env_ids, (), "construction"))

    def _with_recipes(self, call: Call) -> Call:
        lanes = call.lanes or [self.lane_of[env_id] for env_id in call.env_ids]
        numbers = [
            self.lanes[lane].place.twin * self.count + env_id
            for env_id, lane in zip(call.env_ids, lanes, strict=True)
        ]
        pickles = self._pickles
        return call._replace(arguments=[(pickles[each] if pickles else each,) for each in numbers])

    def _share_observations(self, layout: Layout) -> _core.Observations:
        return _core.Observations(layout.leaves, self.rows.count, self._slots_file)

    def _losses(self) -> list[Fault]:
        faults = []
        for index in self.driver.lost_lanes():
            if lane := self.lanes.get(index):
                env_ids = self.envs_of(index)
                named = env_ids or lane.place.env_ids  # It may hold only resting twins.
                lane.error = lane.error or diagnosis.death_of(lane.worker, named, self.call_name)
                faults.append(Fault(env_ids, copy.copy(lane.error)))
        return faults

    def _look_at_deadlines(self) -> None:
        if self._env_timeout is None:
            return
        for index in self.driver.busy_lanes():
            lane = self.lanes[index]
            ticket, now = lane.worker.channel.progress()[0], time.monotonic()
            gap = min(now - lane.looked_at, _LONGEST_COUNTED_GAP, self._env_timeout / 2)
            is_stalled = ticket == lane.ticket != UNTIMED_TICKET
            lane.stalled_for = lane.stalled_for + gap if is_stalled else 0.0
            lane.ticket, lane.looked_at = ticket, now
            limit = self._env_timeout if ticket else max(self._env_timeout, START_SECONDS)
            if lane.stalled_for > limit and self._confirm_stall(lane):
                envs = self.envs_of(index) or lane.place.env_ids
                lane.error = diagnosis.stall_of(lane.worker, envs, self.call_name, limit)
                self.driver.disconnect(index)

    def _confirm_stall(self, lane: WorkerSlot) -> bool:
        """For workers whose progress takes time to be seen."""
        return True

    def _close_shards(self, timeout: float | None) -> bool:
        for lane in self.lanes.values():
            lane.worker.channel.hang_up()
        self._release()
        return self._end_workers(timeout)

    def _end_workers(self, timeout: float | None) -> bool:
        return self._launcher.supervisor_client.close(3.0 if timeout is None else timeout)

    def _release(self) -> None:
        self.driver.close()
        self.lanes.clear()
        self._twins.clear()
        descriptor, self._slots_file = self._slots_file, -1
        if descriptor >= 0:
            os.close(descriptor)

    def disown(self) -> None:
        """Lets go, in a forked child, of what belongs to its parent."""
        self._launcher.supervisor_client.forget()
        if not self.has_let_go:
            self.is_closed = self.has_let_go = self.is_foreign = True
            self._release()


def _fill_standard_descriptors() -> None:
    """If one is closed, a file of ours would take its number, and be printed into."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _disown_all() -> None:
    for backend in list(_backends):
        backend.disown()


os.register_at_fork(after_in_child=_disown_all)
