"""Playing one whole game of a tournament."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.typing import NDArray

from fastenv._adapters.pettingzoo.protocol import in_play, is_turn_based, retire
from fastenv._common.private_generators import PrivateGenerators
from fastenv.games._lineup import Team, seat_named
from fastenv.games._players import Player, moves_of

WIN, TIE, LOSS = "win", "tie", "loss"

Judge = Callable[[dict[Any, float], dict[Any, Any]], Collection[Any]]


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


class Fixture(NamedTuple):
    number: int
    seed: int
    agents: dict[Any, str]


class Rules(NamedTuple):
    """All that is the same for every game of a tournament."""

    game_fn: Callable[[], Any]
    agents: dict[str, Any]
    teams: list[Team]
    judge: Judge | None
    max_steps: int | None
    demonstrators: frozenset[str]


def play(
    rules: Rules, fixture: Fixture, watch: Callable[[Any], None] = lambda game: None
) -> tuple[Match, list[Demonstration]]:
    """Builds the game and its agents afresh, so that no earlier game can change this one."""

    def run() -> tuple[Match, list[Demonstration]]:
        with contextlib.closing(rules.game_fn()) as game:
            return _Play(rules, fixture, game, watch).run()

    generators = PrivateGenerators()
    generators.seed(fixture.seed + 1)  # Not the game's own seed, or they would draw alike.
    with _seeded_torch(fixture.seed):
        played: tuple[Match, list[Demonstration]] = generators.run(run)
    return played


@contextlib.contextmanager
def _seeded_torch(seed: int) -> Iterator[None]:
    torch = sys.modules.get("torch")
    with torch.random.fork_rng(devices=[]) if torch else contextlib.nullcontext():
        if torch:
            torch.default_generator.manual_seed(seed)
        yield


class _Play:
    def __init__(
        self, rules: Rules, fixture: Fixture, game: Any, watch: Callable[[Any], None]
    ) -> None:
        self.rules, self.fixture, self.game, self.watch = rules, fixture, game, watch
        seeds = np.random.SeedSequence(fixture.seed, spawn_key=(0,))
        self.players = {
            seat: Player(game, seat, rules.agents[name], name, int(seed))
            for (seat, name), seed in zip(
                fixture.agents.items(), seeds.generate_state(len(fixture.agents)), strict=True
            )
        }
        self.length = 0
        self.returns = dict.fromkeys(self.players, 0.0)
        self.last_infos: dict[Any, Any] = {}
        self.left: list[Any] = []
        self.ends: dict[Any, int] = {}
        # For each move of a demonstrator: the observation, the action and the return before it.
        self.records: dict[Any, list[tuple[Any, Any, float]]] = {
            seat: [] for seat, name in fixture.agents.items() if name in rules.demonstrators
        }

    def run(self) -> tuple[Match, list[Demonstration]]:
        for player in self.players.values():
            player.begin(self.game)
        start = self.game.reset(seed=self.fixture.seed)
        self.watch(self.game)
        if is_turn_based(self.game):
            self._take_turns()
        else:
            self._move_together(*start)
        outcomes = self._outcomes()
        lost = {seat: self.length for seat, outcome in outcomes.items() if outcome == LOSS}
        early = {seat: end for seat, end in self.ends.items() if end < self.length}
        match = Match(
            *self.fixture,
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
        self.left = list(game.agents)
        while (acting := self.left) and self.length != self.rules.max_steps:
            actions = self._moves(acting, observations, infos)
            observations, rewards, *ends, infos = game.step({s: actions[s] for s in acting})
            self.left = in_play(game, observations, *ends)
            self._count_step({s: rewards.get(s, 0) for s in dict.fromkeys(acting + self.left)})
            for seat in self.left:
                self.ends.pop(seat, None)  # It has come back.
            for seat in acting:
                if seat not in self.left:
                    self._note_end(seat, infos.get(seat, {}))

    def _take_turns(self) -> None:
        game = self.game
        while game.agents:
            seat = game.agent_selection
            observation, _, terminated, truncated, info = game.last()
            if terminated or truncated:
                self._note_end(seat, info)
                retire(game, seat)
                self._add(game.rewards)
            elif self.length == self.rules.max_steps:
                self.left = list(game.agents)
                return
            else:
                game.step(self._moves([seat], {seat: observation}, {seat: info})[seat])
                self._count_step(game.rewards)

    def _moves(
        self, seats: list[Any], observations: dict[Any, Any], infos: dict[Any, Any]
    ) -> dict[Any, Any]:
        seen = {seat: copy.deepcopy(observations[seat]) for seat in seats if seat in self.records}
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

    def _note_end(self, seat: Any, info: dict[str, Any]) -> None:
        self.ends[seat] = self.length
        self.last_infos[seat] = info

    def _outcomes(self) -> dict[Any, str]:
        teams = self.rules.teams
        winners = self._winners()
        best = [team for team in teams if any(seat in winners for seat in team)] or teams
        top = WIN if len(best) == 1 and winners else TIE
        by_seat = {seat: top if team in best else LOSS for team in teams for seat in team}
        return {seat: by_seat[seat] for seat in self.players}

    def _winners(self) -> list[Any]:
        if self.left:
            return self.left  # Cut short: whoever is left shares the result.
        infos = list(self.last_infos.values())
        if self.rules.judge is not None:
            named = self.rules.judge(dict(self.returns), self.last_infos)
        elif infos and "winners" in infos[-1]:
            named = infos[-1]["winners"]
        else:
            teams = self.rules.teams
            means = [sum(self.returns[seat] for seat in team) / len(team) for team in teams]
            return [team[0] for team, mean in zip(teams, means, strict=True) if mean == max(means)]
        return [seat_named(self.game, seat, "a winner") for seat in named]

    def _demonstration(self, seat: Any) -> Demonstration:
        observations, actions, before = zip(*self.records[seat], strict=True)
        return Demonstration(
            self.fixture.number,
            self.fixture.agents[seat],
            seat,
            _stacked(self.game.observation_space(seat), observations),
            _stacked(self.game.action_space(seat), actions),
            np.diff([0.0, *before[1:], self.returns[seat]]),
        )


def _stacked(space: Any, values: tuple[Any, ...]) -> Any:
    empty: Any = create_empty_array(space, len(values))
    return concatenate(space, values, empty)
