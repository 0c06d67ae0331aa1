"""Gymnasium's info columns: from envs' values that differ, from blocks' columns, and as rows."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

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


def add_column(infos: dict[Any, Any], key: Any, rows: Any, column: Any, count: int) -> None:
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


def _object_column(rows: Iterable[int], values: Iterable[Any], count: int) -> NDArray[np.object_]:
    column = np.full(count, None, object)
    for row, value in zip(rows, values, strict=True):
        column[row] = value
    return column


def add_final(
    infos: dict[Any, Any], rows: Any, observations: list[Any], last: dict[Any, Any], count: int
) -> None:
    """What same-step autoreset adds for the rows that have ended."""
    add_column(infos, "final_obs", rows, _object_column(rows, observations, count), count)
    add_column(infos, "final_info", rows, last, count)


class Part(NamedTuple):
    """Some rows of a block's infos, and where they go."""

    infos: dict[Any, Any]
    size: int  # The block's rows.
    source: slice | NDArray[np.intp]
    target: slice | NDArray[np.intp]


def join_infos(parts: Sequence[Part], count: int) -> dict[Any, Any]:
    """New columns of ``count`` rows. One gets a mask if a part has one, or if it has gaps."""
    by_key: dict[Any, list[tuple[Part, Any, Any]]] = {}
    for part in parts:
        for key, column, mask in _columns(part.infos, part.size):
            if mask is None or isinstance(part.source, slice) or mask[part.source].any():
                by_key.setdefault(key, []).append((part, column, mask))
    joined: dict[Any, Any] = {}
    for key, pieces in by_key.items():
        if all(isinstance(column, dict) for _, column, _ in pieces):
            joined[key] = join_infos([each._replace(infos=own) for each, own, _ in pieces], count)
        else:
            joined[key] = _joined_column([piece[:2] for piece in pieces], count)
        present = np.zeros(count, np.bool_)
        for part, _, mask in pieces:
            present[part.target] = True if mask is None else mask[part.source]
        if any(mask is not None for *_, mask in pieces) or not present.all():
            joined[f"_{key}"] = present
    return joined


def _joined_column(pieces: list[tuple[Part, Any]], count: int) -> NDArray[Any]:
    forms = {
        (own.shape[1:], "number" if own.dtype.kind in "biufc" else own.dtype.kind)
        if isinstance(own, np.ndarray)
        else None
        for _, own in pieces
    }
    columns = [own for _, own in pieces]
    if len(forms) > 1:
        columns = [_objects(_cells(own, part.size, slice(None))) for part, own in pieces]
    shape, dtype = (count, *columns[0].shape[1:]), np.result_type(*{own.dtype for own in columns})
    joined = np.empty(shape, dtype) if dtype.kind == "O" else np.zeros(shape, dtype)
    for (part, _), column in zip(pieces, columns, strict=True):
        joined[part.target] = column[part.source]
    return joined


def split_infos(infos: dict[Any, Any], size: int, rows: Any) -> list[dict[Any, Any]]:
    """A dict for each of these rows of a block."""
    split: list[dict[Any, Any]] = [{} for _ in np.arange(size)[rows]]
    for key, column, mask in _columns(infos, size):
        present = range(len(split)) if mask is None else np.flatnonzero(mask[rows]).tolist()
        cells = _cells(column, size, rows if mask is None else np.arange(size)[rows][present])
        for position, cell in zip(present, cells, strict=True):
            split[position][key] = cell
    return split


def _cells(column: Any, size: int, rows: Any) -> Any:
    return split_infos(column, size, rows) if isinstance(column, dict) else column[rows]


def _columns(infos: dict[Any, Any], size: int) -> Iterable[tuple[Any, Any, Any]]:
    """Each key, with a dict or an array of ``size`` rows, and with its mask or None."""
    masks: dict[str, Any] = {f"_{key}": infos.get(f"_{key}") for key in infos}
    masks = {name: mask for name, mask in masks.items() if _is_mask(mask) and len(mask) == size}
    for key, value in infos.items():
        if key not in masks:
            yield key, _as_column(value, size), masks.get(f"_{key}")


def _as_column(value: Any, size: int) -> Any:
    """A value that has no entry for each row is the whole block's, and so every row's."""
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple) and value and all(map(_has_rows, value, [size] * len(value))):
        return _objects(list(zip(*value, strict=True)))  # A batch of a Tuple space.
    if isinstance(value, (list, tuple)):
        return _objects(value if len(value) == size else [value] * size)
    if _has_rows(value, size):
        return np.asarray(value)
    return np.full(size, value) if _is_number(value) else _objects([value] * size)


def _has_rows(value: Any, size: int) -> bool:
    return getattr(value, "shape", ())[:1] == (size,)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.number, np.bool_))


def _objects(values: Any) -> NDArray[np.object_]:
    return np.fromiter(values, object, len(values))
