"""The keywords of each reset: the user's, the schedule's, and derived seeds."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from fastenv._backends.base import Backend
from fastenv._backends.worker_backend import WorkerBackend
from fastenv._common.interrupts import interrupts_deferred
from fastenv._common.options import Options
from fastenv._common.seeds import DrawnSeed
from fastenv._engine.episodes import Episodes
from fastenv._engine.rebuilder import Rebuilder
from fastenv._engine.record import Keywords, Records
from fastenv._engine.recycler import Recycler
from fastenv._engine.spares import Spares
from fastenv._worker.runner import PREPARED_KEY


class ResetPlanner:
    """A reset is also when a spare takes over, and when an env moves to a new worker."""

    def __init__(
        self,
        backend: Backend,
        records: Records,
        rebuilder: Rebuilder,
        episodes: Episodes,
        options: Options,
    ) -> None:
        self._ledger = backend.driver.env_ledger
        self._records = records
        self._rebuilder = rebuilder
        self._episodes = episodes
        self.recycler = self.spares = None
        if isinstance(backend, WorkerBackend):
            self.recycler = Recycler(backend, records, rebuilder, options)
            if "spare_fns" in options:
                self.spares = Spares(backend, rebuilder, episodes)
        self.replaces_envs = bool(self.spares or (self.recycler and self.recycler.has_limits))
        # Whether the driver must leave every autoreset to the scheduler.
        self.plans_autoresets = self.replaces_envs or episodes.is_scheduled
        if self.plans_autoresets:
            backend.driver.defer_resets()
            backend.driver.watch_episodes()

    def until_sent(self) -> AbstractContextManager[None]:
        """Defers Ctrl-C where a dropped plan would count episodes again and lose derived seeds."""
        recycles = self.recycler is not None and self.recycler.has_limits
        return interrupts_deferred() if recycles else nullcontext()

    def plan(self, given: Mapping[int, Keywords]) -> dict[int, Keywords]:
        """What is given overrides the schedule, unless it is None."""
        if self.recycler is not None:
            self.recycler.count_episodes(given)
        keywords = {env_id: self._keywords(env_id, own) for env_id, own in given.items()}
        for env_id in self.recycler.move(keywords) if self.recycler else ():
            if keywords[env_id].get("seed") is None:
                keywords[env_id]["seed"] = self._records[env_id].derive_seed(env_id)
        self._rebuilder.rebuild()
        if self.spares is not None:
            self.spares.prepare_next(keywords)
        return {**keywords}

    def retry(self, env_id: int) -> Keywords:
        """For a reset that failed. A derived seed may be what keeps failing."""
        record = self._records[env_id]
        keywords = record.sent_reset or {}
        is_derived = keywords.get("seed") is not None and not record.has_users_seed
        if is_derived and record.failures_in_a_row > 1:
            return {**keywords, "seed": record.derive_seed(env_id)}
        return keywords

    def with_restart_seed(self, env_id: int, keywords: Keywords) -> Keywords:
        record = self._records[env_id]
        if record.restart_seed is None or keywords.get("seed") is not None:
            return keywords
        # If a call has already made the new env reset with these keywords, that reset serves.
        is_plain = record.scheduled_options is None and all(v is None for v in keywords.values())
        return {**keywords, "seed": record.restart_seed, PREPARED_KEY: is_plain}

    def _keywords(self, env_id: int, own: Keywords) -> dict[str, Any]:
        record, merged = self._records[env_id], dict(own)
        if self._episodes.is_scheduled:
            source = self.spares or self._episodes
            scheduled = source.scheduled(env_id, self._ledger.next_index(env_id))
            merged |= {name: value for name, value in scheduled.items() if _is_unset(own, name)}
            record.scheduled_options = scheduled.get("options")
        record.has_users_seed = not _is_unset(merged, "seed")
        if isinstance(merged.get("seed"), DrawnSeed):
            merged["seed"] = int(merged["seed"])
        if self.spares is not None:
            self.spares.take_over(env_id, own, merged)
        record.note_seed(merged.get("seed"))
        return merged


def _is_unset(keywords: Keywords, name: str) -> bool:
    value = keywords.get(name)
    return value is None or isinstance(value, DrawnSeed) or (name == "options" and value == {})
