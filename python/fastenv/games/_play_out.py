"""Looking for rewards that come after the last learner's death, where ``with_opponents`` stops.

A copy of the game is played to its end, so that the real one's later episodes do not change.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fastenv._adapters.pettingzoo.late_rewards import pays_after_death
from fastenv._adapters.pettingzoo.protocol import layers_of_game
from fastenv._common.introspection import package_of
from fastenv.games._copying import deep_copy, sharing

MAX_STEPS = 10_000  # A game that lasts longer after a death is taken to have no end.

# Their games follow PettingZoo's API, which rules out late rewards.
_CONFORMING_PACKAGES = {"pettingzoo", "mpe2", "magent2"}


def may_pay_undeclared(game: Any) -> bool:
    packages = {package_of(type(layer)) for layer in layers_of_game(game)}
    return pays_after_death(game) is None and not packages <= _CONFORMING_PACKAGES


def copy_in_play(game: Any, shared: Iterable[Any]) -> Any:
    """Copies each layer by its attributes, since ``EzPickle`` would build a new game."""
    layers = layers_of_game(game)
    copies: list[Any] = [object.__new__(type(layer)) for layer in layers]
    memo = sharing(shared) | dict(zip(map(id, layers), copies, strict=True))
    for made, attributes in zip(copies, deep_copy(list(map(vars, layers)), memo), strict=True):
        vars(made).update(attributes)
    return copies[0]
