"""Playing one whole game of a tournament."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.typing import NDArray

from fastenv._adapters.pettingzoo.late_rewards import pays_after_death
from fastenv._adapters.pettingzoo.protocol import AWAITS_REWARD, in_play, is_turn_based, retire
from fastenv._common.global_streams import GlobalStreams
from fastenv._common.seeds import player_seeds
from fastenv.games._lineup import Team, seat_named
from fastenv.games._players import Player, moves_of

WIN, TIE, LOSS = "win", "tie", "loss"

WinnersFn = Callable[[dict[Any, float], dict[Any, Any]], Collection[Any]]


@dataclass(frozen=True)
class Match:
    """One game of a tournament. Each dict is by seat.

    Attributes:
        number: Its place in the tournament, from 0.
        seed: What the game was reset with.
        agents: The name of the agent in each seat.
        outcomes: "win", "tie" or "loss".
        returns: The sum of the seat's rewards.
        length: The game's steps or, if it is turn-based, its moves.
        eliminations: The step at which a seat went out, earliest first. A seat that lasted until
            the end is here only if it lost.
        moves, seconds: How many actions the agent chose, and how long that took.
    """

    number: int
    seed: int
    agents: dict[Any, str]
    outcomes: dict[Any, str]
    returns: dict[Any, float]
    length: int
    eliminations: dict[Any, int]
    moves: dict[Any, int]
    seconds: dict[Any, float] = field(compare=False)


@dataclass(frozen=True, eq=False)
class Demonstration:
    """A won game from one seat: what a learner would have seen there, and what the agent did.

    ``observations`` and ``actions`` are stacked as a batch stacks its rows. ``rewards[i]`` is what
    the seat earned from ``actions[i]`` until its next move.
    """

    match: int
    agent: str
    seat: Any
    observations: Any
    actions: Any
    rewards: NDArray[np.float64]


class MatchSetup(NamedTuple):
    number: int
    seed: int
    agents: dict[Any, str]


class TournamentConfig(NamedTuple):
    """All that is the same for every game of a tournament."""

    game_fn: Callable[[], Any]
    agents: dict[str, Any]
    teams: list[Team]
    winners_fn: WinnersFn | None
    max_steps: int | None
    demonstrators: frozenset[str]


def play(
    config: TournamentConfig, setup: MatchSetup, watch: Callable[[Any], None] = lambda game: None
) -> tuple[Match, list[Demonstration]]:
    """Builds the game and its agents afresh, so that no earlier game can change this one."""

    def run() -> tuple[Match, list[Demonstration]]:
        with contextlib.closing(config.game_fn()) as game:
            return _MatchRunner(config, setup, game, watch).run()

    streams = GlobalStreams(setup.seed + 1)  # The game gets `seed`, and must not draw alike.
    streams.set_state(streams.get_state() | {"torch": setup.seed})
    played: tuple[Match, list[Demonstration]] = streams.run(run)
    return played


class _MatchRunner:
    def __init__(
        self, config: TournamentConfig, setup: MatchSetup, game: Any, watch: Callable[[Any], None]
    ) -> None:
        self.config, self.setup, self.game, self.watch = config, setup, game, watch
        seeds = player_seeds(setup.seed, len(setup.agents))
        self.players = {
            seat: Player(game, seat, config.agents[name], name, seed)
            for (seat, name), seed in zip(setup.agents.items(), seeds, strict=True)
        }
        self.length = 0
        self.returns = dict.fromkeys(self.players, 0.0)
        self.last_infos: dict[Any, Any] = {}
        self.in_play: list[Any] = []
        self.ends: dict[Any, int] = {}  # The step at which each seat died or finished.
        # For each move of a demonstrator: the observation, the action and the return before it.
        self.records: dict[Any, list[tuple[Any, Any, float]]] = {
            seat: [] for seat, name in setup.agents.items() if name in config.demonstrators
        }

    def run(self) -> tuple[Match, list[Demonstration]]:
        for player in self.players.values():
            player.begin(self.game)
        start = self.game.reset(seed=self.setup.seed)
        self.watch(self.game)
        if is_turn_based(self.game):
            self._take_turns()
        else:
            self._move_together(*start)
        outcomes = self._outcomes()
        lost = {seat: self.length for seat, outcome in outcomes.items() if outcome == LOSS}
        early = {seat: end for seat, end in self.ends.items() if end < self.length}
        match = Match(
            *self.setup,
            outcomes=outcomes,
            returns=self.returns,
            length=self.length,
            eliminations=early | {seat: end for seat, end in lost.items() if seat not in early},
            moves={seat: player.moves for seat, player in self.players.items()},
            seconds={seat: player.seconds for seat, player in self.players.items()},
        )
        shown = [seat for seat, moves in self.records.items() if moves and outcomes[seat] == WIN]
        return match, [self._demonstration(seat) for seat in shown]

    def _move_together(self, observations: dict[Any, Any], infos: dict[Any, Any]) -> None:
        game = self.game
        self.in_play = list(game.agents)
        while (acting := self.in_play) and self.length != self.config.max_steps:
            actions = self._moves(acting, observations, infos)
            observations, rewards, *ends, infos = game.step({s: actions[s] for s in acting})
            self.in_play = in_play(game, observations, *ends)
            paid = acting + self.in_play if pays_after_death(game) is False else self.returns
            self._count_step({seat: rewards.get(seat, 0) for seat in paid})
            for seat in dict.fromkeys(acting + self.in_play):
                self._note_state(seat, infos.get(seat, {}), has_left=seat not in self.in_play)

    def _take_turns(self) -> None:
        game = self.game
        while game.agents:
            seat = game.agent_selection
            observation, _, terminated, truncated, info = game.last()
            if terminated or truncated:
                self._note_state(seat, info, has_left=True)
                retire(game, seat)
                self._add(game.rewards)
            elif self.length == self.config.max_steps:
                self.in_play = list(game.agents)
                return
            else:
                self._note_state(seat, info, has_left=False)
                game.step(self._moves([seat], {seat: observation}, {seat: info})[seat])
                self._count_step(game.rewards)

    def _moves(
        self, seats: list[Any], observations: dict[Any, Any], infos: dict[Any, Any]
    ) -> dict[Any, Any]:
        recorded = [seat for seat in seats if seat in self.records and seat not in self.ends]
        seen = {seat: copy.deepcopy(observations[seat]) for seat in recorded}
        actions = moves_of([self.players[seat] for seat in seats], self.game, observations, infos)
        for seat, observation in seen.items():
            self.records[seat].append((observation, copy.copy(actions[seat]), self.returns[seat]))
        return actions

    def _count_step(self, rewards: Mapping[Any, Any]) -> None:
        self.length += 1
        self._add(rewards)
        self.watch(self.game)

    def _add(self, rewards: Mapping[Any, Any]) -> None:
        for seat, reward in rewards.items():
            self.returns[seat] += np.asarray(reward).item()

    def _note_state(self, seat: Any, info: dict[str, Any], *, has_left: bool) -> None:
        if has_left:
            self.last_infos[seat] = info
        if has_left or info.get(AWAITS_REWARD):
            self.ends.setdefault(seat, self.length)
        else:
            self.ends.pop(seat, None)  # It may have come back.

    def _outcomes(self) -> dict[Any, str]:
        teams = self.config.teams
        winners = self._winners()
        best = [team for team in teams if any(seat in winners for seat in team)] or teams
        top = WIN if len(best) == 1 and winners else TIE
        by_seat = {seat: top if team in best else LOSS for team in teams for seat in team}
        return {seat: by_seat[seat] for seat in self.players}

    def _winners(self) -> list[Any]:
        if self.in_play:  # Cut short: the living share the result.
            return [seat for seat in self.in_play if seat not in self.ends]
        infos, winners_fn = list(self.last_infos.values()), self.config.winners_fn
        if winners_fn is None and infos and "winners" in infos[-1]:
            named = infos[-1]["winners"]
        else:
            teams = self.config.teams
            means = [self._mean_return(team) for team in teams]
            named = [team[0] for team, mean in zip(teams, means, strict=True) if mean == max(means)]
            if winners_fn is not None:
                named = winners_fn(dict(self.returns), self.last_infos)
        return [seat_named(self.game, seat, "a winner") for seat in named]

    def _mean_return(self, team: Team) -> float:
        mean = sum(self.returns[seat] for seat in team) / len(team)
        if math.isnan(mean):
            raise ValueError(
                f"{self.players[team[0]].where} has a return of NaN, so returns cannot decide who "
                f"won (they are {self.returns}); correct the game's rewards"
            )
        return mean

    def _demonstration(self, seat: Any) -> Demonstration:
        observations, actions, before = zip(*self.records[seat], strict=True)
        return Demonstration(
            self.setup.number,
            self.setup.agents[seat],
            seat,
            _stacked(self.game.observation_space(seat), observations),
            _stacked(self.game.action_space(seat), actions),
            np.diff([0.0, *before[1:], self.returns[seat]]),
        )


def _stacked(space: Any, values: tuple[Any, ...]) -> Any:
    empty: Any = create_empty_array(space, len(values))
    return concatenate(space, values, empty)
