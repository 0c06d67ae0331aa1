"""Which rows of a batch each env owns: one, or one for each seat of a game."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from gymnasium.utils.env_checker import data_equivalence

if TYPE_CHECKING:
    from fastenv._backends.base import Call

# A game answers these with one result for each of its rows.
_BY_SEAT = ("action_masks",)


class Rows:
    """The API counts rows, and the engine counts envs. Without games the two are the same."""

    def __init__(self, agents: Sequence[Sequence[Any]]) -> None:
        """``agents`` has, for each env, the agent of each of its rows."""
        self.has_games = any(len(own) > 1 for own in agents)
        self.firsts = [0, *itertools.accumulate(map(len, agents))]
        self.count = self.firsts[-1]
        self.env_ids = [env_id for env_id, own in enumerate(agents) for _ in own]
        self.agents = [agent for own in agents for agent in own]

    def of(self, env_id: int) -> range:
        return range(self.firsts[env_id], self.firsts[env_id + 1])

    def of_all(self, env_ids: Iterable[int]) -> list[int]:
        if not self.has_games:
            return list(env_ids)
        return [row for env_id in env_ids for row in self.of(env_id)]

    def owners(self, rows: Sequence[int]) -> Sequence[int]:
        """The envs of these rows, in order. A game is named once."""
        return list(dict.fromkeys(self.env_ids[row] for row in rows)) if self.has_games else rows

    def whole_owners(self, rows: Sequence[int], action: str) -> Sequence[int]:
        """As ``owners``, for what cannot be done to part of a game."""
        env_ids = self.owners(rows)
        if self.has_games and (missing := set(self.of_all(env_ids)).difference(rows)):
            game = self.env_ids[min(missing)]
            raise ValueError(
                f"{action} needs all of a game's rows or none, and lacks row {min(missing)}; "
                f"game {game} has the rows {list(self.of(game))}"
            )
        return env_ids

    def by_env(self, call: Call) -> Call:
        """A call to some rows as a call to their envs."""
        if not self.has_games:
            return call
        games = call._replace(env_ids=self.owners(call.env_ids), rows=call.env_ids)
        if not isinstance(call.arguments, list):
            return games
        arguments: dict[int, tuple[Any, ...]] = {}
        for row, own in zip(call.env_ids, call.arguments, strict=True):
            first = arguments.setdefault(self.env_ids[row], own)
            if not all(map(_is_same, first, own)):
                raise ValueError(
                    f"{call.name} got different values for the rows of game {self.env_ids[row]}, "
                    "which is one object; give its rows the same value, or choose one of them"
                )
        return games._replace(arguments=list(arguments.values()))

    def by_row(self, call: Call, rows: Sequence[int], results: list[Any]) -> list[Any]:
        """The results of what ``by_env`` returned, for the rows that were asked."""
        answers = dict(zip(call.env_ids, results, strict=True))
        env_ids, firsts = self.env_ids, self.firsts
        if call.name in _BY_SEAT:
            return [answers[env_ids[row]][row - firsts[env_ids[row]]] for row in rows]
        return [answers[env_ids[row]] for row in rows]


def checked_rows(agents: Sequence[Sequence[Any]], env_count: int) -> Rows:
    """Past the envs' own, ``agents`` may have those of their spares."""
    rows = Rows(agents[:env_count])
    for number, own in enumerate(agents):
        if rows.has_games and len(own) == 1:
            raise ValueError(
                f"env {number % env_count} has one row, and others are games with several; "
                "give each kind a batch of its own"
            )
        if list(own) != list(agents[number % env_count]):
            raise ValueError(
                f"the spare of env {number % env_count} has the agents {list(own)}, but that env "
                f"has {list(agents[number % env_count])}; make them alike"
            )
    return rows


def _is_same(one: Any, other: Any) -> bool:
    return one is other or bool(data_equivalence(one, other, exact=True))
