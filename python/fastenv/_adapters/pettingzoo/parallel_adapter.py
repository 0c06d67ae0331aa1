"""A ``ParallelEnv`` with a row for each seat, in the form that the stepping loop takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastenv._adapters.pettingzoo.game_env import GameEnv, on_own_streams
from fastenv._adapters.pettingzoo.late_rewards import refuse_lost_rewards, with_late_rewards
from fastenv._adapters.pettingzoo.padding import blank
from fastenv._adapters.pettingzoo.protocol import game_name, in_play, mask_in

# For a row: a step's five values; ``(observation, info)`` as it begins an episode;
# ``(observation,)`` if it is absent from a reset; None while it stays out of the game.
Entry = tuple[Any, ...] | None


class ParallelAdapter(GameEnv):
    """Returns an entry per row. It is a ``gym.Env`` only so that calls and snapshots reach it."""

    def __init__(self, game: Any) -> None:
        super().__init__(with_late_rewards(game))
        self._masks: dict[Any, Any] = {}  # Its keys are the seats in play.
        self._owed: dict[Any, Any] = {}  # What a seat earned as it joined, before it could act.

    @on_own_streams
    def reset(  # type: ignore[override]
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> list[Entry]:
        super().reset(seed=seed)
        observations, infos = self.env.reset(seed=seed, options=options)
        self._require_players()
        self._masks, self._owed = {}, {}
        entries = {name: self._show(name, observations, infos) for name in self.env.agents}
        return [entries.get(name) or (blank(self.observation_space),) for name in self._seats]

    @on_own_streams
    def step(  # type: ignore[override]
        self, actions: Sequence[Any], truncate: bool
    ) -> list[Entry]:
        acting, seats = self._masks, self._seats.items()
        moves = {
            name: seat.action(action)
            for (name, seat), action in zip(seats, actions, strict=True)
            if name in acting
        }
        observations, rewards, terminations, truncations, infos = self.env.step(moves)
        present = in_play(self.env, observations, terminations, truncations)
        refuse_lost_rewards(self.env, rewards, moves, present)
        entries: dict[Any, Entry] = {}
        for name in moves:
            observation, info = self._show(name, observations, infos)
            reward, terminated, truncated = rewards[name], terminations[name], truncations[name]
            if name in self._owed:
                reward = reward + self._owed.pop(name)
            if name not in present:
                terminated = terminated or not truncated
            if truncate or name not in present:
                del acting[name]
            entries[name] = observation, reward, terminated, truncated, info
        for name in present:
            if name not in moves and not truncate:
                entries[name] = self._show(name, observations, infos)
                self._owed[name] = rewards.get(name, 0.0)
        return list(map(entries.get, self._seats))

    def _show(self, name: Any, observations: Any, infos: Any) -> tuple[Any, dict[str, Any]]:
        seat = self._seat(name)
        if name not in observations:
            raise ValueError(
                f"{game_name(self.env)} gave no observation for {name!r}; give one to each agent "
                "in agents, and to each that has just finished"
            )
        observation, info = observations[name], infos.get(name, {})
        self._masks[name] = mask_in(observation, info)
        return seat.observation(observation), seat.info(info)

    def action_masks(self) -> list[NDArray[np.bool_]]:
        """One mask per row. A seat that is out of play allows every action, as all are ignored."""
        return [seat.mask(self._masks.get(name)) for name, seat in self._seats.items()]
