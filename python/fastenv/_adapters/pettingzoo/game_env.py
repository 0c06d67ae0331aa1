"""The base class of the adapters from a PettingZoo game to an env."""

from __future__ import annotations

from typing import Any

import gymnasium as gym

from fastenv._adapters.pettingzoo.padded_seat import PaddedSeat, padded_seats
from fastenv._adapters.pettingzoo.protocol import forwarded, game_name, seats_of, set_on_holder


def agents_of(env: gym.Env[Any, Any]) -> tuple[Any, ...]:
    """The seat of each row that an env owns, or None for a row that shows no fixed seat."""
    inner = env.unwrapped
    return inner._row_agents() if isinstance(inner, GameEnv) else (None,)  # noqa: SLF001


class GameEnv(gym.Env[Any, Any]):
    """Holds the game as ``env``, and forwards unknown attributes to it."""

    def __init__(self, game: Any) -> None:
        self.env = game
        self._seats = padded_seats(game, seats_of(game))
        first = next(iter(self._seats.values()))
        self.observation_space = first.observation_space
        self.action_space = first.action_space
        self.metadata = {"render_modes": [], **getattr(game, "metadata", {})}
        self.render_mode = getattr(game, "render_mode", None)

    def _row_agents(self) -> tuple[Any, ...]:
        return tuple(self._seats)

    def _seat(self, name: Any) -> PaddedSeat:
        if name not in self._seats:
            raise ValueError(
                f"{game_name(self.env)} has an agent {name!r} that was not among its "
                f"possible_agents, {list(self._seats)}; list it there in the constructor"
            )
        return self._seats[name]

    def _require_players(self) -> None:
        if not self.env.agents:
            raise RuntimeError(f"{game_name(self.env)} has no agent in play, so nobody can move")

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def __getattr__(self, name: str) -> Any:
        return forwarded(self, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if set_on_holder(self, name, value):
            return True
        if force:
            setattr(self.env, name, value)
        return force

    def __str__(self) -> str:
        return f"<game {game_name(self.env)}>"
