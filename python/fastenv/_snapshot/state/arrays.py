"""Arrays that share memory, which pickling alone would part."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _root_of(array: Array) -> Array:
    while type(array.base) is np.ndarray:
        array = array.base
    return array


def _is_one_block(array: Array) -> bool:
    return array.flags.forc and not array.dtype.hasobject


def _view(array: Array, whole: Array, buffer: object) -> tuple[Any, ...]:
    offset = _address(array) - _address(whole)
    return np.ndarray, (array.shape, array.dtype, buffer, offset, array.strides)


class Field:
    """Pickles as the attribute of an object that is restored in place."""

    def __init__(self, owner: object, name: str) -> None:
        self.reduced = operator.attrgetter(name), (owner,)


class Views:
    """Saves an array as a view if it looks into a simulator, or into another saved array.

    Other views are saved as copies, since a row of a data set should not bring the whole set. So
    which memory is shared is known only after one pass over the state.
    """

    def __init__(self, simulators: list[Any]) -> None:
        self._simulators = simulators
        self._first_seen: dict[int, Array] = {}
        self._shared: set[int] = set()
        self.needs_another_pass = False

    @functools.cached_property
    def _fields(self) -> list[tuple[Field, Array]]:
        return [
            (Field(simulator, name), array)
            for simulator in self._simulators
            for name in dir(simulator)
            if not name.startswith("_")
            and isinstance(array := getattr(simulator, name), np.ndarray)
        ]

    def reduce(self, array: Array) -> Any:
        root = _root_of(array)
        if array.size == 0 or not _is_one_block(root):
            return NotImplemented
        if type(root.base).__name__ == "PyCapsule":
            address = _address(array)
            for field, whole in self._fields:
                if 0 <= address - _address(whole) < whole.nbytes:
                    return _view(array, whole, field)
        if id(root) not in self._shared:
            if self._first_seen.setdefault(id(root), array) is not array:
                self._shared.add(id(root))
                self.needs_another_pass = True
            return NotImplemented
        return NotImplemented if array is root else _view(array, root, root)
