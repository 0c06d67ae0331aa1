"""The agents that a list game holds and runs in its own ``act``."""

from __future__ import annotations

import contextlib
import copy
import enum
import inspect
import numbers
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from gymnasium import Space

from fastenv._adapters import old_spaces
from fastenv._common.errors import SnapshotError, summary_of
from fastenv._common.signatures import layers_of
from fastenv._snapshot.state.objects import inherits
from fastenv.games._copying import Memo, deep_copy, reseed, sharing
from fastenv.games._pommerman import CHARACTER

Memory = dict[str, Any]  # An agent's attributes, apart from those that belong to the game.

_ABSENT = object()
_IMMUTABLE = (type(None), numbers.Number, str, bytes, tuple, frozenset, enum.Enum)


class BuiltinAgents:
    """Runs them for some seats, and makes their moves repeat by seed and by snapshot.

    They remember across the env's resets, and the env's JSON leaves that out. They are found as
    the env's list of objects with ``act``. The env is an argument, so that this can be stored.
    """

    def __init__(self, env: Any) -> None:
        self._space = _own_action_space(env, None)  # What they sample actions from.
        self._initial: dict[int, Memory] = {}  # By seat number: what a seeded game starts from.
        self._latest: dict[int, Memory] = {}  # Uncopied, as the env's last call left it.

    def act(self, env: Any, observations: Any, seats: Collection[int], spared: int | None) -> Any:
        """Calls ``env.act``, in which only the agents of ``seats`` must be able to move."""
        with contextlib.ExitStack() as stack:
            if spared is not None:
                env.set_training_agent(spared)
                stack.callback(env.set_training_agent, None)
            holder, name, agents = _find_agents(env)
            if len(agents) == len(observations):
                guarded = [each if n in seats else _Unused(each) for n, each in enumerate(agents)]
                stack.enter_context(_replaced(holder, name, guarded))
            if self._space is not None:
                stack.enter_context(_replaced(holder, "action_space", self._space))
            return env.act(observations)

    @contextlib.contextmanager
    def tracking(self, env: Any) -> Iterator[None]:
        """Goes around each call to the env.

        An attribute that was assigned between calls is the user's setting, not something that
        the agent remembers, so later seeded games start from its new value.
        """
        for number, memory in enumerate(_memories(env)):
            latest = self._latest.get(number, {})
            new = {k: v for k, v in memory.items() if not _is_same(v, latest.get(k, _ABSENT))}
            self._initial.setdefault(number, {}).update(new and _copied(new, _shared(env)))
        try:
            yield
        finally:
            self._latest = dict(enumerate(_memories(env)))

    def seed(self, env: Any, seed: int) -> None:
        """Makes the agents forget earlier games, and reseeds their generators."""
        shared, memo = _shared(env), _shared(env)
        seats = range(len(_find_agents(env)[2]))
        _set_memories(env, [_copied(self._initial[number], memo) for number in seats])
        reseed([part for key, part in memo.items() if key not in shared], seed)
        self._space = _own_action_space(env, seed)

    def get_state(self, env: Any) -> Any:
        """A copy of what the agents remember, with a marker for each reference into the env."""
        held = {id(value) for memory in self._initial.values() for value in memory.values()}
        parts = _parts(env)
        markers: dict[Any, list[Any]] = {
            key: [] for key, part in parts.items() if id(part) in held or key[1] is None
        }
        memo = _constants(env) | {id(parts[key]): marker for key, marker in markers.items()}
        try:
            return markers, deep_copy((vars(self), _memories(env)), memo)
        except Exception as error:
            raise SnapshotError(
                f"a built-in agent of {type(env).__name__} holds what cannot be copied "
                f"({summary_of(error):.200}); keep that in a module or class attribute"
            ) from error

    def set_state(self, env: Any, state: Any) -> None:
        (markers, saved), parts = state, _parts(env)
        memo = _constants(env) | {id(marker): parts[key] for key, marker in markers.items()}
        own, memories = deep_copy(saved, memo)
        vars(self).update(own)
        _set_memories(env, memories)


class _Unused:
    """A built-in agent whose move is discarded, so it may be a placeholder that raises.

    It still runs, since its draws are part of what a seed gives.
    """

    def __init__(self, agent: Any) -> None:
        self._agent = agent

    def __getattr__(self, name: str) -> Any:
        return getattr(self._agent, name)

    def act(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._agent.act(*args, **kwargs)
        except Exception:
            return 0


@contextlib.contextmanager
def _replaced(holder: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(holder, name)
    try:
        setattr(holder, name, value)
        yield
    finally:
        setattr(holder, name, original)


def _find_agents(env: Any) -> tuple[Any, str, Sequence[Any]]:
    """The layer and attribute that hold the agents, and the agents. Empty if there are none."""
    for layer in layers_of(env):
        for name, value in getattr(layer, "__dict__", {}).items():
            if isinstance(value, (list, tuple)) and any(hasattr(type(v), "act") for v in value[:4]):
                return layer, name, value
    return None, "", ()


def _own_action_space(env: Any, seed: int | None) -> Space[Any] | None:
    """A copy with its own generator: old gym's spaces share one that nothing seeds or saves."""
    holder = _find_agents(env)[0]
    try:
        space = old_spaces.converted(inspect.getattr_static(holder, "action_space", None))
    except TypeError:
        return None
    space = copy.deepcopy(space)
    space.seed(seed)
    return space


def _parts(env: Any) -> dict[tuple[Any, str | None], Any]:
    """The env's layers, agents and mutable attributes, by a key that holds in any copy of it."""
    parts: dict[tuple[Any, str | None], Any] = {}
    for number, layer in enumerate(layers_of(env)):
        parts[number, None] = layer
        parts |= {(number, name): value for name, value in getattr(layer, "__dict__", {}).items()}
    parts |= {(f"agent {number}", None): each for number, each in enumerate(_find_agents(env)[2])}
    return {key: part for key, part in parts.items() if not isinstance(part, _IMMUTABLE)}


def _constants(env: Any) -> Memo:
    """The attributes of the agents' classes and modules, which no copy duplicates."""
    memo: Memo = {}
    for cls in {cls for agent in _find_agents(env)[2] for cls in type(agent).__mro__[:-1]}:
        module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        memo |= sharing([*vars(cls).values(), *module.values()])
    return memo


def _shared(env: Any) -> Memo:
    return _constants(env) | sharing(_parts(env).values())


def _memories(env: Any) -> list[Memory]:
    return [
        {name: value for name, value in getattr(agent, "__dict__", {}).items() if name != CHARACTER}
        for agent in _find_agents(env)[2]
    ]


def _set_memories(env: Any, memories: list[Memory]) -> None:
    for agent, memory in zip(_find_agents(env)[2], memories, strict=True):
        attributes = getattr(agent, "__dict__", {})
        for name in attributes.keys() - {CHARACTER}:
            del attributes[name]
        attributes.update(memory)


def _copied(memory: Memory, memo: Memo) -> Memory:
    """Keeps a network, which may be in training, and what cannot be copied, such as a socket."""
    copied = dict(memory)
    for name, value in memory.items():
        if not inherits(value, "torch", "Module"):
            with contextlib.suppress(Exception):
                copied[name] = deep_copy(value, memo)
    return copied


def _is_same(one: Any, other: Any) -> bool:
    """Identity, which a snapshot keeps for everything but numbers."""
    is_number = type(one) is type(other) and type(one) in (int, float)
    return one is other or (is_number and one == other)
