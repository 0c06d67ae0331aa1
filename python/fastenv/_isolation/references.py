"""What an expression may refer to, among the objects that existed before the env was built.

An env's own objects need no reference, so an empty set is the usual value.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import datetime
import decimal
import enum
import fractions
import functools
import itertools
import logging
import os
import pathlib
import re
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from fastenv._common import introspection
from fastenv._common.global_streams import NUMPY_GENERATOR
from fastenv._isolation import libraries

MAX_DEPTH = 4
# Of a container's elements of one type: the first few, and of some more those of a new shape.
_SAMPLES, _COMPARED = 16, 256
_ENV_ID = re.compile(r"([\w.]+:)?[\w./-]+-v\d+")
_IMMUTABLE = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)),
    *(np.number, np.bool_, np.dtype, np.datetime64, np.timedelta64, np.finfo, np.iinfo),
    *(pathlib.PurePath, re.Pattern, fractions.Fraction, datetime.date, datetime.timedelta),
    *(datetime.time, decimal.Decimal, typing.TypeVar, types.UnionType),
)
_CONTAINERS = (dict, list, set, frozenset, tuple, collections.deque, bytearray)
_MAPPINGS = (types.MappingProxyType, type(os.environ))
_RECORDS = (types.SimpleNamespace, argparse.Namespace, EnvSpec, WrapperSpec, enum.Enum)
_FUNCTIONS = (
    *(types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial, np.ufunc),
    *(types.MethodWrapperType, types.MethodDescriptorType, types.WrapperDescriptorType),
)


# What names no module must not be taken for a built-in.
module_of = functools.partial(introspection.module_of, unknown="")


class Kind(enum.Enum):
    IMMUTABLE = enum.auto()
    SLICE = enum.auto()  # As an index, it gives a view.
    MODULE = enum.auto()
    CLASS = enum.auto()
    FUNCTION = enum.auto()
    CONTAINER = enum.auto()
    ARRAY = enum.auto()
    FRAME = enum.auto()  # A table of pandas, or one of SciPy's such as an interpolator.
    SPACE = enum.auto()
    LOGGER = enum.auto()
    RECORD = enum.auto()  # An instance whose state is in its attributes.
    OPAQUE = enum.auto()  # Even reading it may change it: an iterator, a socket, a generator.


_CODE = (Kind.IMMUTABLE, Kind.SLICE, Kind.MODULE, Kind.CLASS, Kind.FUNCTION)


@dataclass(unsafe_hash=True, slots=True)  # A frozen one takes several times as long to make.
class Reference:
    """A shared object, or one of the env's own containers that holds it. It is never changed."""

    key: int
    value: Any = field(compare=False)
    kind: Kind = field(compare=False)
    name: str = field(compare=False)  # For messages.
    depth: int = 0  # How many of the env's own containers are around it.
    label: str | None = None  # Its key in the outermost of those, if that is known.
    is_part: bool = False  # A view or an element of the value.
    rank: int | None = None  # How many indices give a plain number, if that is known.
    is_rest: bool = False  # The elements of a large container that its samples stand for.
    is_partial: bool = False  # A function whose first arguments have been given.

    @property
    def is_data(self) -> bool:
        return self.kind not in _CODE

    @property
    def is_table(self) -> bool:
        return self.kind in (Kind.ARRAY, Kind.FRAME) and not self.depth

    def part(self, rank: int | None = None) -> Reference:
        return replace(self, is_part=True, rank=rank)

    def at(self, depth: int, label: str | None = None) -> Reference:
        """A copy with this depth and label. ``replace`` is too slow for the inner loops."""
        rest = self.is_part, self.rank, self.is_rest, self.is_partial
        return Reference(self.key, self.value, self.kind, self.name, depth, label, *rest)


References = frozenset[Reference]
NOTHING: References = frozenset()
SLICE = frozenset([Reference(id(slice), slice(None), Kind.SLICE, "a slice")])

# By the container's id. It holds the container too, so that no other takes that id.
_known_contents: dict[int, tuple[Any, References]] = {}


def forget_contents() -> None:
    """After an inspection, as the program then goes on."""
    _known_contents.clear()


class Unimported(str):
    """A dotted name in a library that is not loaded, and need not be."""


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
        ((slice, type(np.s_)), Kind.SLICE),
        (types.ModuleType, Kind.MODULE),
        (type, Kind.CLASS),
        (_FUNCTIONS, Kind.FUNCTION),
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
    if libraries.library_of(module) == "pandas" and not hasattr(cls, "__next__"):
        return Kind.FRAME
    if module.startswith(("scipy.interpolate", "scipy.spatial")) or (
        module.startswith("scipy.stats") and getattr(value, "random_state", 0) is NUMPY_GENERATOR
    ):
        return Kind.FRAME
    if cls.__name__ in ("_ArrayFunctionDispatcher", "cython_function_or_method"):
        return Kind.FUNCTION
    if module.startswith("numpy.lib"):  # Such as np.r_ and np.mgrid.
        return Kind.IMMUTABLE if "index_tricks" in module else Kind.OPAQUE
    is_read = not is_library or libraries.library_of(module) == "fastenv"
    bases = [base for base in cls.__mro__ if base not in (object, *_CONTAINERS, *_IMMUTABLE)]
    is_plain = all(is_python_class(base) and _is_transparent(base) for base in bases)
    is_stateful = cls is object or not is_plain or hasattr(cls, "__next__")
    return Kind.RECORD if cls is object or (is_read and not is_stateful) else Kind.OPAQUE


