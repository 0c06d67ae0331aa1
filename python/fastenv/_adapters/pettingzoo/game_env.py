"""The base class of the adapters from a PettingZoo game to an env."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import gymnasium as gym

from fastenv._adapters.pettingzoo.padded_seat import PaddedSeat, padded_seats
from fastenv._adapters.pettingzoo.protocol import forwarded, game_name, seats_of, set_on_holder
from fastenv._common.global_streams import GlobalStreams

Method = TypeVar("Method", bound=Callable[..., Any])


def on_own_streams(method: Method) -> Method:
    """For a ``GameEnv``'s ``reset`` and ``step``. See ``GameEnv.separate_streams``."""

    @functools.wraps(method)
    def run(self: GameEnv, *args: Any, **keywords: Any) -> Any:
        if (streams := self.streams_for(keywords.get("seed"))) is None:
            return method(self, *args, **keywords)
        return streams.run(method, self, *args, **keywords)

    return cast("Method", run)


def agents_of(env: gym.Env[Any, Any]) -> tuple[Any, ...]:
    """The seat of each row that an env owns, or None for a row that shows no fixed seat."""
    inner = env.unwrapped
    return inner._row_agents() if isinstance(inner, GameEnv) else (None,)  # noqa: SLF001


class GameEnv(gym.Env[Any, Any]):
    """Holds the game as ``env``, and forwards unknown attributes to it."""

    _separates_streams = False
    _own_streams: GlobalStreams | None = None

    def __init__(self, game: Any) -> None:
        self.env = game
        self._seats = padded_seats(game, seats_of(game))
        first = next(iter(self._seats.values()))
        self.observation_space = first.observation_space
        self.action_space = first.action_space
        self.metadata = {"render_modes": [], **getattr(game, "metadata", {})}
        self.render_mode = getattr(game, "render_mode", None)

    def separate_streams(self) -> None:
        """From its first seeded reset on, the game has global generators of its own."""
        self._separates_streams = True

    def streams_for(self, seed: int | None) -> GlobalStreams | None:
        """Those of the next call, which is a seeded reset unless ``seed`` is None."""
        if seed is not None and self._separates_streams:
            self._own_streams = GlobalStreams(int(seed))
        return self._own_streams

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
