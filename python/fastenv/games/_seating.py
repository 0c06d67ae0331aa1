"""The base of ``with_opponents``' wrappers: seats the learners and opponents for each episode."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from fastenv._adapters.pettingzoo import padding
from fastenv._adapters.pettingzoo.late_rewards import with_late_rewards
from fastenv._adapters.pettingzoo.padded_seat import PaddedSeat, padded_seats
from fastenv._adapters.pettingzoo.protocol import (
    forwarded,
    game_name,
    is_turn_based,
    seats_of,
    set_on_holder,
    tell_index,
)
from fastenv._common.global_streams import GlobalStreams
from fastenv._common.seeds import seating_generator
from fastenv.games._lineup import Team, check_game, pools_of
from fastenv.games._players import Player, moves_of, name_of

Info = dict[Any, Any]

ROTATE, DRAWN = "rotate", "random"

_MAX_RESETS = 1000
# Not forwarded: these take the inner game's seats, which the wrapper renames or hides.
_BY_INNER_SEAT = (
    *("raw_observation", "builtin_actions", "prepare_agent", "whole_action"),
    *("observation_spaces", "action_spaces"),
)


class WithOpponents:
    """``teams`` are the seats that the learners may take, and ``seating`` picks among them."""

    _is_endless = False  # Whether the game has outlasted the search for late rewards.

    def __init__(self, game: Any, opponents: Any, teams: list[Team], seating: str | None) -> None:
        self.env = game = with_late_rewards(game)
        self.metadata = {**getattr(game, "metadata", {}), "name": game_name(game)}
        self.render_mode = getattr(game, "render_mode", None)
        self.agents: list[Any] = []
        numbered = [f"learner_{number}" for number in range(len(teams[0]))]
        self.possible_agents = list(teams[0]) if seating is None else numbered
        self._teams, self._seating = teams, seating
        # Every seat that each learner may take.
        self._choices = {
            learner: padded_seats(game, seats)
            for learner, seats in zip(self.possible_agents, zip(*teams, strict=True), strict=True)
        }
        self._env_index = 0
        self._generator = np.random.default_rng()
        self._global_generators = GlobalStreams()
        self._next_game_fn: Callable[[], Any] | None = None
        self._next_settings: dict[str, Any] = {}  # Set since `set_game`, for the next game.
        self._seats: dict[Any, PaddedSeat] = {}
        self._players: dict[Any, Player] = {}
        self._present: list[Any] = []
        self._yet_to_join: set[Any] = set()
        self.set_opponents(opponents)

    def set_opponents(self, opponents: Any) -> None:
        """From the next episode on, plays these ``opponents``, given as to ``with_opponents``."""
        seats = seats_of(self.env)
        open_seats = [seat for seat in seats if any(seat not in team for team in self._teams)]
        self._pools = pools_of(self.env, opponents, open_seats)

    def set_game(self, game_fn: Callable[[], Any]) -> None:
        """From the next episode on, plays the game that ``game_fn`` returns.

        Raises:
            ValueError: That game differs from this one in its kind, seats or spaces.
        """
        if not callable(game_fn):
            raise TypeError(f"set_game got {game_fn!r:.80}; give a function that makes the game")
        game = game_fn()
        check_game(game, "set_game's function returned")
        # It is built again at the reset, so a snapshot until then stores only the function.
        with contextlib.closing(game):
            _check_alike(game, self.env)
        self._next_game_fn, self._next_settings = game_fn, {}

    def _note_setting(self, name: str, value: Any) -> None:
        if self._next_game_fn is not None:
            self._next_settings[name] = value

    def _take_env_index(self, index: int) -> None:
        self._env_index = index

    # Episodes

    def _begin(self, seed: int | None, options: Info | None) -> None:
        """Resets the game and plays it up to a learner's first move, which sets ``agents``."""
        raise NotImplementedError

    def _start_episode(self, seed: int | None, options: Info | None) -> None:
        if seed is not None:
            self._generator = seating_generator(seed)
            self._global_generators.seed(self._new_seed())
        if self._next_game_fn is not None:
            game = self._next_game_fn()
            for name, value in self._next_settings.items():
                set_on_holder(game, name, value)
            self.env.close()
            self.env, self._next_game_fn = with_late_rewards(game), None
            self._is_endless = False
            tell_index(self.env, self._env_index)
            seed = self._new_seed() if seed is None else seed
        for _ in range(_MAX_RESETS):
            self._seat_everyone()
            self._begin(seed, options)
            if self.agents:
                return
            seed = None
        raise RuntimeError(
            f"{game_name(self)} ended {_MAX_RESETS} times in a row before a learner in "
            f"{[seat.name for seat in self._seats.values()]} could move; seat them elsewhere"
        )

    def _new_seed(self) -> int:
        return int(self._generator.integers(2**31))

    def _seat_everyone(self) -> None:
        count = len(self._teams)
        is_drawn = self._seating == DRAWN
        team = self._teams[self._generator.integers(count) if is_drawn else self._env_index % count]
        self._seats = {
            learner: choices[seat]
            for (learner, choices), seat in zip(self._choices.items(), team, strict=True)
        }
        self._yet_to_join = set(self._seats)
        self._players = {}
        for seat, pool in self._pools.items():
            if seat not in team:
                agent = pool.draw(self._generator)
                player = Player(self.env, seat, agent, name_of(agent), self._new_seed())
                self._players[seat] = player
                self._run([player], player.begin, self.env)

    def _note_present(self, present: Iterable[Any]) -> None:
        self._present = present = list(present)
        self.agents = [learner for learner, seat in self._seats.items() if seat.name in present]
        self._yet_to_join.difference_update(self.agents)

    def _awaits_a_learner(self) -> bool:
        return bool(not self.agents and self._yet_to_join and self._present)

    def _opponents_moves(
        self, seats: Iterable[Any], observations: Mapping[Any, Any], infos: Mapping[Any, Any]
    ) -> Info:
        players = [self._players[seat] for seat in seats if seat in self._players]
        moves: Info = self._run(players, moves_of, players, self.env, observations, infos)
        return moves

    def _run(self, players: list[Player], function: Callable[..., Any], *args: Any) -> Any:
        """Gives opponents global generators of their own, so other envs cannot change them."""
        if any(player.uses_global_rng for player in players):
            return self._global_generators.run(function, *args)
        return function(*args)

    def _learners_info(self, seat: PaddedSeat, mask: Any, own: Info, is_boundary: bool) -> Info:
        info = dict(own)
        if seat.pads_actions and padding.has_choices(seat.action_space):
            info["action_mask"] = seat.mask(mask).astype(np.int8)
        if is_boundary:
            info["seat"] = seat.name
            info["opponents"] = tuple(player.name for player in self._players.values())
        return info

    # Forwarded to the game

    def observation_space(self, agent: Any) -> Space[Any]:
        return next(iter(self._choices[agent].values())).observation_space

    def action_space(self, agent: Any) -> Space[Any]:
        return next(iter(self._choices[agent].values())).action_space

    def state(self) -> Any:
        return self.env.state()

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def __getattr__(self, name: str) -> Any:
        if name in _BY_INNER_SEAT:
            raise AttributeError(name)
        return forwarded(self, name)


def _check_alike(new: Any, old: Any) -> None:
    facts: dict[str, Callable[[Any], Any]] = {
        "kind": lambda game: "turn-based" if is_turn_based(game) else "parallel",
        "seats": seats_of,
        "observation spaces": lambda game: list(map(game.observation_space, seats_of(game))),
        "action spaces": lambda game: list(map(game.action_space, seats_of(game))),
    }
    for name, fact in facts.items():
        if fact(new) != fact(old):
            raise ValueError(
                f"{game_name(new)} cannot take the place of {game_name(old)}, as their {name} "
                f"must be the same: {fact(new)!r:.200} against {fact(old)!r:.200}"
            )
