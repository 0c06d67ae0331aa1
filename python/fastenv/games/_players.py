"""An agent as it plays one seat for one episode."""

from __future__ import annotations

import copy
import functools
import inspect
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from fastenv._adapters.pettingzoo import padding
from fastenv._adapters.pettingzoo.protocol import AWAITS_REWARD, game_name, layers_of_game, mask_in
from fastenv._agents import Agent, is_agent
from fastenv._common.errors import mark, marking, summary_of
from fastenv.games._copying import deep_copy, reseed, sharing
from fastenv.games._frozen import Frozen, FrozenInSeat, frozen, is_model

RANDOM, BUILTIN = "random", "builtin"

_KINDS = (
    'give "random", "builtin", a function of an observation, an object with act() or its class, '
    "an SB3 model, or the path of one"
)


def checked_agent(agent: Any, game: Any, place: str) -> Any:
    """Freezes a model, and refuses what cannot play. ``place`` says which seats it is for."""
    where = f"in {place} of {game_name(game)}"
    if isinstance(agent, str) and agent in (RANDOM, BUILTIN):
        if agent == BUILTIN and not hasattr(game, "builtin_actions"):
            raise ValueError(
                f"the agent 'builtin' cannot play {where}, which has no agents of its own; "
                "they come with fastenv.games.from_lists, from an env with act()"
            )
        return agent
    if inspect.ismethod(agent) and agent.__name__ == "predict" and is_model(agent.__self__):
        agent = agent.__self__
    is_path = isinstance(agent, (str, os.PathLike))
    if is_model(agent) or (is_path and any(os.path.isfile(f"{agent}{x}") for x in ("", ".zip"))):
        return frozen(agent)
    if not (isinstance(agent, Frozen) or is_agent(agent)):
        error = ValueError if is_path else TypeError
        raise error(f"the agent {agent!r:.80} {where} is unknown; {_KINDS}")
    return agent


def name_of(agent: Any) -> str:
    if isinstance(agent, str):
        return agent
    agent = agent.func if isinstance(agent, functools.partial) else agent
    name = getattr(agent, "name", None)
    if isinstance(name, str):
        return name
    # A Pommerman agent would forward `__name__` to its character's class.
    return str(getattr(agent if callable(agent) else None, "__name__", type(agent).__name__))


class Player:
    """Plays a fresh copy of an agent, checks its actions, and counts its moves and time."""

    def __init__(self, game: Any, seat: Any, agent: Any, name: str, seed: int) -> None:
        self.seat, self.name = seat, name
        self.moves, self.seconds = 0, 0.0
        self.where = f"the agent {name!r} in seat {seat!r} of {game_name(game)}"
        self.is_builtin = isinstance(agent, str) and agent == BUILTIN
        is_deterministic = isinstance(agent, Frozen) and agent.deterministic
        self.uses_global_rng = not (isinstance(agent, str) or is_deterministic)
        self._action_space = _seeded_copy(game.action_space(seat), seed)
        self._agent = agent  # From `begin` on: a string, a FrozenInSeat or an Agent.
        self._object: Any = None  # The object with act() inside that Agent, in a list game.
        self._seed = seed

    @staticmethod
    def upgrade_stored(attributes: dict[str, Any]) -> dict[str, Any]:
        """Format 1 held the agent's function, with no ``Agent`` around it."""
        agent = attributes["_agent"]
        if not isinstance(agent, (str, FrozenInSeat, Agent)):
            agent = Agent(agent, attributes["_action_space"])
        return {"_object": None} | attributes | {"_agent": agent}

    @property
    def model(self) -> FrozenInSeat | None:
        """The frozen model that plays, if one does. A copy of the player may share it."""
        return self._agent if isinstance(self._agent, FrozenInSeat) else None

    def begin(self, game: Any) -> None:
        """Builds or copies the agent, and resets it. It comes before the game's reset."""
        with marking(f"starting {self.where}"):
            if isinstance(self._agent, Frozen):
                observation_space = game.observation_space(self.seat)
                self._agent = FrozenInSeat(self._agent, observation_space, self._action_space)
            elif not isinstance(self._agent, str):
                agent, parts = _fresh(self._agent, game)
                reseed(parts, self._seed)
                if hasattr(game, "prepare_agent") and hasattr(type(agent), "init_agent"):
                    self._object = agent
                    game.prepare_agent(self.seat, agent, is_new=True)
                self._agent = Agent(agent, self._action_space)
                self._agent.reset(self._seed)

    def move(self, game: Any, observation: Any, info: Mapping[str, Any]) -> Any:
        mask = mask_in(observation, info)
        began = time.perf_counter()
        try:
            action = self._choose(game, observation, info, mask)
        except Exception as error:
            mark(error, self.where)
            raise
        return self.checked(game, action, mask, time.perf_counter() - began)

    def _choose(self, game: Any, observation: Any, info: Mapping[str, Any], mask: Any) -> Any:
        agent, space = self._agent, self._action_space
        if isinstance(agent, str):
            if isinstance(space, spaces.Discrete) and mask is not None:
                mask = np.asarray(mask, np.bool_).astype(np.int8)
            return space.sample(mask=mask)
        if isinstance(agent, FrozenInSeat):
            return agent.act(observation, mask)
        if self._object is not None:
            game.prepare_agent(self.seat, self._object, is_new=False)
        if hasattr(game, "raw_observation"):
            observation = game.raw_observation(self.seat)
        else:
            observation = copy.deepcopy(observation)  # Another seat may hold the same arrays.
        mask = padding.flat_mask(mask, space, space) if agent.takes_masks else None
        return agent.act(observation, info, mask)

    def checked(self, game: Any, action: Any, mask: Any, seconds: float) -> Any:
        """Counts a move, and returns it in its space's type. Raises if it is illegal."""
        self.moves += 1
        self.seconds += seconds
        space = self._action_space
        fitted = _fitted(action, space)
        if fitted is None and hasattr(game, "whole_action"):
            fitted = _fitted(game.whole_action(self.seat, action), space)
        if fitted is None:
            problem = f"which is not in {space}"
        elif mask is not None and padding.has_choices(space) and not _allows(mask, space, fitted):
            problem = f"which its action mask, {mask!r:.200}, rules out"
        else:
            return fitted
        raise ValueError(f"{self.where} chose the illegal action {action!r:.80}, {problem}")


