"""Hidden resets: each row has two envs, its twins, and one resets while the other plays."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastenv._backends.base import Call, raise_first
from fastenv._backends.worker_backend import WorkerBackend
from fastenv._common.seeds import derived_seed
from fastenv._engine.episodes import Episodes
from fastenv._engine.rebuilder import Rebuilder
from fastenv._engine.record import Keywords
from fastenv._worker.runner import PREPARED_KEY


class _Prepared(NamedTuple):
    """The reset that a resting twin has been asked for."""

    episode_index: int  # As a schedule counts episodes.
    scheduled: dict[str, Any]
    keywords: dict[str, Any]


@dataclass
class _Pair:
    base_seed: int = field(default_factory=lambda: int(np.random.default_rng().integers(2**62)))
    episode: int = -1  # Since the last seeded reset. The even ones are the first twin's.
    planned_after: int | None = None  # The count of finished episodes that it follows.
    prepared: _Prepared | None = None


class Spares:
    """A twin's reset is only made early. The command that uses it has the same keywords, so a twin
    that was rebuilt meanwhile resets again, to the same effect."""

    def __init__(self, backend: WorkerBackend, rebuilder: Rebuilder, episodes: Episodes) -> None:
        self._backend = backend
        self._ledger = backend.driver.env_ledger
        self._rebuilder = rebuilder
        self._episodes = episodes
        self._pairs = [_Pair() for _ in range(backend.count)]

    def separate_logs(self, env_ids: list[int]) -> None:
        """Builds these envs' twins one after the other, since both have opened the same file."""
        for twin in (1, 0):
            for env_id in env_ids:
                self._backend.switch_twin(env_id, twin)
                self._rebuilder.request(env_id)
            self._rebuilder.rebuild()

    def scheduled(self, env_id: int, index: int) -> dict[str, Any]:
        """The schedule's keywords, for which it was most likely asked an episode ago."""
        prepared = self._pairs[env_id].prepared
        if prepared is not None and prepared.episode_index == index:
            return prepared.scheduled
        return self._episodes.scheduled(env_id, index)

    def take_over(self, env_id: int, own: Keywords, keywords: dict[str, Any]) -> None:
        """Gives the row to the twin that plays next, and completes the keywords of its reset."""
        pair = self._pairs[env_id]
        _, _, count, _, _, has_finished = self._ledger.account(env_id)
        if own.get("seed") is not None:
            pair.episode = 0
        elif not has_finished or pair.planned_after != count:  # Or its last plan was never sent.
            pair.episode += 1
        pair.planned_after = count if has_finished else None
        if keywords.get("seed") is None:
            keywords["seed"] = derived_seed(pair.base_seed, env_id, pair.episode)
        else:
            pair.base_seed = keywords["seed"]
        prepared, pair.prepared = pair.prepared, None
        if prepared is not None and prepared.episode_index == self._ledger.next_index(env_id):
            keywords[PREPARED_KEY] = all(value is None for value in own.values())
        if not self._backend.switch_twin(env_id, pair.episode % 2):
            self._rebuilder.request(env_id)

    def prepare_next(self, env_ids: Iterable[int]) -> None:
        for env_id in env_ids:
            pair = self._pairs[env_id]
            index = self._ledger.next_index(env_id) + 1
            scheduled = self._episodes.scheduled(env_id, index)
            keywords = dict(scheduled)
            if keywords.get("seed") is None:
                keywords["seed"] = derived_seed(pair.base_seed, env_id, pair.episode + 1)
            self._prepare(env_id, _Prepared(index, scheduled, keywords))

    def repeat_setter(self, call: Call) -> None:
        """Repeats a setter on the resting twins, which then reset again so that it takes effect."""
        backend = self._backend
        slots = dict(enumerate(map(backend.resting_slot, call.env_ids)))
        shards = {position: slot.index for position, slot in slots.items() if slot is not None}
        if not shards:
            return
        repeat = call.only(list(shards))._replace(shards=list(shards.values()))
        # Forgotten first, so that an error cannot leave a reset from before the change in use.
        undone = {env_id: self._pairs[env_id].prepared for env_id in repeat.env_ids}
        for env_id in undone:
            self._pairs[env_id].prepared = None
        backend.start_call(repeat)
        dead_workers = backend.wait(None)
        faults = backend.collect_call()[1]
        self._rebuilder.restart(dead_workers)
        raise_first(faults)
        for env_id, prepared in undone.items():
            if prepared is not None:
                self._prepare(env_id, prepared)

    def _prepare(self, env_id: int, prepared: _Prepared) -> None:
        if (slot := self._backend.resting_slot(env_id)) is not None:
            self._backend.driver.post("prepare", env_id, (prepared.keywords,), slot.index)
        self._pairs[env_id].prepared = prepared
