"""The one rule for which calls reach an env's replacement: a spare, or a rebuilt env.

Setters do: ``set_attr``, ``set_wrapper_attr``, and methods whose names begin with ``set_``.
"""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

_ASSIGNMENTS = ("set_outer", "set_inner")
_METHOD_CALLS = ("invoke", "get_or_invoke")


def is_setter_name(name: object) -> bool:
    return isinstance(name, str) and name.startswith("set_")


def is_setter(method: str, arguments: tuple[Any, ...]) -> bool:
    """``method`` and ``arguments`` are those of a call to an ``EnvRunner``."""
    return method in _ASSIGNMENTS or (method in _METHOD_CALLS and is_setter_name(arguments[0]))


def setter_key(method: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Names what a setter sets. Of the calls with one key, only the last is replayed.

    A method's last argument is taken for the value. Text and integers before it, as in
    ``set_parameter("mass", 2.0)``, and a dict's keys, say what is set.
    """
    if method in _ASSIGNMENTS:
        return method, arguments[0]
    name, args, kwargs = arguments
    values = [*args, *kwargs.values()]
    selectors = [each if isinstance(each, (str, Integral)) else None for each in values[:-1]]
    keys = [frozenset(each) for each in values if isinstance(each, Mapping)]
    return "invoke", name, tuple(kwargs), tuple(selectors), tuple(keys)