def moves_of(
    players: list[Player], game: Any, observations: Mapping[Any, Any], infos: Mapping[Any, Any]
) -> dict[Any, Any]:
    """The action of each player, by seat. The dead are not asked, and built-in agents together."""
    actions, builtin = {}, []
    for player in players:
        seat, info = player.seat, infos.get(player.seat, {})
        if info.get(AWAITS_REWARD):
            actions[seat] = padding.blank(game.action_space(seat))
        elif player.is_builtin:
            builtin.append(player)
        else:
            actions[seat] = player.move(game, observations[seat], info)
    if builtin:
        began = time.perf_counter()
        try:
            chosen = game.builtin_actions([each.seat for each in builtin])
        except Exception as error:
            mark(error, " or ".join(each.where for each in builtin))
            raise
        seconds = (time.perf_counter() - began) / len(builtin)
        for each in builtin:
            mask = mask_in(observations[each.seat], infos.get(each.seat, {}))
            actions[each.seat] = each.checked(game, chosen[each.seat], mask, seconds)
    return actions


def _seeded_copy(space: Space[Any], seed: int) -> Space[Any]:
    is_simple = isinstance(space, (spaces.Discrete, spaces.Box))
    space = copy.copy(space) if is_simple else copy.deepcopy(space)
    space.seed(seed)
    return space


def _fresh(agent: Any, game: Any) -> tuple[Any, Iterable[Any]]:
    """A new agent, and the objects in it among which to look for generators."""
    if isinstance(agent.func if isinstance(agent, functools.partial) else agent, type):
        made = agent()
        return made, getattr(made, "__dict__", {}).values()
    memo = sharing(layers_of_game(game))  # An agent that holds the game must see the live one.
    try:
        return deep_copy(agent, memo), memo.values()
    except Exception as error:
        raise TypeError(
            "each episode plays a fresh copy of an agent, and this one cannot be copied "
            f"({summary_of(error):.200}); give its class, or functools.partial(its class, ...)"
        ) from None


def _fitted(action: Any, space: Space[Any]) -> Any:
    """The action in its space's own type, or None if it is not in the space."""
    try:
        if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            action = np.asarray(action, space.dtype)
        elif isinstance(action, np.ndarray) and isinstance(space, spaces.Discrete):
            action = action[()]
        elif isinstance(action, tuple) and isinstance(space, spaces.MultiDiscrete):
            action = np.asarray(action)
        return action if space.contains(action) else None
    except (TypeError, ValueError, OverflowError):
        return None


def _allows(mask: Any, space: Any, action: Any) -> bool:
    if isinstance(space, spaces.Discrete):
        return bool(mask[action - space.start])
    if isinstance(space, spaces.MultiBinary):
        return True  # Gymnasium and MaskablePPO disagree on what its mask means.
    firsts = np.cumsum(space.nvec) - space.nvec
    return bool(padding.flat_mask(mask, space, space)[firsts + action - space.start].all())
