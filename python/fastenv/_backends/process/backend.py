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
from typing import Any

import fastenv._core as _core
from fastenv._backends.base import Backend, Call, Fault, Rules
from fastenv._backends.placement import Place, check_room, split
from fastenv._backends.process import diagnosis
from fastenv._backends.process.launcher import Launcher
from fastenv._backends.process.start_method import prepare_start
from fastenv._backends.process.supervisor_client import Worker
from fastenv._common.limits import START_SECONDS
from fastenv._common.pickling import dumps_for_worker
from fastenv._spaces.layout import Layout
from fastenv._worker.building import BuildRequest, Outcome
from fastenv._worker.deadline import UNTIMED_TICKET
from fastenv._worker.recipe import Description, Recipe
from fastenv._worker.script_streams import read_script_seeds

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

    is_remote = False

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
        self._doubts: dict[int, str] = {}  # Of envs that were built beside others.
        self._builds = [0] * len(recipes)
        must_be_clean = self.is_remote or any(place.environ for place in places)
        forks = start_method == "fork" if start_method or must_be_clean else None
        _fill_standard_descriptors()
        self._source, self._pickles = prepare_start(recipes, read_script_seeds(self), forks=forks)
        self._slots_file = _core.anonymous_file()
        self._launcher = Launcher(self._slots_file, self._source, places, start_method, env_timeout)
        _backends.add(self)

    def start(self) -> None:
        for place in self._places:
            self._add_place(place)

    def _add_place(self, place: Place) -> int:
        lane = self.add_worker(place)
        for env_id in place.env_ids:
            if place.twin == 0:
                self.assign(env_id, lane)
            if self._twins:
                self._twins[env_id][place.twin : place.twin + 1] = [self.lanes[lane]]
        return lane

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
        """A worker may decline envs, which then get further workers in another round."""
        built: dict[int, Description] = {}
        call = self.for_every_copy(Call("load_and_build", range(self.count), (), "construction"))
        while call.env_ids:
            call = self._with_requests(call, is_first=True)
            declined: dict[int, dict[int, str | None]] = {}  # By lane.
            for at, outcome in enumerate(self.call(call)):
                env_id, (description, doubt) = call.env_ids[at], Outcome(*outcome)
                if description is None:
                    declined.setdefault(self._lane_in(call, at).index, {})[env_id] = doubt
                    continue
                built[call.arguments_at(at)[0]] = description
                if doubt is not None and self._lane_in(call, at).place.checks_envs:
                    self._doubts[env_id] = doubt
            call = self._move(declined)
        return [built[number] for number in range(len(built))]

    def _move(self, declined: dict[int, dict[int, str | None]]) -> Call:
        """Starts workers for these envs, and returns the call that builds them there."""
        places = []
        for index, doubts in declined.items():
            lane = self.lanes[index]
            places += split(lane.place, doubts)
            lane.place = lane.place._replace(env_ids=range(lane.place.env_ids[0], min(doubts)))
            if not lane.place.env_ids:
                self.retire_worker(index)
        if places:
            check_room(places, is_local=not self.is_remote)
        env_ids = [env_id for place in places for env_id in place.env_ids]
        lanes = [lane for place in places for lane in [self._add_place(place)] * len(place.env_ids)]
        return Call("load_and_build", env_ids, (), "construction", lanes)

    def build_call(self, env_ids: Sequence[int]) -> Call:
        return self._with_requests(Call("load_and_build", env_ids, (), "construction"))

    def _lane_in(self, call: Call, at: int) -> WorkerSlot:
        return self.lanes[call.lanes[at] if call.lanes else self.lane_of[call.env_ids[at]]]

    def _with_requests(self, call: Call, *, is_first: bool = False) -> Call:
        requests: list[tuple[Any, ...]] = []
        for at, env_id in enumerate(call.env_ids):
            place = self._lane_in(call, at).place
            number = place.twin * self.count + env_id
            self._builds[number] += not is_first
            pickled = self._pickles[number] if self._pickles else None
            may_defer = is_first and place.checks_envs
            requests.append(tuple(BuildRequest(number, pickled, may_defer, self._builds[number])))
        return call._replace(arguments=requests)

    def placement(self) -> list[dict[str, Any]]:
        numbers = {index: number for number, index in enumerate(sorted(self.lanes))}
        return [
            {"worker": numbers[index], "reason": self._doubts.get(env_id, lane.place.reason)}
            for env_id, index in enumerate(self.lane_of)
            if (lane := self.lanes.get(index))
        ]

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
        return self._launcher.supervisor_client.close(timeout)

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
