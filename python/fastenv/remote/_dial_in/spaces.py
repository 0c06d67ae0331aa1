"""A space as named leaves, and a batch of its values as one column per leaf."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import grpc
import numpy as np
from gymnasium import Space, spaces

from fastenv._spaces.actions import Actions
from fastenv._spaces.layout import Layout, Path, is_array_space, spell, walk
from fastenv.remote._dial_in import messages, values
from fastenv.remote._dial_in.messages import Refusal
from fastenv.remote._dial_in.values import Array

_VALUE_TYPES: dict[type, tuple[type, ...]] = {
    spaces.Text: (str,),
    spaces.Graph: (spaces.GraphInstance,),
    spaces.OneOf: (tuple, list),
    spaces.Sequence: (tuple, list, dict, np.ndarray),
}


class Leaves:
    """``role`` is "observation" or "action". Only observations must have their leaf's dtype."""

    def __init__(self, space: Space[Any], role: str) -> None:
        if not isinstance(space, Space):
            raise TypeError(f"{role}_space={space!r:.80} is not valid: give a Gymnasium space")
        self.role = role
        self.layout = Layout(space)
        self.parts = [part for _, part in walk(space)]
        self.names = [spell(role, leaf.path) for leaf in self.layout.leaves]
        self._pointers = [_pointer(leaf.path) for leaf in self.layout.leaves]
        if len(set(self._pointers)) < len(self._pointers):
            raise ValueError(f"{role}_space has two keys that are the same as text; rename one")

    # The handshake

    def describe(self, described: Any) -> None:
        for pointer, part in zip(self._pointers, self.parts, strict=True):
            described[pointer].CopyFrom(_describe(part))

    def check(self, described: Mapping[str, Any]) -> None:
        problem = None
        if set(described) != set(self._pointers):
            theirs, ours = sorted(described)[:20], sorted(self._pointers)[:20]
            problem = f"{self.role}_space has the leaves {theirs}, but the server's has {ours}"
        else:
            for pointer, leaf, part in zip(
                self._pointers, self.layout.leaves, self.parts, strict=True
            ):
                found, wanted = described[pointer], _describe(part)
                if not _agree(found, wanted):
                    name = spell(f"{self.role}_space", leaf.path)
                    problem = f"{name} is {_spell(found)}, but the server's is {_spell(wanted)}"
        if problem:
            raise Refusal(
                f"the client's {problem}; run the same env, with the same wrappers",
                grpc.StatusCode.FAILED_PRECONDITION,
            )

    # Batches

    def split(self, batch: Any, count: int) -> list[Array]:
        """The columns of a batch in Gymnasium's form. They may be views of it."""
        columns = []
        for leaf, part, name in zip(self.layout.leaves, self.parts, self.names, strict=True):
            column = batch
            try:
                for key in leaf.path:
                    column = column[key]
            except (LookupError, TypeError):
                raise ValueError(
                    f"{name} is missing; give each part of the space a batch of its own"
                ) from None
            if leaf.dtype is None:
                columns.append(values.objects(Actions(part, count, by_row=False).split(column)))
            else:
                columns.append(_numbers(column, (count, *leaf.shape), name))
        return columns

    def join(self, columns: list[Array]) -> Any:
        return self.layout.batch(
            [list(column) if column.dtype == object else column for column in columns], dict
        )

    def write(self, written: Any, columns: list[Array]) -> None:
        for pointer, name, column in zip(self._pointers, self.names, columns, strict=True):
            try:
                values.write_column(written[pointer], column)
            except TypeError as error:
                raise TypeError(f"in {name}, {error}; convert it with a wrapper") from None

    def read(self, written: Mapping[str, Any], count: int) -> list[Array]:
        if set(written) != set(self._pointers):
            found = sorted(written)[:20]
            raise Refusal(f"the {self.role}s have the leaves {found}, not {self._pointers[:20]}")
        return [
            self._checked(index, values.read_column(written[pointer], count, self.names[index]))
            for index, pointer in enumerate(self._pointers)
        ]

    def _checked(self, index: int, column: Array) -> Array:
        leaf, part, name = self.layout.leaves[index], self.parts[index], self.names[index]
        if leaf.dtype is None:
            types = _VALUE_TYPES.get(type(part), (object,))
            if column.dtype != object or not all(isinstance(each, types) for each in column):
                raise Refusal(f"{name} is not a list of {type(part).__name__} values")
            try:
                Layout(part).batch([list(column)], dict)
            except Exception as error:  # A space may bring its own way of batching.
                raise Refusal(f"{name} cannot be batched: {error}") from None
            return column
        is_exact = self.role == "observation"
        has_dtype = column.dtype == leaf.dtype if is_exact else column.dtype.kind in "biuf"
        if not has_dtype or column.shape[1:] != leaf.shape:
            raise Refusal(
                f"{name} is {column.dtype} of shape {column.shape[1:]}, but the space says "
                f"{leaf.dtype} of shape {leaf.shape}"
            )
        return column


def _pointer(path: Path) -> str:
    return "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in path)


def _numbers(column: Any, shape: tuple[int, ...], name: str) -> Array:
    try:
        array = np.asarray(column)
        if array.dtype == object:
            array = np.array(array.tolist())
    except ValueError:
        found = "is ragged"
    else:
        is_real = array.dtype.kind in "biuf" and values.is_raw(array)
        if is_real and array.shape == shape:
            return array
        found = f"has shape {array.shape}" if is_real else f"holds {array.dtype}"
    raise ValueError(f"the batch of {name} {found}; give numbers of shape {shape}, one row per env")


def _describe(part: Any) -> Any:
    if not is_array_space(part):
        return messages.Leaf(kind=type(part).__name__)
    if isinstance(part, spaces.Box):
        low, high = part.low, part.high
    elif isinstance(part, spaces.MultiBinary):
        low, high = np.array(0), np.array(1)
    else:
        low = np.asarray(part.start)
        high = low + ((part.n if isinstance(part, spaces.Discrete) else part.nvec) - 1)
    return messages.Leaf(dtype=part.dtype.name, shape=part.shape, low=_few(low), high=_few(high))


def _few(bounds: Array) -> Any:
    flat = bounds.ravel()
    return (flat[:1] if (flat == flat[:1]).all() else flat).astype(float).tolist()


def _agree(found: Any, wanted: Any) -> bool:
    if (found.kind, found.dtype, found.shape) != (wanted.kind, wanted.dtype, wanted.shape):
        return False
    # As in Gymnasium, a float's bounds need only be close.
    slack = 1e-5 if wanted.dtype.startswith("float") else 0
    for own, other in ((found.low, wanted.low), (found.high, wanted.high)):
        if len(own) not in (1, len(other), np.prod(wanted.shape)):
            return False
        with np.errstate(all="ignore"):
            if not np.allclose(list(own), list(other), rtol=slack, atol=0):
                return False
    return True


def _spell(leaf: Any) -> str:
    if leaf.kind:
        return f"a {leaf.kind:.40}"
    low, high = (
        ", ".join(f"{each:g}" for each in bounds[:4]) + ", ..." * (len(bounds) > 4)
        for bounds in (leaf.low, leaf.high)
    )
    return f"{leaf.dtype:.20} of shape {tuple(leaf.shape[:8])} from [{low}] to [{high}]"
