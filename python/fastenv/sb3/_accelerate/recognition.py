"""Decides whether a method is SB3's own, as it was in a release that has been checked."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from operator import is_
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from fastenv._fusion.source import source_of
from fastenv.sb3._accelerate.digests import KNOWN


class Unrecognised(Exception):
    """Its text is the reason that the user sees."""


def digest(function: Any) -> str | None:
    """Of the syntax tree, less docstrings and annotations. None without the source."""
    source = source_of(function.__code__.co_filename, function.__code__)
    return source and hashlib.sha256(source.text.encode()).hexdigest()[:16]


class Checks:
    """The facts that one plan for a rollout rests on, and what it leaves to SB3.

    Fusion's compiled ``Guard`` is not used, because the garbage collector cannot see into it: a
    model that held one about itself would never be freed.
    """

    def __init__(self) -> None:
        self.left_to_sb3: list[str] = []
        self._attributes: tuple[list[Any], list[str], list[Any]] = [], [], []
        self._items: tuple[list[Any], list[str], list[Any]] = [], [], []
        self._empty: tuple[list[Any], list[str]] = [], []
        self._sizes: tuple[list[Sized], list[int]] = [], []

    def still_hold(self) -> bool:
        """Cheap enough for every step, since a callback can patch anything."""
        owners, names, attributes = self._attributes
        dicts, keys, items = self._items
        tables, sizes = self._sizes
        return (
            all(map(is_, map(getattr, owners, names), attributes))
            and all(map(is_, map(dict.get, dicts, keys), items))
            and not any(map(dict.get, *self._empty))
            and list(map(len, tables)) == sizes
        )

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Leaves the block, and notes why, at the first requirement that is not met."""
        try:
            yield
        except Unrecognised as reason:
            self.left_to_sb3.append(f"{name}: {reason}")

    def watch(self, holder: object, *names: str) -> None:
        """The plan is made again if one of these entries of an object or a dict is replaced."""
        entries = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        for name in names:
            _append(self._items, entries, name, entries.get(name))

    def watch_layers(self, module: nn.Module, *names: str) -> None:
        """Calling a module's ``__init__`` again replaces the whole table of its layers."""
        self.watch(module, "_modules")
        self.watch(module._modules, *names)

    def watch_size(self, table: Sized) -> None:
        """The plan is made again if it gains or loses an entry."""
        tables, sizes = self._sizes
        tables.append(table)
        sizes.append(len(table))

    def method(self, owner: object, name: str) -> object:
        """The function in the owner's class, or None if the owner hides it."""
        self.watch(owner, name)
        return None if name in getattr(owner, "__dict__", ()) else self.of_class(type(owner), name)

    def require(self, owner: object, *methods: str) -> None:
        """Each of ``methods`` is a key of ``KNOWN``. Raises ``Unrecognised``."""
        for method in methods:
            name = method.rpartition(".")[2]
            is_definer = isinstance(owner, type) or inspect.ismodule(owner)
            function = self.of_class(owner, name) if is_definer else self.method(owner, name)
            found = digest(function) if inspect.isfunction(function) else None
            if found not in KNOWN[method]:
                raise Unrecognised(
                    f"{getattr(owner if is_definer else type(owner), '__name__', '')}.{name} is "
                    f"overridden, patched, or from an unchecked SB3 release (digest {found})"
                )

    def require_no_hooks(self, module: nn.Module) -> None:
        """Nothing but ``forward`` runs when the module is called."""
        # By name, since programs clear hooks by replacing their table.
        places = [
            (vars(module), "_forward_hooks"),
            (vars(module), "_forward_pre_hooks"),
            (vars(module), "_compiled_call_impl"),
            (vars(torch_module), "_global_forward_hooks"),
            (vars(torch_module), "_global_forward_pre_hooks"),
        ]
        is_plain = type(module).__call__ is nn.Module.__call__
        if any(entries.get(name) for entries, name in places) or not is_plain:
            raise Unrecognised(f"its {type(module).__name__} has hooks, or is compiled")
        for place in places:
            _append(self._empty, *place)
        _append(self._attributes, module, "__class__", type(module))  # Parametrizing changes it.

    def of_class(self, owner: object, name: str) -> object:
        """An attribute of a class or a module. It is watched if it is a function."""
        function = getattr(owner, name, None)
        if inspect.isfunction(function):
            _append(self._attributes, owner, name, function)
        return function


def _append(columns: tuple[list[Any], ...], *fact: Any) -> None:
    if not any(a is fact[0] and b == fact[1] for a, b, *_ in zip(*columns, strict=True)):
        for column, value in zip(columns, fact, strict=True):
            column.append(value)
