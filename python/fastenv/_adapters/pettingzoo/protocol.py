"""What fastenv reads from a PettingZoo game."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from fastenv._common.signatures import layers_of

# A key in the info of a dead seat that stays in play only to receive later rewards.
AWAITS_REWARD = "awaits_reward"

# The name of a wrapper's method that is called with its env's index in the batch.
INDEX_HOOK = "_take_env_index"
# The name of a wrapper's method that is called when an attribute is set on a layer below it.
_SETTING_HOOK = "_note_setting"


def is_turn_based(value: object) -> bool:
    return _is_instance(value, "AECEnv")


def is_game(value: object) -> bool:
    return is_turn_based(value) or _is_instance(value, "ParallelEnv")


def has_several_rows(value: object) -> bool:
    return _is_instance(value, "ParallelEnv") and len(seats_of(value)) > 1


def _is_instance(value: object, name: str) -> bool:
    # No game can exist before PettingZoo has been imported.
    base = getattr(sys.modules.get("pettingzoo.utils.env"), name, None)
    return base is not None and isinstance(value, base)


def game_name(game: Any) -> str:
    metadata = getattr(game, "metadata", None) or {}
    return str(metadata.get("name") or type(game.unwrapped).__name__)


def seats_of(game: Any) -> list[Any]:
    """A seat is one of a game's ``possible_agents``. An agent is what plays in it."""
    seats = list(getattr(game, "possible_agents", ()))
    if not seats or len(set(seats)) != len(seats):
        raise ValueError(
            f"the possible_agents of {game_name(game)} are {seats!r:.80}; in its constructor, "
            "list once each agent that can ever play"
        )
    return seats


def layers_of_game(env: Any) -> list[Any]:
    return layers_of(env, "aec_env")


def forwarded(wrapper: Any, name: str) -> Any:
    """An attribute of the game that is ``wrapper.env``, from the first layer that has it."""
    # Pickle and copy ask for special names, and before there is any state.
    if name.startswith("__") or "env" not in vars(wrapper):
        raise AttributeError(name)
    for layer in layers_of_game(wrapper.env):
        try:
            return getattr(layer, name)
        except AttributeError:
            continue
    raise AttributeError(f"{game_name(wrapper.env)} has no attribute {name!r}")


def set_on_holder(env: Any, name: str, value: Any) -> bool:
    """Sets an attribute on the first layer that has it, and returns whether one did.

    PettingZoo's wrappers forward reads but not writes.
    """
    absent = object()
    for layer in layers_of_game(env):
        if inspect.getattr_static(layer, name, absent) is not absent:
            setattr(layer, name, value)
            return True
        if hasattr(type(layer), _SETTING_HOOK):
            getattr(layer, _SETTING_HOOK)(name, value)
    return False


def tell_index(env: Any, env_id: int) -> None:
    """Gives the env's index to any layer that rotates seats by it."""
    for layer in layers_of_game(env):
        if hasattr(type(layer), INDEX_HOOK):
            getattr(layer, INDEX_HOOK)(env_id)


def mask_in(observation: Any, info: Any) -> Any:
    """A seat's action mask from either of the places that PettingZoo allows, or None."""
    if info.get(AWAITS_REWARD):
        return None  # Its action is ignored, and its last mask may allow nothing.
    if isinstance(observation, Mapping) and "action_mask" in observation:
        return observation["action_mask"]
    return info.get("action_mask")


def in_play(game: Any, observations: Any, terminations: Any, truncations: Any) -> list[Any]:
    """The seats that act after a parallel step. Some games go on listing finished ones."""
    return [
        seat
        for seat in game.agents
        if seat in observations and not (terminations.get(seat) or truncations.get(seat))
    ]


def retire(game: Any, seat: Any) -> None:
    """Takes the empty step that removes a finished player from a turn-based game."""
    game.step(None)
    if seat in game.agents:
        raise RuntimeError(
            f"{game_name(game)} still lists {seat!r} in its agents after that player's last "
            "step(None); have step() call _was_dead_step() for a player who has finished"
        )
