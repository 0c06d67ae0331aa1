"""What backends with worker processes share, wherever the processes run."""

from __future__ import annotations

import copy
import itertools
import os
import pickle
import time
import weakref
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import fastenv._core as _core
from fastenv._backends.base import Backend, Build, Call, Fault, Feature, Rules
from fastenv._backends.placement import Place, check_room, split
from fastenv._backends.process import diagnosis
from fastenv._common.limits import START_SECONDS
from fastenv._common.pickling import dumps_for_worker
from fastenv._spaces.layout import Layout
from fastenv._worker.deadline import UNTIMED_TICKET
from fastenv._worker.recipe import BuildRequest, Description, Outcome, Recipe

if TYPE_CHECKING:
    from fastenv._backends.process.supervisor_client import Worker

# A longer gap between two checks means that the main process was not waiting, or was stopped.
_LONGEST_COUNTED_GAP = 0.25
_RETIREMENT_SECONDS = 10.0

_backends: weakref.WeakSet[WorkerBackend] = weakref.WeakSet()


@dataclass
class WorkerSlot:
    """A worker, as the shard with that index in the driver."""

    index: int
    worker: Worker
    place: Place
    error: BaseException | None = None  # Why the worker is gone. Only copies are raised.
    ticket: int = -1
    checked_at: float = 0.0
    stalled_for: float = 0.0
    is_draining: bool = False  # It takes no more envs, and ends when its last has moved out.


