"""Which rows of a batch each env owns: one, one for each seat of a game, or a block's."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence, Sized
from typing import TYPE_CHECKING, Any

from gymnasium.utils.env_checker import data_equivalence

if TYPE_CHECKING:
    from fastenv._backends.base import Call

# What a game, or a block, answers with one result for each of its rows.
_BY_SEAT = ("action_masks",)
_BY_BLOCK_ROW = (*_BY_SEAT, "render")
_READS = ("get", "is_wrapped")  # Of the EnvRunner's methods.


class Rows:
    """The API counts rows, and the engine counts envs. Unless grouped, the two are the same."""

    def __init__(self, agents: Sequence[Sequence[Any]], *, has_blocks: bool = False) -> None:
        """``agents`` has, for each env, the agent of each of its rows."""
        self.has_blocks = has_blocks
        self.has_games = not has_blocks and any(len(own) > 1 for own in agents)
        self.are_grouped = self.has_games or has_blocks
        self._group = "batched env" if has_blocks else "game"
        self._by_row = _BY_BLOCK_ROW if has_blocks else _BY_SEAT
        self.firsts = [0, *itertools.accumulate(map(len, agents))]
        self.count = self.firsts[-1]
        self.env_ids = [env_id for env_id, own in enumerate(agents) for _ in own]
        self.agents = [agent for own in agents for agent in own]

    def of(self, env_id: int) -> range:
        return range(self.firsts[env_id], self.firsts[env_id + 1])

    def slice_of(self, env_id: int) -> slice:
        return slice(self.firsts[env_id], self.firsts[env_id + 1])

    def of_all(self, env_ids: Iterable[int]) -> list[int]:
        if not self.are_grouped:
            return list(env_ids)
        return [row for env_id in env_ids for row in self.of(env_id)]

    def owners(self, rows: Sequence[int]) -> Sequence[int]:
        """The envs of these rows, in order. Each is named once."""
        return list(dict.fromkeys(self.env_ids[row] for row in rows)) if self.are_grouped else rows

    def whole_owners(self, rows: Sequence[int], action: str) -> Sequence[int]:
        """As ``owners``, for what cannot be done to part of a game or a block."""
        env_ids = self.owners(rows)
        if self.are_grouped and (missing := set(self.of_all(env_ids)).difference(rows)):
            env_id = self.env_ids[min(missing)]
            own = self.of(env_id)
            raise ValueError(
                f"{action} needs all of a {self._group}'s rows or none, and lacks row "
                f"{min(missing)}; {self._group} {env_id} has the rows "
                + (f"{own[0]} to {own[-1]}" if self.has_blocks else str(list(own)))
            )
        return env_ids

    def by_env(self, call: Call) -> Call:
        """A call to some rows as a call to their envs."""
        if not self.are_grouped:
            return call
        if self.has_blocks and call.name not in self._by_row and call.method not in _READS:
            self.whole_owners(call.env_ids, call.name)
        games = call._replace(env_ids=self.owners(call.env_ids), rows=call.env_ids)
        if not isinstance(call.arguments, list):
            return games
        arguments: dict[int, tuple[Any, ...]] = {}
        for row, own in zip(call.env_ids, call.arguments, strict=True):
            first = arguments.setdefault(self.env_ids[row], own)
            if not all(map(_is_same, first, own)):
                raise ValueError(
                    f"{call.name} got different values for the rows of {self._group} "
                    f"{self.env_ids[row]}, which is one object; give its rows the same value"
                    + (", or choose one of them" if self.has_games else "")
                )
        return games._replace(arguments=list(arguments.values()))

    def by_row(self, call: Call, rows: Sequence[int], results: list[Any]) -> list[Any]:
        """The results of what ``by_env`` returned, for the rows that were asked."""
        answers: dict[int, Any] = dict(zip(call.env_ids, results, strict=True))
        env_ids, firsts = self.env_ids, self.firsts
        if call.name in self._by_row and not all(each is None for each in results):
            for env_id, answer in answers.items():
                if not isinstance(answer, Sized) or len(answer) != len(self.of(env_id)):
                    raise ValueError(
                        f"{call.name}() of {self._group} {env_id} returned {answer!r:.80}; return "
                        f"one result for each of its {len(self.of(env_id))} rows"
                    )
            return [answers[env_ids[row]][row - firsts[env_ids[row]]] for row in rows]
        return [answers[env_ids[row]] for row in rows]


def checked_rows(agents: Sequence[Sequence[Any]], env_count: int, *, has_blocks: bool) -> Rows:
    """Past the envs' own, ``agents`` may have those of their spares."""
    rows = Rows(agents[:env_count], has_blocks=has_blocks)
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
