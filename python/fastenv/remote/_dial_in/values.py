"""Arrays and plain values, to and from their messages. Only data can be read: no class, no code."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance
from numpy.typing import NDArray

from fastenv.remote._dial_in.messages import Refusal

# Each level is two messages, and protobuf reads no deeper than 100.
MAX_DEPTH = 32
_MAX_DIMENSIONS = 30
_MAX_ELEMENTS = 2**31

_CODES = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
_DTYPES = {dtype.name: dtype for dtype in map(np.dtype, _CODES)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

Array = NDArray[Any]


def is_raw(array: Array | np.generic) -> bool:
    """Whether it can travel as bytes."""
    return array.dtype in _NAMES or array.dtype.newbyteorder("=") in _NAMES


def objects(values: Iterable[Any]) -> Array:
    return np.fromiter(values, object)


def unsendable_info(key: Any, error: TypeError) -> TypeError:
    return TypeError(f"in info[{key!r:.60}], {error}; convert it or remove it with a wrapper")


def write_array(message: Any, array: Array | np.generic) -> None:
    message.dtype = _NAMES.get(array.dtype) or array.dtype.name
    message.shape.extend(array.shape)
    message.data = np.asarray(array, array.dtype.newbyteorder("<")).tobytes()


def read_array(message: Any) -> Array:
    """The result may be a read-only view."""
    dtype, shape, data = _DTYPES.get(message.dtype), tuple(message.shape), message.data
    if dtype is None:
        raise Refusal(f"the dtype {message.dtype!r:.40} is not one of {', '.join(_DTYPES)}")
    if len(shape) > _MAX_DIMENSIONS or math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise Refusal(f"an array's shape is too large: {shape[: _MAX_DIMENSIONS + 1]}")
    if len(data) != (size := dtype.itemsize * math.prod(shape)):
        raise Refusal(f"a {dtype} array of shape {shape} has {len(data)} bytes, and needs {size}")
    if dtype.kind == "b":
        return np.frombuffer(data, np.uint8).astype(bool).reshape(shape)
    return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype, copy=False).reshape(shape)


def write_value(message: Any, value: Any, parents: tuple[int, ...] = ()) -> None:
    """Raises ``TypeError`` for what is not plain data."""
    message.SetInParent()
    if type(value) is complex:
        value = np.complex128(value)
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, (np.ndarray, np.generic)):
        if is_raw(value):
            write_array(message.array if isinstance(value, np.ndarray) else message.scalar, value)
            return
        value = value.tolist()
    if isinstance(value, (Mapping, Set, list, tuple)):
        if len(parents) >= MAX_DEPTH or id(value) in parents:
            raise TypeError(f"a value nests deeper than the limit of {MAX_DEPTH}")
        parents = (*parents, id(value))
        if isinstance(value, Mapping):
            holder, value = message.dict, [each for pair in value.items() for each in pair]
        elif isinstance(value, Set):
            holder = message.list
            holder.is_set, holder.is_frozen = True, isinstance(value, frozenset)
        elif isinstance(value, GraphInstance):
            holder = message.graph
        else:
            holder = message.tuple if isinstance(value, tuple) else message.list
        holder.SetInParent()
        for item in value:
            write_value(holder.items.add(), item, parents)
    elif value is not None:
        _write_scalar(message, value)


def _write_scalar(message: Any, value: Any) -> None:
    fields = ((bool, "flag"), (int, "whole"), (float, "real"), (str, "text"), (bytes, "data"))
    for kind, field in fields:
        if isinstance(value, kind):
            try:
                setattr(message, field, value)
            except ValueError:
                raise TypeError(f"a {kind.__name__} is out of the protocol's range") from None
            return
    raise TypeError(
        f"a {type(value).__name__} cannot be sent, as only numbers, text, bytes, arrays, lists, "
        "tuples, sets and dicts can"
    )


def read_value(message: Any) -> Any:
    kind = message.WhichOneof("kind")
    if kind is None:
        return None
    content = getattr(message, kind)
    if kind == "array":
        return read_array(content).copy()
    if kind == "scalar":
        if content.shape:
            raise Refusal("a scalar has a shape")
        return read_array(content)[()]
    if kind not in ("list", "tuple", "dict", "graph"):
        return content
    items = [read_value(item) for item in content.items]
    if kind == "dict":
        if len(items) % 2:
            raise Refusal("a dict has a key with no value")
        return dict(zip(map(checked_key, items[::2]), items[1::2], strict=True))
    if kind == "graph":
        if len(items) != len(GraphInstance._fields):
            raise Refusal("a graph needs three items: nodes, edges and edge links")
        return GraphInstance(*items)
    if content.is_set:
        return (frozenset if content.is_frozen else set)(map(checked_key, items))
    return tuple(items) if kind == "tuple" else items


def checked_key(key: Any) -> Any:
    try:
        hash(key)
    except TypeError:
        raise Refusal("a key or a set's item is, or holds, an array, list, set or dict") from None
    return key


def write_column(message: Any, column: Array, parents: tuple[int, ...] = ()) -> None:
    if is_raw(column):
        write_array(message.array, column)
        return
    message.values.SetInParent()
    for value in column:
        write_value(message.values.items.add(), value, parents)


def read_column(message: Any, count: int, name: str) -> Array:
    """A column of values is an array of objects."""
    if message.HasField("array"):
        column = read_array(message.array)
    else:
        column = objects(map(read_value, message.values.items))
    if column.shape[:1] != (count,):
        raise Refusal(f"{name} has shape {column.shape}; give one entry for each of {count} rows")
    return column
