"""Many games between some agents, played in workers."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from fastenv._adapters.pettingzoo.protocol import game_name, seats_of
from fastenv._api.hosted import HostedObjects
from fastenv._backends.placement import place_workers
from fastenv._common.errors import marking
from fastenv._common.global_streams import GlobalStreams
from fastenv._common.options import Cluster, Options, StartMethod, check_options, whole_number
from fastenv._common.seeds import check_seed
from fastenv.games._lineup import Team, check_game, teams_of
from fastenv.games._match import Demonstration, Match, MatchSetup, TournamentConfig, WinnersFn, play
from fastenv.games._players import checked_agent, name_of
from fastenv.games._results import Results, summarize

# Enough to even out long and short games, and few enough for their demonstrations to fit a reply.
_GAMES_PER_CALL = 32


def tournament(
    game_fn: Callable[[], Any],
    agents: Mapping[str, Any] | Sequence[Any],
    *,
    episodes: int = 100,
    seed: int | None = None,
    teams: Sequence[Sequence[Any]] | None = None,
    winners: WinnersFn | None = None,
    max_steps: int | None = None,
    demonstrations: bool | str | Collection[str] = False,
    workers: int | Literal["auto"] = "auto",
    start_method: StartMethod | None = None,
    cluster: Cluster | None = None,
) -> Results:
    """Plays games in which every agent takes every seat equally often.

    With a seed, the results are the same for any number of workers.

    Args:
        game_fn: Makes a PettingZoo game. It is called here once, and then once for each game.
        agents: At least one for each seat or team, of the kinds that ``with_opponents`` takes. A
            dict names them. In a list, one that is repeated is counted as one.
        episodes: How many games, rounded up to a multiple of the number of agents.
        teams: Lists of seats that one agent plays together, and that win together.
        winners: From each seat's return and last info, to the seats that won. By default, those
            in the last ``info["winners"]``, or else those with the highest return. Sides that
            share a win tie, as all do if nobody wins.
        max_steps: Cuts a game short, as a tie between those who are left.
        demonstrations: The agent or agents whose won games are kept; True for all.
        workers, start_method, cluster: As for a batch.

    Raises:
        ValueError: An agent chose an illegal action, or a NaN return would decide a game.
    """
    if not callable(game_fn):
        raise TypeError(f"game_fn is {game_fn!r:.80}; give a function that makes the game")
    if winners is not None and not callable(winners):
        raise TypeError(
            f"winners={winners!r:.80} is not valid: give a function of (returns, infos)"
        )
    whole_number(1).require("episodes", episodes)
    whole_number(1).check("max_steps", max_steps)
    options = check_options({"workers": workers, "cluster": cluster}, start_method)
    seed = check_seed(seed)
    game = GlobalStreams().run(game_fn)
    check_game(game, "game_fn returned")
    with contextlib.closing(game):
        name, seats, sides = game_name(game), seats_of(game), teams_of(game, teams)
        entrants, named = _entrants(game, agents)
        _check_seating(game, sides, entrants)
    config = TournamentConfig(
        game_fn, named, sides, winners, max_steps, _chosen(demonstrations, named, name)
    )
    setups = list(_schedule(entrants, sides, seats, episodes, np.random.default_rng(seed)))
    played = _play_all(config, setups, options, start_method)
    kept = [each for _, shown in played for each in shown]
    return summarize(name, config, [match for match, _ in played], kept)


def _entrants(game: Any, agents: Any) -> tuple[list[str], dict[str, Any]]:
    """A name for each place in the rotation, and the agent of each name."""
    if isinstance(agents, Mapping):
        named = {
            str(name): checked_agent(agent, game, f"every seat, as {name!r},")
            for name, agent in agents.items()
        }
        return list(named), named
    if not isinstance(agents, (list, tuple)):
        raise TypeError(f"agents is {agents!r:.80}; give a list of agents, or a dict by name")
    keys = [agent if isinstance(agent, str) else id(agent) for agent in agents]
    names, named = {}, {}
    for key, given in dict(zip(keys, agents, strict=True)).items():
        agent = checked_agent(given, game, "every seat")
        name = name_of(agent)
        while name in named:
            name += "'"
        names[key], named[name] = name, agent
    return [names[key] for key in keys], named


def _check_seating(game: Any, teams: list[Team], entrants: list[str]) -> None:
    for seat in seats_of(game):
        if (count := sum(seat in team for team in teams)) != 1:
            raise ValueError(
                f"seat {seat!r} of {game_name(game)} is in {count} teams, so it has no one agent; "
                "put each seat in one team"
            )
    if len(entrants) < len(teams):
        raise ValueError(
            f"seat {teams[len(entrants)][0]!r} of {game_name(game)} has no agent, as there are "
            f"only {entrants}; give at least {len(teams)}, and repeat one in a list if need be"
        )


def _chosen(demonstrations: Any, agents: Collection[str], game: str) -> frozenset[str]:
    if isinstance(demonstrations, bool):
        return frozenset(agents if demonstrations else ())
    names = demonstrations if isinstance(demonstrations, (list, tuple, set)) else [demonstrations]
    for name in names:
        if name not in list(agents):
            raise ValueError(
                f"demonstrations= names the agent {name!r:.80}, which has no seat in {game}; "
                f"the agents are {list(agents)}"
            )
    return frozenset(names)


def _schedule(
    entrants: list[str],
    teams: list[Team],
    seats: list[Any],
    episodes: int,
    generator: np.random.Generator,
) -> Iterator[MatchSetup]:
    """Each round rotates the entrants through one line-up. None repeats until all are used."""
    count = len(entrants)
    team_of = {seat: number for number, team in enumerate(teams) for seat in team}
    used: set[tuple[int, ...]] = set()
    for first in range(0, episodes, count):
        if len(used) == math.perm(count - 1, len(teams) - 1):
            used.clear()
        while (gaps := (0, *generator.permutation(count - 1)[: len(teams) - 1] + 1)) in used:
            pass
        used.add(gaps)
        for turn in range(count):
            agents = {seat: entrants[(turn + gaps[team_of[seat]]) % count] for seat in seats}
            yield MatchSetup(first + turn, int(generator.integers(2**31)), agents)


def _play_share(
    config: TournamentConfig, setups: list[MatchSetup]
) -> list[tuple[Match, list[Demonstration]]]:
    played = []
    for setup in setups:
        with marking(f"game {setup.number} of the tournament"):
            played.append(play(config, setup))
    return played


def _play_all(
    config: TournamentConfig,
    setups: list[MatchSetup],
    options: Options,
    start_method: StartMethod | None,
) -> list[tuple[Match, list[Demonstration]]]:
    def make_host() -> SimpleNamespace:
        return SimpleNamespace(play=functools.partial(_play_share, config))

    workers = len(place_workers(len(setups), options))
    count, played = max(workers, 1), []
    with HostedObjects([make_host] * count, options | {"workers": workers}, start_method) as hosts:
        for first in range(0, len(setups), count * _GAMES_PER_CALL):
            batch = setups[first : first + count * _GAMES_PER_CALL]
            shares = hosts.call_each("play", [(batch[index::count],) for index in range(count)])
            played += [each for share in shares for each in share]
    return sorted(played, key=lambda each: each[0].number)