def _is_transparent(cls: type) -> bool:
    package = libraries.library_of(module_of(cls))
    return not libraries.is_library(package) or package in ("abc", "typing", "fastenv")


def is_env_id(text: str) -> bool:
    return len(text) < 200 and bool(text in gym.registry or _ENV_ID.fullmatch(text))


def refer(value: Any, name: str) -> References:
    """Nothing for a constant, unless it is an env's id."""
    kind = kind_of(value)
    if kind is Kind.IMMUTABLE and not (isinstance(value, str) and is_env_id(value)):
        return NOTHING
    if type(value) in (tuple, frozenset) and not contents(value, name):
        return NOTHING
    key = hash(value) if isinstance(value, str) else id(value)
    return frozenset([Reference(key, value, kind, name, rank=_rank_of(value, kind))])


def unimported(name: str) -> References:
    return frozenset([Reference(hash(name), Unimported(name), Kind.MODULE, name)])


def _rank_of(value: Any, kind: Kind) -> int | None:
    if kind is Kind.ARRAY:
        return None if value.dtype.kind in "OV" else int(value.ndim)
    if kind is not Kind.FRAME or type(value).__name__ not in ("DataFrame", "Series"):
        return None
    holds_objects = any(dtype == np.dtype(object) for dtype in np.ravel(value.dtypes))
    return None if holds_objects else sum(axis.nlevels for axis in value.axes)


def union(sets: Iterable[References]) -> References:
    return NOTHING.union(*sets)


def of_kind(references: Iterable[Reference], *kinds: Kind) -> References:
    return frozenset(each for each in references if each.kind in kinds)


def contents(container: Any, name: str) -> References:
    """Every function and class among the elements, and a sample of the other objects."""
    if (known := _known_contents.get(id(container))) is None:
        known = _known_contents[id(container)] = container, frozenset(_sample(container, name))
    return known[1]


def _sample(container: Any, name: str) -> Iterator[Reference]:
    items = container
    if isinstance(container, Mapping):
        items = [*container.keys(), *container.values()]
    for cls in set(map(type, items)):
        if cls is not str and issubclass(cls, _IMMUTABLE) and libraries.is_library(module_of(cls)):
            continue
        is_code = issubclass(cls, (type, *_FUNCTIONS))
        alike = (item for item in items if type(item) is cls)
        samples = list(itertools.islice(alike, None if is_code else _COMPARED))
        if len(samples) > _SAMPLES and not is_code and cls not in (str, tuple):
            samples = [*{_shape(item): item for item in reversed(samples)}.values()]
            yield Reference(
                id(container), container, Kind.CONTAINER, name, is_part=True, is_rest=True
            )
        for item in samples:
            yield from refer(item, name)


def _shape(value: Any, depth: int = 0) -> object:
    """Equal for objects through which code can reach the same kinds of thing."""
    cls = type(value)
    if issubclass(cls, (type, *_FUNCTIONS)):
        return id(value)
    if issubclass(cls, _IMMUTABLE) or depth == MAX_DEPTH:
        return None
    if issubclass(cls, np.ndarray):
        return _rank_of(value, Kind.ARRAY), cls
    held = value if issubclass(cls, _CONTAINERS) else ()
    if not held and kind_of(value) is Kind.RECORD:
        held = getattr(value, "__dict__", ())
    parts = itertools.islice(held.items() if isinstance(held, dict) else enumerate(held), _SAMPLES)
    return cls, tuple((key, shape) for key, part in parts if (shape := _shape(part, depth + 1)))


def inside(references: References, levels: int = 1, label: Any = None) -> References:
    """As held by a new container, under the key ``label`` if that is text."""
    label = label if isinstance(label, str) else None
    return frozenset(each.at(min(each.depth + levels, MAX_DEPTH), label) for each in references)


def copied(references: References) -> References:
    """What shallow copies of these containers hold."""
    found: set[Reference] = set()
    for each in references:
        if each.depth:
            found.add(each)
        elif isinstance(each.value, dict) and not each.is_part and len(each.value) <= _COMPARED:
            for key, held in dict.items(each.value):
                found |= inside(refer(key, each.name)) | inside(refer(held, each.name), label=key)
        else:
            found |= inside(elements(frozenset([each])))
    return frozenset(found)


def elements(references: References, key: Any = None, *, dimensions: int = 1) -> References:
    """What indexing or iterating may give. ``dimensions`` counts indices that are not slices."""
    found: set[Reference] = set()
    for each in references:
        value = each.value
        if each.depth:
            if key is None or each.label in (None, key):
                found.add(each.at(each.depth - 1))
                if each.depth == MAX_DEPTH:
                    found.add(each.at(each.depth))
        elif each.rank is not None:
            if dimensions < each.rank:
                found.add(each.part(each.rank - dimensions))
        elif each.is_part or each.is_table or each.kind is Kind.SLICE:
            found.add(each.part())
        elif each.kind is Kind.SPACE:
            found |= contents(vars(value).get("spaces", ()), each.name)
        elif isinstance(value, enum.EnumMeta):
            found |= contents(value._member_map_, each.name)
        elif isinstance(value, (*_CONTAINERS, *_MAPPINGS)):
            found |= _looked_up(value, key, each.name)
    return frozenset(found)


def _looked_up(container: Any, key: Any, name: str) -> References:
    if key is not None and type(container) in (dict, list, tuple):
        with contextlib.suppress(LookupError, TypeError):
            return refer(container[key], name)
        if type(container) is dict:
            return NOTHING  # To add the key would be a doubt by itself.
    return contents(container, name)
