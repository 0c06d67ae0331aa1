"""Infos by key, with the rows that have each, so that rows can be picked and joined in bulk."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastenv._spaces.infos import add_column, merge_column
from fastenv.remote._dial_in import values
from fastenv.remote._dial_in.messages import Refusal
from fastenv.remote._dial_in.values import Array

MAX_KEYS = 4096
# Above this, a column is of objects, or one row's large array would be paid for in every row.
_MAX_PADDED_BYTES = 2**30


class Entry(NamedTuple):
    """``content`` has a value for each of ``rows`` or, for dicts, their own entries."""

    rows: Array
    content: Array | dict[Any, Entry]


Entries = dict[Any, Entry]


def from_batch(infos: Mapping[Any, Any], count: int, within: Array | None = None) -> Entries:
    """From Gymnasium's vector form. ``within`` is the mask of the dict that holds these keys."""
    entries = {}
    masks = {f"_{key}" for key in infos}
    for key, column in infos.items():
        mask = infos.get(f"_{key}")
        if mask is None and key in masks:
            continue
        # An env's own key may have taken the mask's name.
        if not (isinstance(mask, np.ndarray) and mask.dtype == bool and mask.ndim == 1):
            mask = np.ones(count, bool)
        mask = mask if within is None else mask & within
        if len(rows := np.flatnonzero(mask)):
            is_nested = isinstance(column, dict)
            content = from_batch(column, count, mask) if is_nested else column[rows]
            entries[key] = Entry(rows, content)
    return entries


def from_row(info: Mapping[Any, Any]) -> Entries:
    if len(info) > MAX_KEYS:
        raise Refusal(f"the info has more keys than the limit of {MAX_KEYS}")
    only = np.zeros(1, np.intp)
    return {
        key: Entry(only, np.array([value]) if type(value) is float else values.objects([value]))
        for key, value in info.items()
    }


def row_of(entries: Entries, row: int) -> dict[Any, Any]:
    info: dict[Any, Any] = {}
    for key, (rows, content) in entries.items():
        place = int(rows.searchsorted(row))
        if place < len(rows) and rows[place] == row:
            if isinstance(content, dict):
                info[key] = row_of(content, row)
            else:
                value = content[place]
                info[key] = value.copy() if isinstance(value, np.ndarray) else value
    return info


def moved(entries: Entries, places: Array) -> Entries:
    """With each row at its new place, or left out if that is negative."""
    kept = {}
    for key, (rows, content) in entries.items():
        new_rows = places[rows]
        stays = new_rows >= 0
        if stays.any():
            own = moved(content, places) if isinstance(content, dict) else content[stays]
            kept[key] = Entry(new_rows[stays], own)
    return kept


def to_batch(parts: Sequence[Entries], count: int) -> dict[Any, Any]:
    """Gymnasium's vector form, from parts that share no row."""
    by_key: dict[Any, list[Entry]] = {}
    for part in parts:
        for key, entry in part.items():
            by_key.setdefault(key, []).append(entry)
    infos: dict[Any, Any] = {}
    for key, entries in by_key.items():
        rows = np.concatenate([entry.rows for entry in entries]).tolist()
        add_column(infos, key, rows, _column(entries, rows, count), count)
    return infos


def _column(entries: list[Entry], rows: list[int], count: int) -> Any:
    arrays = [each.content for each in entries if not isinstance(each.content, dict)]
    if not arrays:
        return to_batch([each.content for each in entries], count)  # type: ignore[misc]
    fits = max(array.nbytes // len(array) for array in arrays) * count <= _MAX_PADDED_BYTES
    forms = {(array.dtype, array.shape[1:]) for array in arrays}
    if fits and len(arrays) == len(entries) and len(forms) == 1 and arrays[0].dtype != object:
        column = np.zeros((count, *arrays[0].shape[1:]), arrays[0].dtype)
        column[rows] = np.concatenate(arrays)
        return column
    cells = [cell for entry in entries for cell in _cells(entry)]
    if fits:
        return merge_column(rows, cells, count)
    column = np.full(count, None, object)
    column[rows] = values.objects(cells)
    return column


def _cells(entry: Entry) -> list[Any]:
    if not isinstance(entry.content, dict):
        return list(entry.content)
    dicts: dict[int, dict[Any, Any]] = {row: {} for row in entry.rows.tolist()}
    for key, inner in entry.content.items():
        for row, cell in zip(inner.rows.tolist(), _cells(inner), strict=True):
            dicts[row][key] = cell
    return list(dicts.values())


def write(messages: Any, entries: Entries) -> None:
    for key, entry in entries.items():
        try:
            _write_entry(messages, key, entry, ())
        except TypeError as error:
            raise values.unsendable_info(key, error) from None


def _write_entry(messages: Any, key: Any, entry: Entry, parents: tuple[int, ...]) -> None:
    message = messages.add(rows=entry.rows.tolist())
    values.write_value(message.key, key, parents)
    if not isinstance(entry.content, dict):
        values.write_column(message.column, entry.content, parents)
    elif len(parents) < values.MAX_DEPTH:
        for inner_key, inner in entry.content.items():
            _write_entry(message.nested, inner_key, inner, (*parents, id(entry)))
    else:
        raise TypeError(f"a value nests deeper than the limit of {values.MAX_DEPTH}")


def read(messages: Any, count: int) -> Entries:
    if not messages:
        return {}
    if _count_keys(messages) > MAX_KEYS:
        raise Refusal(f"the infos have more keys than the limit of {MAX_KEYS}")
    return _read(messages, set(range(count)))


def _count_keys(messages: Any) -> int:
    return len(messages) + sum(_count_keys(message.nested) for message in messages[: MAX_KEYS + 1])


def _read(messages: Any, allowed: set[int]) -> Entries:
    entries = {}
    for message in messages:
        key, rows = values.checked_key(values.read_value(message.key)), list(message.rows)
        name = f"the info {key!r:.60}"
        if key in entries:
            raise Refusal(f"{name} is given twice")
        if not rows or rows != sorted(allowed.intersection(rows)):
            raise Refusal(f"{name} has rows {rows[:8]}; give rising places among its parent's")
        content: Array | Entries
        if message.HasField("column"):
            content = values.read_column(message.column, len(rows), name)
        else:
            content = _read(message.nested, set(rows))
        entries[key] = Entry(np.array(rows), content)
    return entries
