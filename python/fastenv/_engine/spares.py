"""Hidden resets: each row has two envs, and one resets while the other plays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastenv._backends.base import Call
from fastenv._backends.process.backend import ProcessBackend, WorkerSlot
from fastenv._engine.episodes import Episodes
from fastenv._engine.recovery import Recovery, derived_seed
from fastenv._worker.runner import PREPARED_KEY

_SETTERS = ("set_outer", "set_inner")
_METHOD_CALLS = ("invoke", "get_or_invoke")


class _Ahead(NamedTuple):
    """The reset that a resting twin has been asked for."""

    episode_index: int  # As a schedule counts episodes.
    scheduled: dict[str, Any]
    keywords: dict[str, Any]


@dataclass
class _Row:
    base_seed: int = field(default_factory=lambda: int(np.random.default_rng().integers(2**62)))
    episode: int = -1  # Since the last seeded reset. The even ones are the first twin's.
    planned_after: int | None = None  # The count of finished episodes that it follows.
    ahead: _Ahead | None = None


class Spares:
    """A twin's reset is only fetched ahead: the order that uses it has the same keywords, so a
    twin that was rebuilt meanwhile resets again, to the same effect."""

    def __init__(self, backend: ProcessBackend, recovery: Recovery, episodes: Episodes) -> None:
        self._backend = backend
        self._ledger = backend.driver.env_ledger
        self._recovery = recovery
        self._episodes = episodes
        self._rows = [_Row() for _ in range(backend.count)]

    def scheduled(self, env_id: int, index: int) -> dict[str, Any]:
        """The schedule's keywords, for which it was most likely asked an episode ago."""
        ahead = self._rows[env_id].ahead
        if ahead is not None and ahead.episode_index == index:
            return ahead.scheduled
        return self._episodes.scheduled(env_id, index)

    def take_over(self, env_id: int, own: Mapping[str, Any], keywords: dict[str, Any]) -> None:
        """Hands a row to the twin whose turn it is, and completes the keywords of its reset."""
        row = self._rows[env_id]
        _, _, count, _, _, has_finished = self._ledger.account(env_id)
        if own.get("seed") is not None:
            row.episode = 0
        elif not has_finished or row.planned_after != count:  # Or else its order never went out.
            row.episode += 1
        row.planned_after = count if has_finished else None
        if keywords.get("seed") is None:
            keywords["seed"] = derived_seed(row.base_seed, env_id, row.episode)
        else:
            row.base_seed = keywords["seed"]
        ahead, row.ahead = row.ahead, None
        is_plain = all(value is None for value in own.values())
        is_next = ahead is not None and ahead.episode_index == self._ledger.next_index(env_id)
        if ahead is not None and is_plain and is_next:
            keywords[PREPARED_KEY] = keywords["seed"] == ahead.keywords["seed"]
        if not self._backend.switch_twin(env_id, row.episode % 2):
            self._recovery.book_build(env_id)

    def prepare_next(self, env_ids: Iterable[int]) -> None:
        for env_id in env_ids:
            row = self._rows[env_id]
            index = self._ledger.next_index(env_id) + 1
            scheduled = self._episodes.scheduled(env_id, index)
            keywords = dict(scheduled)
            if keywords.get("seed") is None:
                keywords["seed"] = derived_seed(row.base_seed, env_id, row.episode + 1)
            self._prepare(env_id, _Ahead(index, scheduled, keywords))

    def _prepare(self, env_id: int, ahead: _Ahead) -> None:
        if (lane := self._backend.resting_lane(env_id)) is not None:
            self._backend.driver.post("prepare", env_id, (ahead.keywords,), lane.index)
        self._rows[env_id].ahead = ahead

    def set_twins(self, call: Call, refused_by: set[int]) -> None:
        """Repeats a setter on the resting twins, which then reset afresh to take it in."""
        is_setter = call.method in _SETTERS or (
            call.method in _METHOD_CALLS and call.name.startswith("set_")
        )
        lanes: dict[int, WorkerSlot] = {}
        for position, env_id in enumerate(call.env_ids if is_setter else ()):
            if env_id not in refused_by and (lane := self._backend.resting_lane(env_id)):
                lanes[position] = lane
        if not lanes:
            return
        repeat = call.only(list(lanes))._replace(lanes=[lane.index for lane in lanes.values()])
        # Forgotten first, so that an error cannot leave a reset from before the change in use.
        undone = {env_id: self._rows[env_id].ahead for env_id in repeat.env_ids}
        for env_id in undone:
            self._rows[env_id].ahead = None
        self._recovery.call_or_repair(repeat)
        for env_id, ahead in undone.items():
            if ahead is not None:
                self._prepare(env_id, ahead)
