"""Gymnasium's info columns, where envs' values differ. C++ builds the uniform ones."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX_DEPTH = 128
_ARRAY_LIKE = (int, float, complex, np.generic, np.ndarray, list, tuple)


def merge_column(
    rows: list[int], values: list[Any], count: int, parents: tuple[list[Any], ...] = ()
) -> Any:
    """Gymnasium's own column wherever that holds every value, and a wider one otherwise."""
    if len(parents) < _MAX_DEPTH and all(isinstance(value, dict) for value in values):
        # A dict that contains itself would expand for ever.
        ancestors = {id(parent) for level in parents for parent in level}
        if ancestors.isdisjoint(map(id, values)):
            return _merge_dicts(rows, values, count, (*parents, values))
    if _starts_numeric_column(values[0]):
        column = _numeric_column(rows, values, count)
        if column is not None:
            return column
    return _object_column(rows, values, count)


def add_column(infos: dict[Any, Any], key: Any, rows: list[int], column: Any, count: int) -> None:
    mask = np.zeros(count, np.bool_)
    mask[rows] = True
    for name, value in ((key, column), (f"_{key}", mask)):
        # A mask may share its name with another, or with an env's own key.
        are_masks = _is_mask(infos.get(name)) and _is_mask(value)
        infos[name] = infos[name] | value if are_masks else value


def _is_mask(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.bool_ and value.ndim == 1


def _merge_dicts(
    rows: list[int], dicts: list[Any], count: int, parents: tuple[list[Any], ...]
) -> dict[Any, Any]:
    cells: dict[Any, dict[int, Any]] = {}
    for row, info in zip(rows, dicts, strict=True):
        for key, value in info.items():
            cells.setdefault(key, {})[row] = value
    merged: dict[Any, Any] = {}
    for key, by_row in cells.items():
        own_rows, values = list(by_row), list(by_row.values())
        if key == "final_obs":
            column = _object_column(own_rows, values, count)
        else:
            column = merge_column(own_rows, values, count, parents)
        add_column(merged, key, own_rows, column, count)
    return merged


def _starts_numeric_column(value: Any) -> bool:
    return type(value) in (int, float, bool) or isinstance(value, (np.number, np.ndarray))


def _numeric_column(rows: list[int], values: list[Any], count: int) -> NDArray[Any] | None:
    """The first of Gymnasium's dtype and the common dtype that gives every value back."""
    if not all(isinstance(value, _ARRAY_LIKE) for value in values):
        return None
    with contextlib.suppress(TypeError, ValueError):
        arrays = [np.asarray(value) for value in values]
        first = arrays[0]
        if any(array.shape != first.shape for array in arrays):
            return None
        if (column := _filled(rows, values, (count, *first.shape), first.dtype)) is not None:
            return column
        common = np.result_type(*{array.dtype for array in arrays})
        if common.kind != "O":
            return _filled(rows, values, (count, *first.shape), common)
    return None


def _filled(
    rows: list[int], values: list[Any], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> NDArray[Any] | None:
    column = np.zeros(shape, dtype)
    for row, value in zip(rows, values, strict=True):
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype == dtype:
            column[row, ...] = value
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # What a cast loses is looked for below.
                column[row, ...] = value
        except (TypeError, ValueError, OverflowError):
            return None
        if dtype.kind != "O" and not all(map(_is_same, _items(column[row]), _items(value))):
            return None
    return column


def _items(value: Any) -> list[Any]:
    """As Python's numbers, because NumPy would round a large integer to compare it with a float."""
    items = np.asarray(value, object).ravel().tolist()
    return [item.item() if isinstance(item, np.generic) else item for item in items]


def _is_same(kept: Any, own: Any) -> bool:
    return bool(kept == own or (kept != kept and own != own))


def _object_column(rows: list[int], values: list[Any], count: int) -> NDArray[np.object_]:
    column = np.full(count, None, object)
    for row, value in zip(rows, values, strict=True):
        column[row] = value
    return column
