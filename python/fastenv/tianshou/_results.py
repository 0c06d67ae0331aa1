"""A pool's results in Tianshou's form, kept until they are asked for by id."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from fastenv._common.batch import Batch
from fastenv._spaces.layout import children_of, is_array_space


class Results:
    """A pool gives whichever envs are ready, so steps may arrive while a reset is awaited.

    Every field of a kept ``Batch`` is one array: infos and Dict observations are arrays of dicts.
    """

    def __init__(self, space: Space[Any]) -> None:
        self._split_space = None if is_array_space(space) else space
        self._kept: Batch | None = None

    @property
    def env_ids(self) -> list[int]:
        return [] if self._kept is None else list(self._kept.env_ids.tolist())

    def add(self, batch: Batch) -> None:
        count, obs = len(batch.env_ids), batch.obs
        if self._split_space is not None:
            obs = np.fromiter(_by_env(self._split_space, obs), object, count)
        infos: Any = np.fromiter(batch.infos, object, count)
        batch = batch._replace(obs=obs, infos=infos)
        if self._kept is not None:
            pairs: Iterable[Any] = zip(self._kept, batch, strict=True)
            batch = Batch._make(np.concatenate(pair) for pair in pairs)
        self._kept = batch

    def pop(self, env_ids: list[int]) -> Batch:
        """The results of these envs, in this order."""
        kept, kept_ids = self._kept, self.env_ids
        assert kept is not None
        if env_ids == kept_ids:
            self._kept = None
            return kept
        positions = {env_id: position for position, env_id in enumerate(kept_ids)}
        chosen = _select(kept, [positions.pop(env_id) for env_id in env_ids])
        self._kept = _select(kept, list(positions.values())) if positions else None
        return chosen

    def drop(self, env_ids: Iterable[int]) -> None:
        if kept := set(self.env_ids).intersection(env_ids):
            self.pop(list(kept))


def _select(batch: Batch, positions: list[int]) -> Batch:
    columns: Iterable[Any] = batch
    index = np.array(positions)
    return Batch._make(column[index] for column in columns)


def _by_env(space: Space[Any], batched: Any) -> Iterable[Any]:
    children = children_of(space)
    if children is None:
        return list(batched)
    parts = zip(*(_by_env(child, batched[key]) for key, child in children.items()), strict=True)
    if isinstance(space, spaces.Dict):
        return [dict(zip(children, own, strict=True)) for own in parts]
    return parts
