"""The one rule for which calls reach an env's replacement: a spare, or a rebuilt env.

Setters do: ``set_attr``, ``set_wrapper_attr``, and methods whose names begin with ``set_``.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from numbers import Integral
from typing import Any

_ASSIGNMENTS = ("set_outer", "set_inner", "set_innermost")
_METHOD_CALLS = ("invoke", "get_or_invoke")
_MAX_NAMES = 8  # A longer sequence is data, such as a board.


def is_setter_name(name: object) -> bool:
    return isinstance(name, str) and name.startswith("set_")


def is_setter(method: str, arguments: tuple[Any, ...]) -> bool:
    """``method`` and ``arguments`` are those of a call to an ``EnvRunner``."""
    return method in _ASSIGNMENTS or (method in _METHOD_CALLS and is_setter_name(arguments[0]))


def setter_key(method: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Names what a setter sets. Of the calls with one key, only the last is replayed.

    A method's last argument is taken for the value. Names before it, as in
    ``set_parameter("mass", 2.0)``, and a dict's keys, say what is set.
    """
    if method in _ASSIGNMENTS:
        return method, arguments[0]
    name, args, kwargs = arguments
    values = [*args, *kwargs.values()]
    selectors = [_as_name(each) for each in values[:-1]]
    if len(kwargs) > 1 and all(each is None for each in selectors):  # Keywords have no order.
        selectors.append(_as_name(values[-1]))
    keys = [frozenset(each) for each in values if isinstance(each, Mapping)]
    return "invoke", name, tuple(kwargs), tuple(selectors), tuple(keys)


def _as_name(value: object) -> object:
    """Text, an integer, an enum, a class or a few of these, in a hashable form. Otherwise None."""
    if isinstance(value, (str, bytes, Integral, enum.Enum, type)):
        return value
    if isinstance(value, (tuple, list)) and len(value) <= _MAX_NAMES:
        names = tuple(map(_as_name, value))
        return None if None in names else names
    return None
