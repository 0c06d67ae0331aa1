"""What an expression may refer to, among the objects that existed before the env was built.

An env's own objects need no reference, so an empty set is the usual value.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import datetime
import enum
import fractions
import functools
import itertools
import logging
import os
import pathlib
import re
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from fastenv._isolation import libraries

MAX_DEPTH = 4
_SAMPLES = 16  # Of each type of element. A write to any of them is the same finding.
_ENV_ID = re.compile(r"([\w.]+:)?[\w./-]+-v\d+")
_IMMUTABLE = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)),
    *(np.number, np.bool_, np.dtype, np.datetime64, np.timedelta64, np.finfo, np.iinfo),
    *(pathlib.PurePath, re.Pattern, fractions.Fraction, datetime.date, datetime.timedelta),
)
_CONTAINERS = (dict, list, set, frozenset, tuple, collections.deque, bytearray)
_MAPPINGS = (types.MappingProxyType, type(os.environ))
_RECORDS = (types.SimpleNamespace, argparse.Namespace, EnvSpec, WrapperSpec, enum.Enum)
_METHODS = (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType)
_FUNCTIONS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, np.ufunc)


class Kind(enum.Enum):
    IMMUTABLE = enum.auto()
    MODULE = enum.auto()
    CLASS = enum.auto()
    FUNCTION = enum.auto()
    CONTAINER = enum.auto()
    ARRAY = enum.auto()
    FRAME = enum.auto()  # Of pandas.
    SPACE = enum.auto()
    LOGGER = enum.auto()
    RECORD = enum.auto()  # An instance whose state is in its attributes.
    OPAQUE = enum.auto()  # Even reading it may change it: an iterator, a socket, a generator.


_CODE = (Kind.IMMUTABLE, Kind.MODULE, Kind.CLASS, Kind.FUNCTION)


@dataclass(frozen=True)
class Reference:
    """``depth`` counts the env's own containers around it. A part is a view or an element."""

    key: int
    value: Any = field(compare=False)
    kind: Kind = field(compare=False)
    name: str = field(compare=False)
    depth: int = 0
    is_part: bool = False
    is_partial: bool = False  # A function whose first arguments have been given.

    @property
    def is_data(self) -> bool:
        return self.kind not in _CODE

    def part(self) -> Reference:
        return replace(self, is_part=True)


References = frozenset[Reference]
NOTHING: References = frozenset()


class Unimported(str):
    """A dotted name in a library that is not loaded, and need not be."""


def module_of(value: Any) -> str:
    """A function's own, whatever ``functools.wraps`` has copied."""
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__", "__main__"))
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, np.ufunc):
        return "numpy"
    owner = getattr(value, "__objclass__", None) if not isinstance(value, type) else None
    return str(getattr(owner or value, "__module__", None) or "")


def is_python_class(cls: type) -> bool:
    """False for one that an extension module defines."""
    new = vars(cls).get("__new__")
    is_native = isinstance(new, types.BuiltinFunctionType) or "pybind11" in repr(type(cls))
    return bool(cls.__flags__ & (1 << 9)) and not is_native  # Py_TPFLAGS_HEAPTYPE


def kind_of(value: Any) -> Kind:
    cls = type(value)
    module = module_of(cls)
    is_library = libraries.is_library(module)
    if (issubclass(cls, _IMMUTABLE) and is_library) or (
        module in ("typing", "types") and (hasattr(value, "__origin__"))
    ):
        return Kind.IMMUTABLE
    for classes, kind in (
        (types.ModuleType, Kind.MODULE),
        (type, Kind.CLASS),
        ((*_FUNCTIONS, *_METHODS, functools.partial), Kind.FUNCTION),
        (np.ndarray, Kind.ARRAY),
        (gym.Space, Kind.SPACE),
        (logging.Logger, Kind.LOGGER),
        (gym.Env, Kind.OPAQUE),
        (_RECORDS, Kind.RECORD),
    ):
        if issubclass(cls, classes):
            return kind
    if is_library and issubclass(cls, (*_CONTAINERS, *_MAPPINGS)):
        return Kind.OPAQUE if cls is collections.defaultdict else Kind.CONTAINER
    if libraries.package_of(module) == "pandas" and not hasattr(cls, "__next__"):
        return Kind.FRAME
    if cls.__name__ in ("_ArrayFunctionDispatcher", "cython_function_or_method"):
        return Kind.FUNCTION
    if module.startswith("numpy.lib"):  # Such as np.r_ and np.mgrid.
        return Kind.IMMUTABLE if "index_tricks" in module else Kind.OPAQUE
    is_read = not is_library or libraries.package_of(module) == "fastenv"
    bases = [base for base in cls.__mro__ if base not in (object, *_CONTAINERS, *_IMMUTABLE)]
    is_plain = all(is_python_class(base) and _is_transparent(base) for base in bases)
    is_stateful = cls is object or not is_plain or hasattr(cls, "__next__")
    return Kind.RECORD if cls is object or (is_read and not is_stateful) else Kind.OPAQUE


