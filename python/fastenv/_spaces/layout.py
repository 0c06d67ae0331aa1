"""An observation space as a flat list of leaves, and leaves as observations again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.typing import NDArray

from fastenv._common.limits import MAX_SPACE_DEPTH

Path = tuple[Any, ...]
Nester = Callable[[Iterator[Any], type[dict[Any, Any]]], Any]

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def is_array_space(space: Space[Any]) -> bool:
    # A subclass may have registered its own way of batching.
    batching = concatenate.dispatch(type(space))
    return isinstance(space, _ARRAY_SPACES) and batching is concatenate.dispatch(spaces.Box)


def children_of(space: Space[Any]) -> dict[Any, Space[Any]] | None:
    """The parts of a Dict or a Tuple, by key; None for any other space."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return None


def spell(name: str, path: Path) -> str:
    return name + "".join(f"[{key!r}]" for key in path)


def walk(space: Space[Any], path: Path = ()) -> Iterator[tuple[Path, Space[Any]]]:
    """Every space in ``space`` that is not a Dict or a Tuple, with the keys that lead to it."""
    children = children_of(space)
    if children is None:
        yield path, space
        return
    if len(path) >= MAX_SPACE_DEPTH:
        raise ValueError(f"a space nests deeper than the limit of {MAX_SPACE_DEPTH}; flatten it")
    for key, child in children.items():
        yield from walk(child, (*path, key))


def require_no_extra_keys(space: Space[Any], value: Any, path: Path = ()) -> None:
    """A batch holds only the parts that the space names."""
    if not (isinstance(space, spaces.Dict) and isinstance(value, Mapping)):
        return
    for key, part in value.items():
        if key not in space.spaces:
            raise ValueError(
                f"{spell('observation', (*path, key))} is not in observation_space, so it would be "
                "lost; add it to the space, or leave it out of the observation"
            )
        require_no_extra_keys(space[key], part, (*path, key))


@dataclass(frozen=True)
class Leaf:
    """One part of an observation: an array or, if ``dtype`` is None, any object."""

    path: Path
    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return spell("observation", self.path)

    def for_rows(self, rows: int) -> Leaf:
        """The same part of a block's observations."""
        return Leaf(self.path, self.dtype, (rows, *self.shape))

    def find(self, observation: Any) -> Any:
        for depth, key in enumerate(self.path):
            try:
                observation = observation[key]
            except (LookupError, TypeError):
                raise ValueError(
                    f"{spell('observation', self.path[:depth])} is a "
                    f"{type(observation).__name__} with no {key!r}, which observation_space has; "
                    "return every part of the space, or correct the space"
                ) from None
        return observation

    def cast(self, value: Any) -> tuple[NDArray[Any], bool]:
        """Returns ``value`` in the leaf's dtype, and whether an integer dtype dropped a fraction.

        Raises ``TypeError`` for a number outside an integer dtype's range.
        """
        assert self.dtype is not None
        array = self._numbers(value)
        if array.shape != self.shape:
            raise ValueError(
                f"{self.name} has shape {array.shape}, but observation_space says {self.shape}; "
                "return that shape, or correct the space"
            )
        if self.dtype.kind == "f" or np.can_cast(array.dtype, self.dtype):
            return array.astype(self.dtype, order="C"), False
        with np.errstate(invalid="ignore"):
            converted = array.astype(self.dtype, order="C")
        if np.array_equal(converted, array):
            return converted, False
        out_of_range = converted != (np.trunc(array) if array.dtype.kind == "f" else array)
        if out_of_range.any():
            raise TypeError(
                f"{self.name} has the value {array[out_of_range][0]}, which its space's "
                f"{self.dtype} cannot hold; round or clip it in the env, or give the space a "
                "wider dtype"
            )
        return converted, True

    def _numbers(self, value: Any) -> NDArray[Any]:
        advice = f"return numbers of shape {self.shape}, or correct observation_space"
        try:
            array = np.asarray(value)
            if array.dtype == object:
                array = np.array(array.tolist())
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.name} is not an array ({error}); {advice}") from None
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{self.name} is {value!r:.80}, not real numbers; {advice}")
        return array


class Layout:
    def __init__(self, space: Space[Any]) -> None:
        parts = list(walk(space))
        self._nest = _nester(space)
        self._object_spaces = [
            (index, part) for index, (_, part) in enumerate(parts) if not is_array_space(part)
        ]
        self.leaves = [
            Leaf(path, np.dtype(part.dtype).newbyteorder("="), tuple(map(int, part.shape or ())))
            if is_array_space(part)
            else Leaf(path)
            for path, part in parts
        ]
        self.is_one_array = is_array_space(space)
        self.row_bytes = sum(
            leaf.dtype.itemsize * math.prod(leaf.shape)
            for leaf in self.leaves
            if leaf.dtype is not None
        )

    def batch(self, columns: list[Any], mapping: type[dict[Any, Any]]) -> Any:
        """A batch of observations, from one array or list for each leaf."""
        for index, space in self._object_spaces:
            columns[index] = _batch_objects(space, columns[index])
        return self._nest(iter(columns), mapping)

    def observation(self, leaves: list[Any]) -> Any:
        return self._nest(iter(leaves), dict)

    def row(self, columns: list[Any], row: int | slice) -> Any:
        """One row's observation or a block's, from the same."""
        return self.observation([column[row] for column in columns])


def _batch_objects(space: Space[Any], objects: list[Any]) -> Any:
    if concatenate.dispatch(type(space)) is concatenate.dispatch(Space):
        return tuple(objects)
    empty: Any = create_empty_array(space, len(objects))
    return concatenate(space, objects, empty)


def _nester(space: Space[Any]) -> Nester:
    """Looks at the spaces once, as ``isinstance`` is too slow on them for every step."""
    children = children_of(space)
    if children is None:
        return lambda leaves, _: next(leaves)
    parts = [(key, _nester(child)) for key, child in children.items()]
    if isinstance(space, spaces.Dict):
        return lambda leaves, mapping: mapping(
            [(key, nest(leaves, mapping)) for key, nest in parts]
        )
    return lambda leaves, mapping: tuple([nest(leaves, mapping) for _, nest in parts])
