"""Values as PARL's protocol has them: flat lists of doubles, and JSON."""

from __future__ import annotations

import enum
import json
import math
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from fastenv.remote._dial_in.messages import Refusal
from fastenv.remote._dial_in.spaces import Leaves
from fastenv.remote._dial_in.values import MAX_DEPTH, Array, unsendable_info

FIRST, LAST_OBS, TIMEOUT = OWN_KEYS = ("first", "last_obs", "timeout")


class Flat:
    """The leaves one after another, in the space's order. A Discrete is one number."""

    def __init__(self, leaves: Leaves) -> None:
        for name, leaf, part in zip(leaves.names, leaves.layout.leaves, leaves.parts, strict=True):
            if leaf.dtype is None:
                raise ValueError(
                    f"PARL's protocol carries only numbers, and {name} is a "
                    f"{type(part).__name__}; remove it with a wrapper, or leave out parl"
                )
        self._leaves = leaves.layout.leaves
        self._sizes = [math.prod(leaf.shape) for leaf in self._leaves]

    def flatten(self, leaves: list[Any]) -> list[float]:
        return [number for leaf in leaves for number in np.asarray(leaf, float).ravel().tolist()]

    def columns(self, numbers: Any, name: str) -> list[Array]:
        """Of one row, in the leaves' dtypes."""
        try:
            flat = np.asarray(numbers)
        except ValueError:
            flat = np.asarray(None)
        if flat.dtype.kind not in "biuf":
            raise Refusal(f"{name} is not a list of numbers")
        if flat.size != sum(self._sizes):
            raise Refusal(f"{name} has {flat.size} numbers, but the space has {sum(self._sizes)}")
        columns, start = [], 0
        for leaf, size in zip(self._leaves, self._sizes, strict=True):
            part = flat.ravel()[start : start + size].reshape(leaf.shape)
            try:
                with np.errstate(over="ignore"):
                    column, is_changed = leaf.cast(part)
            except TypeError:
                is_changed = True
            if is_changed:
                raise Refusal(f"{name} has a number that its space's {leaf.dtype} cannot hold")
            columns.append(column[None])
            start += size
        return columns


def read_json(text: str, name: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{name} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise Refusal(f"{name} is not a JSON object")
    return value


def info_as_json(info: Mapping[Any, Any]) -> dict[str, Any]:
    """Without the keys that the protocol uses itself."""
    converted = {}
    for key, value in info.items():
        try:
            if key not in OWN_KEYS:
                converted[str(key)] = _as_json(value, 0)
        except TypeError as error:
            raise unsendable_info(key, error) from None
    return converted


def _as_json(value: Any, depth: int) -> Any:
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
            return value.tolist()
        value = value.tolist()
    if value is None or isinstance(value, (int, float, str)):
        return value
    if depth >= MAX_DEPTH:
        raise TypeError(f"a value nests deeper than the limit of {MAX_DEPTH}")
    if isinstance(value, Mapping):
        return {str(key): _as_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple, Set)):
        return [_as_json(item, depth + 1) for item in value]
    raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")
