"""What an env's methods accept, read from their signatures.

Calling a method to find out would take a ``TypeError`` raised inside it for a mismatch.
"""

from __future__ import annotations

import enum
import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

_Parameter = inspect.Parameter
_BY_KEYWORD = (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)


class Takes(enum.Enum):
    """Whether a method takes some keyword."""

    NO = enum.auto()
    MAYBE = enum.auto()  # It ends up in a ``**kwargs``, which may be ignored.
    YES = enum.auto()
    ALWAYS = enum.auto()  # It has no default.


def has_env_methods(value: object) -> bool:
    return callable(getattr(value, "reset", None)) and callable(getattr(value, "step", None))


def layers_of(env: Any, other_name: str = "adapted") -> list[Any]:
    """The env and all that it wraps, as ``env`` or by the other name, outermost first."""
    layers = [env]
    while True:
        own = getattr(layers[-1], "__dict__", {})
        inner = own.get("env", own.get(other_name))
        if not has_env_methods(inner) or any(inner is layer for layer in layers):
            return layers
        layers.append(inner)


def wrappers_of(env: Any) -> list[gym.Wrapper[Any, Any, Any, Any]]:
    """The Gymnasium wrappers that come first among ``layers_of(env)``."""
    return list(itertools.takewhile(lambda each: isinstance(each, gym.Wrapper), layers_of(env)))


def wrapper_chain(env: Any) -> list[Any]:
    """The env's Gymnasium wrappers, outermost first, and then what they wrap."""
    wrappers = wrappers_of(env)
    return [*wrappers, wrappers[-1].env] if wrappers else [env]


def takes(env: Any, method: str, keyword: str) -> Takes:
    """Follows ``**kwargs`` down through wrappers."""
    for layer in layers_of(env):
        signature = _signature(getattr(layer, method, None))
        if signature is None:
            return Takes.MAYBE if isinstance(layer, gym.Env) else Takes.NO
        parameter = signature.parameters.get(keyword)
        if parameter is not None and parameter.kind in _BY_KEYWORD:
            return Takes.ALWAYS if parameter.default is _Parameter.empty else Takes.YES
        if all(each.kind is not _Parameter.VAR_KEYWORD for each in signature.parameters.values()):
            return Takes.NO
    return Takes.MAYBE


def has_parameter(function: Any, name: str) -> bool:
    signature = _signature(function)
    return signature is not None and name in signature.parameters


def mismatch(method: Any, argument_count: int, keywords: Mapping[str, Any]) -> str | None:
    """Why the method cannot be called so, if it cannot."""
    signature = _signature(method)
    try:
        if signature is not None:
            signature.bind(*[None] * argument_count, **keywords)
    except TypeError as error:
        return str(error)
    return None


def _signature(method: Any) -> inspect.Signature | None:
    """None for a compiled method that does not tell."""
    try:
        return inspect.signature(method)
    except (TypeError, ValueError):
        return None
