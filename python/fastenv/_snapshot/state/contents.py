"""Reading what a mutable object holds, and writing it back into the same object."""

from __future__ import annotations

import array
import collections
import pickle
import random
import types
from typing import Any

import numpy as np

from fastenv._common.global_streams import torch_generator
from fastenv._snapshot.state.arrays import is_tensor
from fastenv._snapshot.state.objects import attributes_of, native_base, replace_attributes
from fastenv._snapshot.state.places import SEQUENCES

_LISTS = (list, collections.deque, bytearray, array.array)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_WRITABLE = (*_LISTS, *_GENERATORS, dict, set, np.ndarray, types.CellType)

Contents = tuple[Any, dict[str, Any]]  # The items or the state, and the attributes.


def is_writable(value: object) -> bool:
    """Whether ``write`` knows its kind, beyond its attributes."""
    if isinstance(value, random.SystemRandom):
        return False
    return isinstance(value, _WRITABLE) or is_tensor(value) or _is_torch_generator(value)


def _is_torch_generator(value: object) -> bool:
    return value is not None and type(value) is type(torch_generator())


def read(value: Any) -> Contents:
    """A shallow copy."""
    state: Any = None
    if isinstance(value, dict):
        state = list(value.items())
    elif isinstance(value, (*_LISTS, set, frozenset, tuple)):
        state = value[:] if isinstance(value, (bytearray, array.array)) else list(value)
    elif isinstance(value, np.ndarray):
        state = np.array(np.ndarray.view(value, np.ndarray))
    elif is_tensor(value):
        state = value.detach().clone()
    elif isinstance(value, np.random.Generator):
        state = value.bit_generator.state
    elif isinstance(value, np.random.RandomState):
        state = value.get_state(legacy=False)
    elif isinstance(value, random.Random):
        state = value.getstate()
    elif _is_torch_generator(value):
        state = value.get_state()
    elif isinstance(value, types.CellType):
        state = [] if value == types.CellType() else [value.cell_contents]
    return state, attributes_of(value)


def fits(value: Any, contents: Contents) -> bool:
    """Whether ``write`` can make ``value`` hold these contents."""
    state = contents[0]
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        return are_equal(read(value)[0], state)
    if isinstance(value, np.ndarray) or is_tensor(value):
        return bool(value.shape == state.shape and value.dtype == state.dtype)
    if isinstance(value, frozenset):
        return value == frozenset(state)
    return not isinstance(value, tuple) or are_equal(list(value), state)


def write(value: Any, contents: Contents) -> None:
    state, attributes = contents
    base: Any = native_base(type(value))  # A subclass's methods may forbid or count changes.
    if isinstance(value, dict):
        base.clear(value)
        for key, held in state:
            base.__setitem__(value, key, held)
    elif isinstance(value, set):
        base.clear(value)
        base.update(value, state)
    elif isinstance(value, collections.deque):
        base.clear(value)
        base.extend(value, state)
    elif isinstance(value, _LISTS):
        base.__setitem__(value, slice(None), state)
    elif isinstance(value, np.ndarray):
        if value.flags.writeable:
            np.copyto(np.ndarray.view(value, np.ndarray), state)
    elif is_tensor(value):
        value.detach().copy_(state)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, np.random.RandomState) or _is_torch_generator(value):
        value.set_state(state)
    elif isinstance(value, random.Random):
        value.setstate(state)
    elif isinstance(value, types.CellType):
        value.cell_contents = state[0] if state else None
        if not state:
            del value.cell_contents
    replace_attributes(value, attributes)


def are_equal(first: Any, second: Any, compared: dict[Any, Any] | None = None) -> bool:
    """Whether two values hold the same bits, whatever their ``__eq__`` says."""
    compared = {} if compared is None else compared
    if first is second or (id(first), id(second)) in compared:
        return True
    cls = type(first)
    if cls is not type(second):
        return False
    if cls in (str, bytes, int, bytearray, array.array):
        return bool(first == second)
    compared[id(first), id(second)] = first, second
    if cls in SEQUENCES:
        return len(first) == len(second) and all(
            are_equal(*pair, compared) for pair in zip(first, second, strict=True)
        )
    if cls is dict:
        return are_equal(list(first.items()), list(second.items()), compared)
    if isinstance(first, (set, frozenset)):
        return bool(first == second)
    if is_tensor(first):
        return bool(first.dtype == second.dtype and first.equal(second))
    if cls is np.ndarray:
        bits: Any = np.ndarray.tolist if first.dtype.hasobject else np.ndarray.tobytes
        is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
        return is_alike and are_equal(bits(first), bits(second), compared)
    if is_writable(first) or native_base(cls) in (object, tuple, types.SimpleNamespace):
        return are_equal(read(first), read(second), compared)
    try:
        return pickle.dumps(first, 5) == pickle.dumps(second, 5)
    except Exception:
        return False
