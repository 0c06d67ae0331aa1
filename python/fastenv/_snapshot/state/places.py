"""Paths to the objects outside an env, which find them again in another process.

A path is a root and some steps, and is part of the file format. A root is ("module", name),
("class", module, qualified name) or ("factory",). A step is a key of what ``parts_of`` returns.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import enum
import functools
import types
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from fastenv._common.introspection import module_of
from fastenv._snapshot.state.objects import attributes_of, native_base

Step = tuple[Any, ...]
Path = tuple[Step, ...]

MISSING = object()
SEQUENCES = (list, tuple, collections.deque)
CONTAINERS = (dict, set, frozenset, *SEQUENCES)
_ATOMS = frozenset({str, bytes, int, float, complex, bool, type(None)})
_PLAIN_BASES = ("builtins", "collections", "collections.abc", "abc", "typing")
_WRAPPERS: dict[Any, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.CellType: ("cell_contents",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
}


def is_plain(value: object) -> bool:
    """Whether it is a number, a string or a tuple of such."""
    return type(value) in _ATOMS or (type(value) is tuple and all(map(is_plain, value)))


def parts_of(value: Any) -> dict[Step, Any]:
    """What an object holds directly, without running any of its code."""
    cls = type(value)
    parts: dict[Step, Any] = {}
    if cls is types.FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        parts |= {("cell", name): cell for name, cell in cells}
        parts |= {("default", index): each for index, each in enumerate(value.__defaults__ or ())}
        parts |= {("default", name): each for name, each in (value.__kwdefaults__ or {}).items()}
    elif issubclass(cls, dict) or cls is types.MappingProxyType:
        for index, (key, held) in enumerate(dict.items(value) if cls is dict else value.items()):
            if is_plain(key):
                parts["item", key] = held
            else:
                parts["key", index], parts["value", index] = key, held
    elif issubclass(cls, SEQUENCES):
        parts |= {("item", index): held for index, held in enumerate(value)}
    elif issubclass(cls, np.ndarray) and value.dtype == object:
        parts |= {("item", index): held for index, held in enumerate(value.flat)}
    for name in _WRAPPERS.get(cls, ()):
        with contextlib.suppress(ValueError):  # An empty cell.
            parts["attribute", name] = getattr(value, name)
    attributes = {"value": value.value} if isinstance(value, enum.Enum) else attributes_of(value)
    return parts | {("attribute", name): held for name, held in attributes.items()}


def shown(path: Path) -> str:
    text = "" if path[0] == ("factory",) else path[0][-1]
    for kind, key in path[1:]:
        if key != "cell_contents":
            text += f".{key}" if kind in ("attribute", "cell") else f"[{key!r}]"
    return str(text).removeprefix(".")


def is_record(value: object, is_users: Callable[[str], bool]) -> bool:
    """Whether it is an instance of the user's whose whole state is in its attributes or items."""
    cls = type(value)
    if issubclass(cls, (type, enum.Enum, gymnasium.Space)):
        return False
    if cls in (types.SimpleNamespace, argparse.Namespace):
        return True
    own = [base for base in cls.__mro__ if module_of(base) not in _PLAIN_BASES]
    return (
        bool(own)
        and native_base(cls) in (object, *CONTAINERS, collections.defaultdict)
        and all(is_users(module_of(base)) for base in own)
    )


def is_open(value: object, is_users: Callable[[str], bool]) -> bool:
    """Whether paths may lead into it. What a library's object holds is that library's affair."""
    kinds = (*CONTAINERS, *_WRAPPERS, types.FunctionType, types.MappingProxyType, np.ndarray)
    return issubclass(type(value), (*kinds, enum.Enum)) or is_record(value, is_users)
