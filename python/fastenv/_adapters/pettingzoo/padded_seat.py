"""A game's seat, seen through spaces that it shares with other seats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from fastenv._adapters.pettingzoo import padding
from fastenv._adapters.pettingzoo.protocol import game_name
from fastenv._common.errors import SpaceMismatchError


class PaddedSeat:
    """Converts between a seat's own spaces and the padded ones."""

    def __init__(
        self, game: Any, name: Any, observation_space: Space[Any], action_space: Space[Any]
    ) -> None:
        self.name = name
        self.observation_space = observation_space
        self.action_space = action_space
        self._own_observations = game.observation_space(name)
        self._own_actions = game.action_space(name)
        self._pads_observations = not _is_same(self._own_observations, observation_space)
        self.pads_actions = not _is_same(self._own_actions, action_space)

    def observation(self, own: Any) -> Any:
        if self._pads_observations:
            return padding.widen(own, self._own_observations, self.observation_space)
        return own

    def action(self, shared: Any) -> Any:
        return padding.narrow(shared, self._own_actions) if self.pads_actions else shared

    def mask(self, own: Any) -> NDArray[np.bool_]:
        return padding.flat_mask(own, self._own_actions, self.action_space)

    def info(self, own: dict[str, Any]) -> dict[str, Any]:
        """Pads any action mask in the info, since a batch stacks its rows' infos."""
        if self.pads_actions and "action_mask" in own and padding.has_choices(self.action_space):
            return {**own, "action_mask": self.mask(own["action_mask"]).astype(np.int8)}
        return own


def padded_seats(game: Any, names: Sequence[Any]) -> dict[Any, PaddedSeat]:
    """The named seats, padded to the same spaces."""
    shared = []
    for kind in ("observation_space", "action_space"):
        own = {name: getattr(game, kind)(name) for name in names}
        try:
            shared.append(padding.widest(list(own.values())))
        except padding.UnpaddableError:
            raise SpaceMismatchError(
                f"the seats of {game_name(game)} cannot be padded to one {kind}, as theirs differ "
                f"by more than size: {own!r:.400}; flatten them with a wrapper, or make a batch "
                "for each group of like seats with fastenv.games.with_opponents"
            ) from None
    return {name: PaddedSeat(game, name, *shared) for name in names}


def _is_same(own: Space[Any], shared: Space[Any]) -> bool:
    return own is shared or own == shared
