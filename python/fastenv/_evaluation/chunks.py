"""Action chunks: several actions from one call of a policy."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium import Space, wrappers

from fastenv._spaces.actions import Actions
from fastenv._spaces.checks import differences
from fastenv._spaces.layout import Layout, spell

SKIP_ATTRIBUTE = "needs_observation"

# The `step` methods that hand an observation on, and neither change it nor keep it.
_PASSING_STEPS = [
    wrapper.step
    for wrapper in (
        gym.Wrapper,
        gym.ActionWrapper,
        gym.RewardWrapper,
        wrappers.TimeLimit,
        wrappers.OrderEnforcing,
        wrappers.PassiveEnvChecker,
        wrappers.RecordEpisodeStatistics,
    )
]


class ChunkSpace(Space[Any]):
    """Sequences of another space's actions. A pool sends each as it is."""

    def __init__(self, single: Space[Any]) -> None:
        super().__init__()
        self.single = single

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ChunkSpace) and not differences(self.single, other.single)

    def __repr__(self) -> str:
        return repr(self.single)


class ChunkSplitter:
    """Checks what a policy or an agent returned, and makes a sequence of actions of each chunk."""

    def __init__(self, space: Space[Any]) -> None:
        self._space = space
        self._layout = Layout(space)

    def split_batch(self, actions: Any, rows: int) -> list[Sequence[Any]]:
        columns, length = self._columns(actions, (rows,))
        return [self._actions([column[row] for column in columns], length) for row in range(rows)]

    def split(self, chunk: Any) -> Sequence[Any]:
        return self._actions(*self._columns(chunk, ()))

    def _actions(self, columns: list[Any], length: int) -> Sequence[Any]:
        if self._layout.is_one_array:
            return cast("Sequence[Any]", columns[0])
        return Actions(self._space, length, by_row=False).split(self._layout.observation(columns))

    def _columns(self, actions: Any, batch: tuple[int, ...]) -> tuple[list[Any], int]:
        """Each leaf's array, and the number of actions in a chunk."""
        columns: list[Any] = []
        length = None
        for leaf in self._layout.leaves:
            column = _array_at(actions, leaf.path, is_numeric=leaf.dtype is not None)
            shape = () if column is None else column.shape
            length = length or (shape[len(batch)] if len(shape) > len(batch) else None)
            if not length or shape != (*batch, length, *leaf.shape):
                found = "is missing or ragged" if column is None else f"has shape {shape}"
                wanted = ", ".join(map(str, (*batch, length if columns else "K", *leaf.shape)))
                raise ValueError(
                    f"{spell('actions', leaf.path)} {found}, and chunks=True needs the shape "
                    f"({wanted}); return K actions for each observation, with K at least 1, or "
                    "leave out chunks=True"
                )
            columns.append(column)
        assert length is not None
        return columns, length


def _array_at(actions: Any, path: tuple[Any, ...], *, is_numeric: bool) -> Any:
    try:
        for key in path:
            actions = actions[key]
    except (LookupError, TypeError):
        return None
    try:
        return np.asarray(actions, None if is_numeric else object)
    except ValueError:
        return None


def layer_that_can_skip(env: Any) -> Any:
    """The layer with ``needs_observation``, unless a wrapper round it reads observations."""
    while inspect.getattr_static(env, SKIP_ATTRIBUTE, None) is None:
        if not isinstance(env, gym.Wrapper) or type(env).step not in _PASSING_STEPS:
            return None
        env = env.env
    return env
