"""The orders for resets that the caller has a say in: schedules, spares and recycling."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from fastenv._backends.base import Backend
from fastenv._backends.process.backend import ProcessBackend
from fastenv._common.options import Options
from fastenv._core import Command
from fastenv._engine.episodes import Episodes
from fastenv._engine.recovery import Recovery
from fastenv._engine.recycling import Recycling
from fastenv._engine.spares import Spares
from fastenv._spaces.layout import Layout

Commands = dict[int, tuple[Command, Any]]


class DrawnSeed(int):
    """A seed that a face drew at random for want of one, so a schedule's comes first."""


class Resets:
    def __init__(
        self, backend: Backend, layout: Layout, episodes: Episodes, options: Options
    ) -> None:
        self._ledger = backend.driver.env_ledger
        self._episodes = episodes
        self._is_seeded_by_user: dict[int, bool] = {}  # Of each env's last ordered reset.
        recycles = "recycle_after_episodes" in options or "recycle_above_bytes" in options
        moves_envs = recycles or "spare_fns" in options
        backend.tolerates_losses = options.get("on_failure") == "restart"
        self.recovery = self.spares = self._recycling = None
        if moves_envs or backend.tolerates_losses:
            self.recovery = Recovery(backend, layout, options)
            backend.driver.watch_episodes()
        if self.recovery is not None and isinstance(backend, ProcessBackend):
            if recycles:
                self._recycling = Recycling(backend, self.recovery, options)
            if "spare_fns" in options:
                self.spares = Spares(backend, self.recovery, episodes)
        # Whether the core must leave every autoreset to the caller.
        self.are_ordered = moves_envs or episodes.is_scheduled
        if self.are_ordered:
            backend.driver.defer_resets()

    def automatic(self, env_ids: Iterable[int]) -> Commands:
        return self.orders({env_id: {} for env_id in env_ids})

    def orders(self, given: Mapping[int, Mapping[str, Any]]) -> Commands:
        """What is given overrides the schedule, unless it is None."""
        if not given:
            return {}
        if self._recycling is not None:
            lengths = self._ledger.lengths()
            self._recycling.note_episodes(each for each in given if lengths[each] > 0)
        keywords = {env_id: self._keywords(env_id, own) for env_id, own in given.items()}
        if self.recovery is not None:
            for env_id in self._recycling.move(keywords) if self._recycling else ():
                if keywords[env_id].get("seed") is None:
                    keywords[env_id]["seed"] = self.recovery.fresh_seed(env_id)
            if self.spares is not None:
                self.recovery.mend()
                self.spares.prepare_next(keywords)
        return {env_id: (Command.RESET, own or None) for env_id, own in keywords.items()}

    def again(self, env_id: int, order: tuple[Command, Any]) -> tuple[Command, Any]:
        """An order that failed. A seed that the user did not choose may be what keeps failing."""
        assert self.recovery is not None
        kind, keywords = order
        has_seed = kind is Command.RESET and keywords and keywords.get("seed") is not None
        if has_seed and not self._is_seeded_by_user[env_id] and self.recovery.keeps_failing(env_id):
            return kind, {**keywords, "seed": self.recovery.fresh_seed(env_id)}
        return order

    def _keywords(self, env_id: int, own: Mapping[str, Any]) -> dict[str, Any]:
        spares = self.spares
        scheduled = (spares or self._episodes).scheduled(env_id, self._ledger.next_index(env_id))
        merged = dict(own) | {
            name: value for name, value in scheduled.items() if _is_unset(own, name)
        }
        self._is_seeded_by_user[env_id] = not _is_unset(merged, "seed")
        if isinstance(merged.get("seed"), DrawnSeed):
            merged["seed"] = int(merged["seed"])
        if spares is not None:
            spares.take_over(env_id, own, merged)
        if self.recovery is not None:
            self.recovery.note_reset(env_id, merged.get("seed"), scheduled.get("options"))
        return merged


def _is_unset(keywords: Mapping[str, Any], name: str) -> bool:
    value = keywords.get(name)
    return value is None or isinstance(value, DrawnSeed) or (name == "options" and value == {})