class WorkerBackend(Backend):
    """``recipes`` has one for each env, and then one for each spare."""

    supports = Feature.PYTHON_ENVS | Feature.POOL | Feature.WORKERS
    is_remote = False

    def __init__(
        self,
        recipes: Sequence[Recipe],
        rules: Rules,
        places: list[Place],
        start_method: str | None,
        env_timeout: float | None,
    ) -> None:
        # Not at the top, where they would be half of `import fastenv`.
        from fastenv._backends.process.start_method import prepare_start
        from fastenv._worker.script_streams import read_script_seeds

        codec = _core.Codec.between_processes(dumps_for_worker, pickle.loads)
        super().__init__(places[-1].env_ids.stop, rules, codec)
        self.worker_slots: dict[int, WorkerSlot] = {}
        self.shard_of = [0] * self.count
        # With spares, where each of an env's two copies was last known to be.
        self._twins: list[list[WorkerSlot]] = [[] for _ in range(self.count) if places[-1].twin]
        self._places = places
        self._env_timeout = env_timeout
        self._doubts: dict[int, str] = {}  # Of envs that were built beside others.
        must_be_clean = self.is_remote or any(place.environ for place in places)
        forks = start_method == "fork" if start_method or must_be_clean else None
        _fill_standard_descriptors()
        seeds = read_script_seeds(self)
        self.script_seeds = tuple(seeds)
        self._source, self._pickles = prepare_start(recipes, seeds, forks=forks)
        self._slots_file = _core.anonymous_file()

    def start(self) -> None:
        _backends.add(self)
        for place in self._places:
            self._add_place(place)

    def _add_place(self, place: Place) -> int:
        shard = self.add_worker(place)
        for env_id in place.env_ids:
            if place.twin == 0:
                self.assign(env_id, shard)
            if self._twins:
                self._twins[env_id][place.twin : place.twin + 1] = [self.worker_slots[shard]]
        return shard

    def add_worker(self, place: Place, shard: int | None = None) -> int:
        """Starts a worker with no envs, in ``shard`` or in a free one."""
        if shard is None:
            shard = next(index for index in itertools.count() if index not in self.worker_slots)
        worker = self._start_worker(place)
        self.worker_slots[shard] = WorkerSlot(shard, worker, place)
        self.driver.connect(shard, worker.channel)
        return shard

    @abstractmethod
    def _start_worker(self, place: Place) -> Worker: ...

    def shard_for(self, place: Place) -> int:
        """The shard that takes this place's envs in from now on, started if need be."""
        for index, slot in self.worker_slots.items():
            if slot.place is place and not slot.is_draining:
                return index
        return self.add_worker(place)

    def retire_worker(self, shard: int) -> None:
        self.driver.disconnect(shard)
        self.worker_slots.pop(shard).worker.retire(_RETIREMENT_SECONDS)

    def assign(self, env_id: int, shard: int) -> None:
        self.shard_of[env_id] = shard
        self.driver.assign(env_id, shard)

    def worker_pids(self) -> list[int]:
        return [slot.worker.pid for _, slot in sorted(self.worker_slots.items())]

    def slot_of(self, env_id: int) -> WorkerSlot:
        return self.worker_slots[self.shard_of[env_id]]

    def drain(self, place: Place) -> None:
        for slot in self.worker_slots.values():
            slot.is_draining |= slot.place is place

    def envs_of(self, shard: int) -> list[int]:
        return [
            env_id
            for env_id in self.worker_slots[shard].place.env_ids
            if self.shard_of[env_id] == shard
        ]

    def switch_twin(self, env_id: int, twin: int) -> bool:
        """Assigns an env to one of its two copies. Returns whether that copy still exists."""
        playing = self.slot_of(env_id)
        if playing.place.twin == twin:
            return True
        self._twins[env_id][playing.place.twin] = playing
        resting = self.resting_slot(env_id)
        place = self._twins[env_id][twin].place
        self.assign(env_id, resting.index if resting else self.shard_for(place))
        return resting is not None

    def resting_slot(self, env_id: int) -> WorkerSlot | None:
        """Where the copy that is not playing is, unless it has gone with its worker."""
        slot = self._twins[env_id][1 - self.slot_of(env_id).place.twin]
        return slot if self.worker_slots.get(slot.index) is slot and slot.error is None else None

    def for_every_copy(self, call: Call) -> Call:
        if not self._twins:
            return call
        shards = [copies[twin].index for twin in (0, 1) for copies in self._twins]
        return call._replace(env_ids=[*call.env_ids] * 2, shards=shards)

    def build_all(self) -> list[Description]:
        """A worker may decline envs, which then get further workers in another round."""
        built: dict[int, Description] = {}
        call = self.for_every_copy(Call("load_and_build", range(self.count), (), "construction"))
        while call.env_ids:
            call = self._with_requests(call, [Build()] * len(call.env_ids))
            declined: dict[int, dict[int, str | None]] = {}  # By shard.
            for at, outcome in enumerate(self.call(call)):
                env_id, (description, doubt) = call.env_ids[at], Outcome(*outcome)
                if description is None:
                    declined.setdefault(self._slot_in(call, at).index, {})[env_id] = doubt
                    continue
                built[call.arguments_at(at)[0]] = description
                if doubt is not None and self._slot_in(call, at).place.checks_envs:
                    self._doubts[env_id] = doubt
            call = self._move(declined)
        return [built[number] for number in range(len(built))]

    def _move(self, declined: dict[int, dict[int, str | None]]) -> Call:
        """Starts workers for these envs, and returns the call that builds them there."""
        places = []
        for index, doubts in declined.items():
            slot = self.worker_slots[index]
            places += split(slot.place, doubts)
            slot.place = slot.place._replace(env_ids=range(slot.place.env_ids[0], min(doubts)))
            if not slot.place.env_ids:
                self.retire_worker(index)
        if places:
            check_room(places, is_local=not self.is_remote)
        env_ids = [env_id for place in places for env_id in place.env_ids]
        shards = [
            shard for place in places for shard in [self._add_place(place)] * len(place.env_ids)
        ]
        return Call("load_and_build", env_ids, (), "construction", shards)

    def build_call(self, env_ids: Sequence[int], builds: Sequence[Build]) -> Call:
        return self._with_requests(Call("load_and_build", env_ids, (), "construction"), builds)

    def _slot_in(self, call: Call, at: int) -> WorkerSlot:
        return self.worker_slots[
            call.shards[at] if call.shards else self.shard_of[call.env_ids[at]]
        ]

    def _with_requests(self, call: Call, builds: Sequence[Build]) -> Call:
        requests: list[tuple[Any, ...]] = []
        for at, env_id in enumerate(call.env_ids):
            place = self._slot_in(call, at).place
            number = place.twin * self.count + env_id
            pickled = self._pickles[number] if self._pickles else None
            may_defer = not builds[at].rebuilds and place.checks_envs
            requests.append(tuple(BuildRequest(number, pickled, may_defer, *builds[at])))
        return call._replace(arguments=requests)

    def placement(self) -> list[dict[str, Any]]:
        numbers = {index: number for number, index in enumerate(sorted(self.worker_slots))}
        return [
            {"worker": numbers[index], "reason": self._doubts.get(env_id, slot.place.reason)}
            for env_id, index in enumerate(self.shard_of)
            if (slot := self.worker_slots.get(index))
        ]

    def _share_observations(self, layout: Layout) -> _core.Observations:
        return _core.Observations(layout.leaves, self.rows.count, self._slots_file)

    def _dead_workers(self) -> list[Fault]:
        faults = []
        for index in self.driver.lost_shards():
            if slot := self.worker_slots.get(index):
                env_ids = self.envs_of(index)
                named = env_ids or slot.place.env_ids  # It may hold only resting twins.
                slot.error = slot.error or diagnosis.death_of(slot.worker, named, self.call_name)
                faults.append(Fault(env_ids, copy.copy(slot.error)))
        return faults

    def _enforce_deadlines(self) -> None:
        if self._env_timeout is None:
            return
        for index in self.driver.busy_shards():
            slot = self.worker_slots[index]
            ticket, now = slot.worker.channel.progress()[0], time.monotonic()
            gap = min(now - slot.checked_at, _LONGEST_COUNTED_GAP, self._env_timeout / 2)
            is_stalled = ticket == slot.ticket != UNTIMED_TICKET
            slot.stalled_for = slot.stalled_for + gap if is_stalled else 0.0
            slot.ticket, slot.checked_at = ticket, now
            limit = self._env_timeout if ticket else max(self._env_timeout, START_SECONDS)
            if slot.stalled_for > limit and self._confirm_stall(slot):
                envs = self.envs_of(index) or slot.place.env_ids
                slot.error = diagnosis.stall_of(slot.worker, envs, self.call_name, limit)
                self.driver.disconnect(index)

    def _confirm_stall(self, slot: WorkerSlot) -> bool:
        """For workers whose progress takes time to be seen."""
        return True

    def _close_shards(self, timeout: float | None) -> bool:
        for slot in self.worker_slots.values():
            slot.worker.channel.hang_up()
        self._release()
        return self._end_workers(timeout)

    @abstractmethod
    def _end_workers(self, timeout: float | None) -> bool:
        """Returns whether every env had the time to close."""

    def _release(self) -> None:
        self.driver.close()
        self.worker_slots.clear()
        self._twins.clear()
        descriptor, self._slots_file = self._slots_file, -1
        if descriptor >= 0:
            os.close(descriptor)

    def disown(self) -> None:
        """Lets go, in a forked child, of what belongs to its parent."""
        if not self.is_released:
            self.is_closed = self.is_released = self.is_foreign = True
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
