"""What a family of envs returns from its ``fuse(layers)``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fastenv._fusion.compiled import Guard


class Run(NamedTuple):
    """Consecutive layers, outermost first, for which ``fast`` replaces a method of the first.

    ``fast`` is called only while ``guard`` holds, with the method's arguments. It returns the
    method's result. Before it has changed anything, it may instead return a str: the reason why
    this call must run as Python.
    """

    layers: Sequence[Any]
    method: str
    fast: Callable[..., Any]
    guard: Guard


class Refusal(NamedTuple):
    """Why a layer stays in Python."""

    layer: Any
    reason: str
