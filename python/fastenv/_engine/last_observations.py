"""A private copy of each row's last good observation. A dying worker may tear the shared one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastenv._backends.rows import Rows
from fastenv._spaces.layout import Layout


class LastObservations:
    def __init__(self, layout: Layout, rows: Rows) -> None:
        self._layout, self._rows = layout, rows
        self._leaves: list[Any] = []
        self.restored: Mapping[int, Any] = {}  # By env. They count until the next batch is saved.

    def save_all(self, leaves: list[Any]) -> None:
        self._leaves, self.restored = leaves, {}

    def save_rows(self, rows: NDArray[np.int64], leaves: list[Any]) -> None:
        self._leaves = self._leaves or [
            {} if leaf.dtype is None else np.zeros((self._rows.count, *leaf.shape), leaf.dtype)
            for leaf in self._layout.leaves
        ]
        for kept, column in zip(self._leaves, leaves, strict=True):
            if isinstance(kept, dict):
                kept.update(zip(rows.tolist(), column, strict=True))
            else:
                kept[rows] = column

    def of(self, env_id: int) -> Any:
        """A game's is a list, with one for each row."""
        if env_id in self.restored:
            return self.restored[env_id]
        if self._rows.has_blocks:
            return self._layout.row(self._leaves, self._rows.slice_of(env_id))
        return self.by_row(env_id) if self._rows.has_games else self.by_row(env_id)[0]

    def by_row(self, env_id: int) -> list[Any]:
        return [self._layout.row(self._leaves, row) for row in self._rows.of(env_id)]
