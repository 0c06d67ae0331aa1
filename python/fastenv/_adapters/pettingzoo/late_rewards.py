"""Parallel games that pay a seat after its death.

A row's episode is reported when its end flag is set, so a later reward would be lost. Such a seat
therefore stays in play until the game ends, with its actions ignored.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fastenv._adapters.pettingzoo.protocol import (
    AWAITS_REWARD,
    forwarded,
    game_name,
    in_play,
    is_turn_based,
)

METADATA_KEY = "pays_after_death"
DECLARING_ADVICE = (
    f"in the game's metadata, set {METADATA_KEY!r} to True to keep dead seats until the game "
    "ends, or to False to ignore such rewards"
)


class LostRewardError(ValueError):
    """A game paid a seat whose episode had ended."""


def pays_after_death(game: Any) -> bool | None:
    """What the game's metadata declares, or None if it does not say."""
    return (getattr(game, "metadata", None) or {}).get(METADATA_KEY)


def with_late_rewards(game: Any) -> Any:
    """Wraps a parallel game that declares late rewards. Returns any other game as it is."""
    return LateRewards(game) if pays_after_death(game) and not is_turn_based(game) else game


def refuse_lost_rewards(
    game: Any, rewards: Mapping[Any, Any], acted: Collection[Any], present: Collection[Any]
) -> None:
    """Raises if a step paid a seat that is out of play, unless the game says to ignore that."""
    for seat, reward in rewards.items():
        is_lost = seat not in acted and seat not in present and np.any(reward)
        if is_lost and pays_after_death(game) is None:
            raise LostRewardError(
                f"{game_name(game)} paid {reward} to {seat!r}, which is out of play, so no episode "
                f"would count it; {DECLARING_ADVICE}"
            )


class LateRewards:
    """A ``ParallelEnv`` wrapper that delays each seat's end flags until the game is over."""

    def __init__(self, game: Any) -> None:
        self.env = game
        self.metadata = {**game.metadata, "name": game_name(game), METADATA_KEY: False}
        self.agents: list[Any] = []
        self._dead: dict[Any, tuple[Any, ...]] = {}  # Last observation, end flags and info.

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        self.agents, self._dead = list(self.env.agents), {}
        return result

    def step(self, actions: Mapping[Any, Any]) -> tuple[dict[Any, Any], ...]:
        acting = {seat: action for seat, action in actions.items() if seat not in self._dead}
        observations, rewards, terminations, truncations, infos = map(dict, self.env.step(acting))
        present = in_play(self.env, observations, terminations, truncations)
        for seat in acting:
            if seat not in present:
                truncated = truncations.get(seat, False)
                ends = terminations.get(seat) or not truncated, truncated
                self._dead[seat] = copy.deepcopy(observations[seat]), ends, infos.get(seat, {})
        self._dead = {seat: last for seat, last in self._dead.items() if seat not in present}
        for seat, (observation, ends, info) in self._dead.items():
            observations[seat] = observation
            rewards.setdefault(seat, 0.0)
            terminations[seat], truncations[seat] = (False, False) if present else ends
            infos[seat] = {**infos.get(seat, info), **({AWAITS_REWARD: True} if present else {})}
        self.agents = [*present, *self._dead] if present else []
        return observations, rewards, terminations, truncations, infos

    def __getattr__(self, name: str) -> Any:
        return forwarded(self, name)
