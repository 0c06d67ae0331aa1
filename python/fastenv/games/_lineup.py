"""Checks the seats, teams and pools of opponents that a user names."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from fastenv._adapters.pettingzoo.protocol import game_name, is_game, seats_of
from fastenv.games._players import checked_agent, name_of

Team = list[Any]


def check_game(game: Any, source: str) -> None:
    if not is_game(game):
        raise TypeError(
            f"{source} {game!r:.80}, which is not a PettingZoo game; give an AECEnv or a "
            "ParallelEnv, such as pettingzoo.make or fastenv.games.from_lists returns"
        )


def seat_named(game: Any, seat: Any, meant_for: str) -> Any:
    """A seat from its name, or from its place in ``possible_agents``."""
    seats = seats_of(game)
    if seat in seats:
        return seats[seats.index(seat)]
    if isinstance(seat, Integral) and not isinstance(seat, bool) and 0 <= int(seat) < len(seats):
        return seats[int(seat)]
    raise ValueError(
        f"{game_name(game)} has no seat {seat!r:.80} for {meant_for}; its seats are {seats}"
    )


def team_of(game: Any, seats: Any, meant_for: str) -> Team:
    is_many = isinstance(seats, (list, tuple, range)) and seats not in seats_of(game)
    team = [seat_named(game, seat, meant_for) for seat in (seats if is_many else [seats])]
    if not team or len(set(team)) != len(team):
        raise ValueError(
            f"{seats!r:.80} is not valid for {meant_for} in {game_name(game)}: "
            "give at least one seat, and each only once"
        )
    return team


def teams_of(game: Any, teams: Any) -> list[Team]:
    """With None, each seat is a team of one."""
    if teams is None:
        return [[seat] for seat in seats_of(game)]
    if not isinstance(teams, (list, tuple)) or not teams:
        raise TypeError(f"teams={teams!r:.80} is not valid: give a list of lists of seats")
    return [team_of(game, team, "a team") for team in teams]


class OpponentPool(NamedTuple):
    agents: list[Any]
    shares: list[float]

    def draw(self, generator: np.random.Generator) -> Any:
        if len(self.agents) == 1:
            return self.agents[0]
        return self.agents[generator.choice(len(self.agents), p=self.shares)]


def pools_of(game: Any, opponents: Any, open_seats: Sequence[Any]) -> dict[Any, OpponentPool]:
    """A pool for each seat that an opponent may have to fill."""
    if not isinstance(opponents, Mapping):
        return dict.fromkeys(open_seats, _pool(game, opponents, open_seats))
    pools = {}
    for key, given in opponents.items():
        agent = f"the agent {name_of(given)!r}" if not isinstance(given, list) else "a pool"
        seat = seat_named(game, key, agent)
        if seat in pools or seat not in open_seats:
            holder = "another opponent" if seat in pools else "a learner"
            raise ValueError(
                f"seat {seat!r} of {game_name(game)} is given both to {holder} and to {agent}; "
                "give each seat once"
            )
        pools[seat] = _pool(game, given, [seat])
    for seat in open_seats:
        if seat not in pools:
            raise ValueError(
                f"seat {seat!r} of {game_name(game)} has no agent when no learner sits there; "
                f"give it an opponent, as in {{{seat!r}: 'random'}}"
            )
    return pools


def _pool(game: Any, given: Any, seats: Sequence[Any]) -> OpponentPool:
    place = f"seat {' and '.join(map(repr, seats)) or 'none'}"
    entries = [
        entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, 1.0)
        for entry in (given if isinstance(given, list) else [given])
    ]
    agents = [checked_agent(agent, game, place) for agent, _ in entries]
    for agent, (_, weight) in zip(agents, entries, strict=True):
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(
                f"the agent {name_of(agent)!r} in {place} of {game_name(game)} has the weight "
                f"{weight!r:.80}; a pool is a list of agents or of (agent, weight), with weights "
                "of 0 or more"
            )
    total = sum(float(weight) for _, weight in entries)
    if not total:
        raise ValueError(
            f"{place} of {game_name(game)} has no agent; give its pool one with a weight above 0"
        )
    return OpponentPool(agents, [float(weight) / total for _, weight in entries])
