"""The spaces of the old ``gym`` package as Gymnasium's. They are known by name: no import."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gymnasium import Space, spaces


def is_space(value: object) -> bool:
    return isinstance(value, Space) or bool(_old_kinds(value))


def converted(space: Any) -> Space[Any]:
    """Raises ``TypeError`` for what is neither a Gymnasium space nor one of gym's standard ones."""
    if isinstance(space, Space):
        return space
    for kind in _old_kinds(space):
        if kind in _CONVERTERS:
            return _CONVERTERS[kind](space)
    raise TypeError(f"{space!r:.80} is not a Gymnasium space or one of gym's standard spaces")


def _old_kinds(value: object) -> list[str]:
    return [
        base.__name__ for base in type(value).__mro__ if base.__module__.startswith("gym.spaces")
    ]


def _graph(old: Any) -> Space[Any]:
    edges: Any = None if old.edge_space is None else converted(old.edge_space)
    nodes: Any = converted(old.node_space)
    return spaces.Graph(nodes, edges)


_CONVERTERS: dict[str, Callable[[Any], Space[Any]]] = {
    "Box": lambda old: spaces.Box(old.low, old.high, old.shape, old.dtype),
    "Discrete": lambda old: spaces.Discrete(old.n, start=getattr(old, "start", 0)),
    "MultiDiscrete": lambda old: spaces.MultiDiscrete(old.nvec, old.dtype),
    "MultiBinary": lambda old: spaces.MultiBinary(old.n),
    "Tuple": lambda old: spaces.Tuple([converted(part) for part in old.spaces]),
    # Pairs keep their order, where a dict's keys would be sorted.
    "Dict": lambda old: spaces.Dict([(key, converted(part)) for key, part in old.spaces.items()]),
    "Text": lambda old: spaces.Text(
        old.max_length, min_length=old.min_length, charset="".join(sorted(old.character_set))
    ),
    "Sequence": lambda old: spaces.Sequence(converted(old.feature_space)),
    "Graph": _graph,
}
