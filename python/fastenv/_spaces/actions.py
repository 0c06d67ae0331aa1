"""A batch of actions as a checked list with an entry per row or block. Nothing is ever cast."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space, iterate

from fastenv._spaces.layout import Layout, Path, children_of, is_array_space, spell, walk


class Actions:
    """Splits actions that come as Gymnasium's columns or, if ``by_row``, as SB3's rows."""

    def __init__(self, space: Space[Any], count: int, *, by_row: bool) -> None:
        self._space = space
        self._count = count
        self._by_row = by_row
        self._shapes = [
            (path, tuple(part.shape or ())) for path, part in walk(space) if is_array_space(part)
        ]
        self._own_batches = {
            path: batch_space(part, count) for path, part in walk(space) if _batches_itself(part)
        }
        self._key_orders = {} if by_row else dict(_key_orders(space, batch_space(space, 1), ()))
        self._layout = Layout(space)
        self.array_shape = tuple(space.shape or ()) if is_array_space(space) else None

    def split(self, actions: Any, env_ids: Sequence[int] | None = None) -> list[Any]:
        """``env_ids`` is for messages, if the actions are for only some envs."""
        rows = self._listed(actions, ()) if self._by_row else self._rows(self._space, actions, ())
        for path, shape in self._shapes:
            for env_id, action in zip(env_ids or range(self._count), rows, strict=True):
                if shape or path or type(action) is not int:
                    _check_shape(f"env {env_id}", action, path, shape)
        return rows

    def split_blocks(self, actions: Any, firsts: Sequence[int]) -> list[Any]:
        """``firsts`` has each block's first row, and then the number of rows."""
        columns = []
        for path, shape in self._shapes:
            _check_shape("the batch", actions, path, (self._count, *shape))
            columns.append(np.asarray(functools.reduce(operator.getitem, path, actions)))
        return [self._layout.row(columns, slice(*rows)) for rows in itertools.pairwise(firsts)]

    def _rows(self, space: Space[Any], actions: Any, path: Path) -> list[Any]:
        children = children_of(space)
        if children is None:
            if path in self._own_batches:
                actions = list(iterate(self._own_batches[path], actions))
            return self._listed(actions, path)
        columns = {}
        for key in self._key_orders.get(path, children):
            child = children[key]
            try:
                column = actions[key]
            except (LookupError, TypeError):
                raise ValueError(
                    f"{spell('actions', path)} has no {key!r}; give each part of the action "
                    "space a batch of its own, as envs.action_space.sample() does"
                ) from None
            columns[key] = self._rows(child, column, (*path, key))
        rows = range(self._count)
        if isinstance(space, spaces.Dict):
            return [{key: column[row] for key, column in columns.items()} for row in rows]
        return [tuple(column[row] for column in columns.values()) for row in rows]

    def _listed(self, actions: Any, path: Path) -> list[Any]:
        advice = f"give one action for each of the {self._count} envs"
        try:
            rows = None if isinstance(actions, (Mapping, str)) else list(actions)
        except TypeError:
            rows = None
        if rows is None:
            raise ValueError(f"{spell('actions', path)} is {actions!r:.80}, not a batch; {advice}")
        if len(rows) != self._count:
            raise ValueError(f"{spell('actions', path)} has {len(rows)} entries; {advice}")
        return rows


def _key_orders(
    space: Space[Any], batched: Space[Any], path: Path
) -> Iterator[tuple[Path, list[Any]]]:
    """Gymnasium gives an env its keys in the batched space's order, which may be another."""
    children, batched_children = children_of(space), children_of(batched)
    if children is not None and batched_children is not None:
        yield path, list(batched_children)
        for key, child in children.items():
            yield from _key_orders(child, batched_children[key], (*path, key))


def _batches_itself(space: Space[Any]) -> bool:
    standard = (batch_space.dispatch(Space), batch_space.dispatch(spaces.Text))
    return not is_array_space(space) and batch_space.dispatch(type(space)) not in standard


def _check_shape(owner: str, action: Any, path: Path, shape: tuple[int, ...]) -> None:
    try:
        for key in path:
            action = action[key]
        found = f"has shape {tuple(np.shape(action))}" if np.shape(action) != shape else None
    except (LookupError, TypeError):
        found = "is missing"
    except ValueError:
        found = "is ragged"
    if found:
        raise ValueError(
            f"{spell('action', path)} for {owner} {found}, but the action space needs "
            f"shape {shape}; reshape the actions, or correct action_space"
        )