def _is_transparent(cls: type) -> bool:
    package = libraries.package_of(module_of(cls))
    return not libraries.is_library(package) or package in ("abc", "typing", "fastenv")


def is_env_id(text: str) -> bool:
    return len(text) < 200 and bool(text in gym.registry or _ENV_ID.fullmatch(text))


def refer(value: Any, name: str) -> References:
    kind = kind_of(value)
    if kind is Kind.IMMUTABLE and not (isinstance(value, str) and is_env_id(value)):
        return NOTHING
    if type(value) in (tuple, frozenset) and not contents(value, name):
        return NOTHING
    key = hash(value) if isinstance(value, str) else id(value)
    return frozenset([Reference(key, value, kind, name)])


def union(sets: Iterable[References]) -> References:
    return NOTHING.union(*sets)


def contents(container: Any, name: str) -> References:
    """Every function and class among the elements, and a sample of the other objects."""
    items = container
    if isinstance(container, Mapping):
        items = [*container.keys(), *container.values()]
    kinds = {cls for cls in set(map(type, items)) if cls is str or not issubclass(cls, _IMMUTABLE)}
    kinds |= {cls for cls in set(map(type, items)) if not libraries.is_library(module_of(cls))}
    found: set[Reference] = set()
    for cls in kinds:
        alike = (item for item in items if type(item) is cls)
        is_code = issubclass(cls, (type, *_FUNCTIONS, *_METHODS, functools.partial))
        limit = None if is_code else 16 * _SAMPLES if cls in (str, tuple) else _SAMPLES
        for item in itertools.islice(alike, limit):
            found |= refer(item, name)
        if cls not in (str, tuple) and next(alike, None) is not None:
            found.add(Reference(id(container), container, Kind.CONTAINER, name, is_part=True))
    return frozenset(found)


def inside(references: References, levels: int = 1) -> References:
    """As held by a new container."""
    return frozenset(
        replace(each, depth=min(each.depth + levels, MAX_DEPTH)) for each in references
    )


def elements(references: References, key: Any = None, *, dimensions: int = 0) -> References:
    """What indexing or iterating may give. ``dimensions`` counts indices that are not slices."""
    found: set[Reference] = set()
    for each in references:
        value = each.value
        if each.depth:
            found.add(replace(each, depth=each.depth - 1))
            if each.depth == MAX_DEPTH:
                found.add(each)
        elif each.kind is Kind.ARRAY and not each.is_part and value.dtype.kind in "biufc":
            if dimensions < value.ndim:
                found.add(each.part())
        elif each.is_part or each.kind in (Kind.ARRAY, Kind.FRAME):
            found.add(each.part())
        elif each.kind is Kind.SPACE:
            found |= refer(vars(value).get("spaces"), each.name) and contents(
                value.spaces, each.name
            )
        elif isinstance(value, enum.EnumMeta):
            found |= contents(list(value), each.name)
        elif isinstance(value, (*_CONTAINERS, *_MAPPINGS)):
            found |= _looked_up(value, key, each.name)
    return frozenset(found)


def _looked_up(container: Any, key: Any, name: str) -> References:
    if key is not None and type(container) in (dict, list, tuple):
        with contextlib.suppress(LookupError, TypeError):
            return refer(container[key], name)
    return contents(container, name)
