"""Looking inside Python objects without running their code."""

from __future__ import annotations

import contextlib
import types
from typing import Any

from fastenv._common.introspection import module_of, package_of

_HEAP_TYPE = 1 << 9


def full_name(cls: type) -> str:
    return f"{module_of(cls)}.{cls.__qualname__}"


def inherits(value: object, package: str, *names: str) -> bool:
    """``isinstance`` for classes of a package that may not be installed."""
    return any(cls.__name__ in names and package_of(cls) == package for cls in type(value).__mro__)


def native_base(cls: type) -> type:
    """The nearest base that is not written in Python: ``object``, for an ordinary class."""
    return next(
        base
        for base in cls.__mro__
        if not base.__flags__ & _HEAP_TYPE
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


def _dict_of(value: object) -> dict[str, Any]:
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes


def _slots_of(value: object) -> dict[str, types.MemberDescriptorType]:
    return {
        name: member
        for cls in reversed(type(value).__mro__)
        if vars(cls).get("__slots__")
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def attributes_of(value: object) -> dict[str, Any]:
    """A new dict of what the instance itself holds, in its ``__dict__`` and its slots."""
    attributes = dict(_dict_of(value))
    for name, slot in _slots_of(value).items():
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    return attributes


def replace_attributes(value: object, attributes: dict[str, Any]) -> None:
    """Leaves the instance holding exactly these, past any property or ``__setattr__``."""
    slots = _slots_of(value)
    plain = _dict_of(value)
    plain.clear()
    plain.update((name, held) for name, held in attributes.items() if name not in slots)
    for name, slot in slots.items():
        if name in attributes:
            slot.__set__(value, attributes[name])
        else:
            with contextlib.suppress(AttributeError):
                slot.__delete__(value)
