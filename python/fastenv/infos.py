"""Gymnasium's info columns, where envs' values differ. The core makes the uniform ones."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX_DEPTH = 128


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
    infos[key] = column
    infos[f"_{key}"] = mask = np.zeros(count, np.bool_)
    mask[rows] = True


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
    if not all(
        isinstance(value, (int, float, np.generic, np.ndarray, list, tuple)) for value in values
    ):
        return None
    try:
        arrays = [np.asarray(value) for value in values]
    except ValueError:
        return None
    first = arrays[0]
    if any(array.shape != first.shape for array in arrays):
        return None
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        candidates = [first.dtype]
    elif all(dtype.kind in "biufc" for dtype in dtypes):
        candidates = [first.dtype, np.result_type(*dtypes)]
    elif len({dtype.kind for dtype in dtypes}) == 1 and first.dtype.kind in "SU":
        candidates = [np.result_type(*dtypes)]
    else:
        return None
    for dtype in candidates:
        if all(_holds(dtype, array) for array in arrays):
            column = np.zeros((count, *first.shape), dtype)
            for row, array in zip(rows, arrays, strict=True):
                column[row, ...] = array
            return column
    return None


def _holds(dtype: np.dtype[Any], array: NDArray[Any]) -> bool:
    if array.dtype == dtype or dtype.kind in "SU":
        return True
    if array.dtype.kind == "c" and dtype.kind != "c":
        return False
    with np.errstate(all="ignore"):
        # As Python numbers, because NumPy would round a large integer to compare it with a float.
        pairs = zip(array.astype(dtype).ravel().tolist(), array.ravel().tolist(), strict=True)
    return all(kept == own or (kept != kept and own != own) for kept, own in pairs)


def _object_column(rows: list[int], values: list[Any], count: int) -> NDArray[np.object_]:
    column = np.full(count, None, object)
    for row, value in zip(rows, values, strict=True):
        column[row] = value
    return column
