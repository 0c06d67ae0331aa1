"""What ``from_lists`` knows about Pommerman beyond its lists. Nothing here imports it.

Each function leaves alone a game that lacks the attribute or key that it reads.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastenv._agents import method_of
from fastenv._common.signatures import layers_of

# An agent's attribute that holds its position, bombs and life. That is game state, not memory.
CHARACTER = "_character"

_FIRST_ID = 10  # Of the agent in seat 0.
_FREE_FOR_ALL = 1


def game_type(env: Any) -> Any:
    """Pommerman's ``GameType`` of the env, or None for another game."""
    return _attribute(env, "_game_type")


def lists_the_living(observation: Any) -> bool:
    return isinstance(observation, Mapping) and "alive" in observation


def is_listed_alive(observation: Any, number: int) -> bool:
    return not lists_the_living(observation) or _FIRST_ID + number in observation["alive"]


def has_lost(observation: Any, reward: Any) -> bool:
    """Whether a death is a free-for-all's, whose -1 is the seat's final result."""
    kind = observation.get("game_type") if isinstance(observation, Mapping) else None
    return bool(kind == _FREE_FOR_ALL and reward == -1)


def clear_radio(env: Any) -> None:
    """The env's ``reset`` keeps the last game's messages, and shows them in the next."""
    messages = _attribute(env, "_radio_from_agent") or {}
    messages.update(dict.fromkeys(messages, (0, 0)))


class RadioFeatures:
    """What the radio game's ``featurize`` is meant to return. Its own always raises."""

    def __init__(self, env: Any) -> None:
        classes = [cls for cls in type(layers_of(env)[-1]).__mro__ if "featurize" in vars(cls)]
        self._base: Any = classes[-1]

    def __call__(self, observation: Any) -> Any:
        message = np.float32(observation["message"])
        return np.concatenate([self._base.featurize(observation), message])


def initialize_agent(env: Any, number: int, agent: Any) -> None:
    """Does for an agent from outside the env what ``pommerman.make`` does for those inside."""
    if (init_agent := method_of(agent, "init_agent")) is not None:
        character = vars(agent).get(CHARACTER)
        if character is not None and not isinstance(character, type):
            setattr(agent, CHARACTER, type(character))  # It has been in a game before.
        init_agent(number, game_type(env))


def update_character(env: Any, number: int, agent: Any) -> None:
    """Copies the seat's position, bombs and so on to an agent from outside the env."""
    own, builtin = vars(agent).get(CHARACTER), _attribute(env, "_agents")
    if builtin and own is not None and not isinstance(own, type):
        vars(own).update(vars(getattr(builtin[number], CHARACTER)))


def _attribute(env: Any, name: str) -> Any:
    return getattr(layers_of(env)[-1], "__dict__", {}).get(name)
