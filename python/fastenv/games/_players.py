"""The kinds of agent that can fill a seat, behind one call."""

from __future__ import annotations

import copy
import functools
import os
import random
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from fastenv._adapters.pettingzoo import padding
from fastenv._adapters.pettingzoo.protocol import game_name, layers_of_game, mask_in
from fastenv._common.errors import mark, summary_of
from fastenv._common.signatures import Takes, mismatch, takes
from fastenv.games._policies import Frozen, SeatedPolicy, frozen, is_model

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
    is_path = isinstance(agent, (str, os.PathLike))
    if is_model(agent) or (is_path and any(os.path.isfile(f"{agent}{x}") for x in ("", ".zip"))):
        return frozen(agent)
    if not (isinstance(agent, Frozen) or callable(agent) or callable(getattr(agent, "act", None))):
        error = ValueError if is_path else TypeError
        raise error(f"the agent {agent!r:.80} {where} is unknown; {_KINDS}")
    return agent


def name_of(agent: Any) -> str:
    if isinstance(agent, str):
        return agent
    agent = agent.func if isinstance(agent, functools.partial) else agent
    name = getattr(agent, "name", None)
    return name if isinstance(name, str) else getattr(agent, "__name__", type(agent).__name__)


def _is_class(agent: Any) -> bool:
    return isinstance(agent.func if isinstance(agent, functools.partial) else agent, type)


class Player:
    """An agent in a seat for one episode, with a copy of the agent that is all its own."""

    def __init__(self, game: Any, seat: Any, agent: Any, name: str, seed: int) -> None:
        self.seat, self.name = seat, name
        self.moves, self.seconds = 0, 0.0
        self.where = f"the agent {name!r} in seat {seat!r} of {game_name(game)}"
        self.is_builtin = isinstance(agent, str) and agent == BUILTIN
        # What draws from its own generator or from its space needs no seeded global ones.
        self.uses_global_rng = not (isinstance(agent, str) or _is_deterministic(agent))
        self._observation_space = game.observation_space(seat)
        self._action_space = _seeded_copy(game.action_space(seat), seed)
        self._agent, self._seed = agent, seed
        self._takes_space = False

    def begin(self, game: Any) -> None:
        if isinstance(self._agent, str):
            return
        try:
            if isinstance(self._agent, Frozen):
                self._agent = SeatedPolicy(self._agent, self._observation_space, self._action_space)
                return
            agent, parts = _fresh(self._agent, game)
            _reseed(parts, self._seed)
            if callable(getattr(agent, "reset", None)):
                takes_seed = takes(agent, "reset", "seed") in (Takes.YES, Takes.ALWAYS)
                agent.reset(**({"seed": self._seed} if takes_seed else {}))
        except Exception as error:
            mark(error, f"starting {self.where}")
            raise
        self._agent = getattr(agent, "act", agent)
        self._takes_space = mismatch(self._agent, 1, {}) is not None

    def move(self, game: Any, observation: Any, info: Mapping[str, Any]) -> Any:
        mask = mask_in(observation, info)
        began = time.perf_counter()
        try:
            action = self._choose(game, observation, mask)
        except Exception as error:
            mark(error, self.where)
            raise
        return self.checked(action, mask, time.perf_counter() - began)

    def _choose(self, game: Any, observation: Any, mask: Any) -> Any:
        agent, space = self._agent, self._action_space
        if isinstance(agent, str):
            if isinstance(space, spaces.Discrete) and mask is not None:
                mask = np.asarray(mask, np.bool_).astype(np.int8)
            return space.sample(mask=mask)
        if isinstance(agent, SeatedPolicy):
            return agent.act(observation, mask)
        if hasattr(game, "raw_observation"):
            observation = game.raw_observation(self.seat)
        else:
            observation = copy.deepcopy(observation)  # Another seat may hold the same arrays.
        return agent(observation, space) if self._takes_space else agent(observation)

    def checked(self, action: Any, mask: Any, seconds: float) -> Any:
        self.moves += 1
        self.seconds += seconds
        space = self._action_space
        fitted = _fitted(action, space)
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
    """The action of each player, by seat. A game runs its own agents all at once."""
    actions = {
        each.seat: each.move(game, observations[each.seat], infos.get(each.seat, {}))
        for each in players
        if not each.is_builtin
    }
    if builtin := [each for each in players if each.is_builtin]:
        began = time.perf_counter()
        try:
            chosen = game.builtin_actions([each.seat for each in builtin])
        except Exception as error:
            mark(error, " or ".join(each.where for each in builtin))
            raise
        seconds = (time.perf_counter() - began) / len(builtin)
        for each in builtin:
            mask = mask_in(observations[each.seat], infos.get(each.seat, {}))
            actions[each.seat] = each.checked(chosen[each.seat], mask, seconds)
    return actions


def _is_deterministic(agent: Any) -> bool:
    return isinstance(agent, Frozen) and agent.deterministic


def _seeded_copy(space: Space[Any], seed: int) -> Space[Any]:
    is_simple = isinstance(space, (spaces.Discrete, spaces.Box))
    space = copy.copy(space) if is_simple else copy.deepcopy(space)
    space.seed(seed)
    return space


def _fresh(agent: Any, game: Any) -> tuple[Any, Iterable[Any]]:
    """A new agent, and the objects in it among which to look for generators."""
    if _is_class(agent):
        made = agent()
        return made, getattr(made, "__dict__", {}).values()
    # An agent that looks at the game must go on seeing the live one.
    copies: dict[int, Any] = {id(layer): layer for layer in layers_of_game(game)}
    try:
        return copy.deepcopy(agent, copies), copies.values()
    except Exception as error:
        raise TypeError(
            "each episode plays a fresh copy of an agent, and this one cannot be copied "
            f"({summary_of(error):.200}); give its class, or functools.partial(its class, ...)"
        ) from None


def _reseed(parts: Iterable[Any], seed: int) -> None:
    """Or every copy of an agent with a generator of its own would make the same draws."""
    torchs = getattr(sys.modules.get("torch"), "Generator", ())
    kinds = np.random.Generator, np.random.RandomState, random.Random, Space, torchs
    generators: list[Any] = [part for part in parts if isinstance(part, kinds)]
    for number, generator in enumerate(generators):
        own = int(np.random.SeedSequence(seed, spawn_key=(number,)).generate_state(1)[0])
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            (getattr(generator, "manual_seed", None) or generator.seed)(own)


def _fitted(action: Any, space: Space[Any]) -> Any:
    """The action in its space's own type, or None if it is not in the space."""
    try:
        if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            action = np.asarray(action, space.dtype)
        elif isinstance(action, np.ndarray) and isinstance(space, spaces.Discrete):
            action = action[()]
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
