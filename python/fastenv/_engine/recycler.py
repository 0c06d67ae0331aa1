"""Deciding when a worker is replaced, for simulators that leak."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping

from fastenv._backends.worker_backend import WorkerBackend, WorkerSlot
from fastenv._common.errors import name_envs
from fastenv._common.options import Options
from fastenv._engine.rebuilder import Rebuilder
from fastenv._engine.record import Records

logger = logging.getLogger("fastenv")


class Recycler:
    """Each env of a worker moves to a new one at its next reset. The old one ends after the last.

    The counts are kept in the envs' records and not by process, so that a snapshot restored into
    other processes recycles at the same resets.
    """

    def __init__(
        self, backend: WorkerBackend, records: Records, rebuilder: Rebuilder, options: Options
    ) -> None:
        self._backend = backend
        self._records = records
        self._rebuilder = rebuilder
        self._max_episodes = options.get("recycle_after_episodes")
        self._max_bytes = options.get("recycle_above_bytes")
        self.has_limits = self._max_episodes is not None or self._max_bytes is not None

    def count_episodes(self, env_ids: Iterable[int]) -> None:
        """For envs about to be reset. An episode counts whether it ended or is being cut short."""
        if not self.has_limits:
            return
        lengths, slots = self._backend.driver.env_ledger.lengths(), {}
        for env_id in env_ids:
            record, slot = self._records[env_id], self._backend.slot_of(env_id)
            if lengths[env_id] > 0 and not record.needs_recycling[slot.place.twin]:
                record.episodes_in_worker[slot.place.twin] += 1
                slots[slot.index] = slot
        for slot in slots.values():
            self._check(slot)

    def request(self, env_id: int) -> None:
        self._records[env_id].needs_recycling[self._backend.slot_of(env_id).place.twin] = True

    def move(self, env_ids: Iterable[int]) -> list[int]:
        """Has those of these envs that need it rebuilt in a new worker, and returns them."""
        moving = []
        for env_id in env_ids:
            record, twin = self._records[env_id], self._backend.slot_of(env_id).place.twin
            if record.needs_recycling[twin]:
                self._rebuilder.request(env_id, in_new_worker=True)
                record.episodes_in_worker[twin], record.needs_recycling[twin] = 0, False
                moving.append(env_id)
        return moving

    def group_of(self, env_id: int) -> tuple[int, int] | None:
        """The first and the number of the envs whose episodes are counted together, if any are."""
        env_ids = self._backend.slot_of(env_id).place.env_ids
        return None if self._max_episodes is None else (min(env_ids), len(env_ids))

    def regroup(self, needs_recycling: Mapping[int, bool]) -> bool:
        """Before a restore, has envs share workers as they did, so that a crash costs the same.

        Returns whether any env was rebuilt for that.
        """
        has_moved = False
        places = {id(slot.place): slot.place for slot in self._backend.worker_slots.values()}
        for place in places.values():
            if not all(env_id in needs_recycling for env_id in place.env_ids):
                continue
            pairs = {
                (needs_recycling[each], self._backend.slot_of(each).index) for each in place.env_ids
            }
            if len(pairs) == len(dict(pairs)) == len({index for _, index in pairs}):
                continue  # Each group has one worker, and each worker one group.
            for group in (True, False):
                self._backend.drain(place)
                for env_id in place.env_ids:
                    if needs_recycling[env_id] is group:
                        self._rebuilder.request(env_id, in_new_worker=True)
                self._rebuilder.rebuild()
            has_moved = True
        return has_moved

    def _check(self, slot: WorkerSlot) -> None:
        place, twin = slot.place, slot.place.twin
        records = [self._records[env_id] for env_id in place.env_ids]
        episodes = sum(r.episodes_in_worker[twin] for r in records if not r.needs_recycling[twin])
        if self._max_episodes is not None and episodes >= self._max_episodes:
            reason = f"after {episodes} episodes"
        elif self._max_bytes and (resident := slot.worker.resident_bytes()) > self._max_bytes:
            reason = f"at {resident:,} bytes"
        else:
            return
        logger.info("recycling the worker of %s %s", name_envs(place.env_ids), reason)
        for record in records:
            record.needs_recycling[twin] = True
        self._backend.drain(place)
