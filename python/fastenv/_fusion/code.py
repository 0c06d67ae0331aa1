"""Recognises a layer by its code, and guards that code against later patches.

A digest covers a method and all that it reaches through ``self``, ``super()`` and the functions of
its own module. What it calls in other modules, such as ``np.sum``, must belong to that library.
"""

from __future__ import annotations

import hashlib
import importlib
import sys
from collections.abc import Collection, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from fastenv._common.introspection import package_of
from fastenv._fusion.compiled import Guard
from fastenv._fusion.source import source_of

T = TypeVar("T")
_MISSING = object()
# The modules that the compiled code stands in for, by their names in the checked code.
_LIBRARIES = {"np": "numpy", "cv2": "cv2", "mujoco": "mujoco"}


class NotFused(Exception):
    """Its text is the reason that the user sees."""


def recognise(
    layer: object, method: str, known: Mapping[str, T], guard: Guard, ignore: Collection[str] = ()
) -> T:
    """What ``known`` has for the digest of this method or property. Raises ``NotFused``.

    Args:
        guard: Gets the facts that the answer rests on.
        ignore: Members that the compiled code never stands in for, such as ``render``.
    """
    return _look_up(digest(layer, method, guard, ignore), known, f"its {method}")


def recognise_function(function: object, known: Mapping[str, T], guard: Guard) -> T:
    """As ``recognise``, for a plain function or a lambda."""
    if not isinstance(function, FunctionType):
        raise NotFused(f"it calls a {type(function).__name__}, which is not a plain function")
    walk = _Walk(None, guard, ())
    walk.function(function)
    return _look_up(walk.digest(), known, function.__qualname__)


def digest(
    layer: object, method: str, guard: Guard | None = None, ignore: Collection[str] = ()
) -> str:
    """The digest that ``recognise`` looks up. Raises ``NotFused``."""
    walk = _Walk(layer, guard or Guard(), ignore)
    for name in "__getattribute__", "__getattr__", "__setattr__":
        if _find(type(layer).__mro__, name) is not vars(object).get(name, _MISSING):
            raise NotFused(f"its class defines {name}")
        walk.guard.member(layer, name, f"its class has changed, or has gained {name}")
    walk.member(method)
    return walk.digest()


def _look_up(found: str, known: Mapping[str, T], subject: str) -> T:
    if found not in known:
        raise NotFused(
            f"the code behind {subject} is overridden, patched, or from a release that fastenv "
            f"has not checked (digest {found})"
        )
    return known[found]


def _find(classes: Sequence[type], name: str) -> Any:
    return next((vars(each)[name] for each in classes if name in vars(each)), _MISSING)


class _Walk:
    """Collects the text of all the code that can be reached."""

    def __init__(self, layer: object, guard: Guard, ignore: Collection[str]) -> None:
        self.guard = guard
        self._layer = layer
        self._members = set(ignore)
        self._functions: set[FunctionType] = set()
        self._parts: list[str] = []

    def digest(self) -> str:
        return hashlib.sha256("\n".join(self._parts).encode()).hexdigest()[:16]

    def member(self, name: str) -> None:
        if name in self._members:
            return
        self._members.add(name)
        reason = f"{type(self._layer).__name__}.{name} has been patched"
        self.guard.member(self._layer, name, reason)
        found = _find(type(self._layer).__mro__, name)
        if hasattr(type(found), "__get__"):
            if not isinstance(found, property) and name in vars(self._layer):
                raise NotFused(reason)
            self._descriptor(name, found)
        elif name == "env" and name in vars(self._layer):
            self.guard.attribute(self._layer, name, "the env that it wraps has been replaced")

    def _descriptor(self, name: str, found: object) -> None:
        functions: list[object] = [found]
        if type(found) is property:
            functions = [each for each in (found.fget, found.fset) if each is not None]
        elif type(found) is staticmethod:
            functions = [found.__func__]
        self._parts.append(f"{type(found).__name__} {name}")
        for function in functions:
            if not isinstance(function, FunctionType):
                raise NotFused(f"its {name} is a {type(function).__name__}, not a plain method")
            self.function(function, is_method=type(found) is not staticmethod)

    def function(self, function: FunctionType, *, is_method: bool = False) -> None:
        if function in self._functions:
            return
        self._functions.add(function)
        code = function.__code__
        source = source_of(code.co_filename, code)
        if source is None:
            raise NotFused(f"{function.__qualname__} is patched, overridden or without its source")
        self._parts.append(source.text)
        self.guard.code(function, f"the code of {function.__qualname__} has been replaced")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for first, *rest in source.names:
            if is_method and code.co_argcount and first == code.co_varnames[0]:
                if rest:
                    self.member(rest[0])
            elif first == "super()":
                if rest:
                    self._inherited(cells["__class__"].cell_contents, rest[0])
            elif first in source.imports:
                module = source.imports[first]
                self._library(self._imported(module), module, rest)
            elif first in cells:
                self._closed_over(cells[first], first, rest)
            elif first not in code.co_varnames + code.co_cellvars:
                self._global(function, first, rest)

    def _inherited(self, owner: type, name: str) -> None:
        classes = type(self._layer).__mro__
        if owner not in classes:
            raise NotFused(f"it has borrowed a method of {owner.__name__}")
        self._descriptor(name, _find(classes[classes.index(owner) + 1 :], name))
        parent = super(owner, type(self._layer))
        self.guard.attribute(parent, name, f"the {name} that it inherits has been patched")

    def _imported(self, name: str) -> ModuleType:
        try:
            return importlib.import_module(name)
        except ImportError as error:
            raise NotFused(f"it needs {name}, which cannot be imported") from error

    def _closed_over(self, cell: Any, name: str, attributes: list[str]) -> None:
        try:
            value = cell.cell_contents
        except ValueError:
            raise NotFused(f"it uses {name}, which has no value") from None
        self.guard.attribute(cell, "cell_contents", f"{name} has been replaced")
        self._library(value, name, attributes)

    def _global(self, function: FunctionType, name: str, attributes: list[str]) -> None:
        scope = function.__globals__
        self.guard.item(scope, name, f"{scope.get('__name__')}.{name} has been patched")
        value = scope.get(name, _MISSING)
        if isinstance(value, FunctionType) and value.__globals__ is scope:
            self.function(value)
        elif isinstance(value, ModuleType):
            self._library(value, name, attributes)
        elif value is None or isinstance(value, (int, float, str)):
            self._parts.append(f"{name}={value!r}")
        elif value is not _MISSING:
            self._foreign(value, name, str(scope.get("__name__")))

    def _library(self, value: object, path: str, attributes: list[str]) -> None:
        """Follows a dotted name for as long as it passes through modules."""
        if isinstance(value, ModuleType) and _LIBRARIES.get(path, value.__name__) != value.__name__:
            raise NotFused(f"its {path} is {value.__name__}, not {_LIBRARIES[path]}")
        for name in attributes:
            if not isinstance(value, ModuleType):
                return
            module, path = value, f"{path}.{name}"
            value = getattr(module, name, _MISSING)
            self.guard.item(vars(module), name, f"{path} has been patched")
            self._foreign(value, path, module.__name__)

    def _foreign(self, value: object, path: str, module: str) -> None:
        """A function that is not followed must come from the library where it was found."""
        if not callable(value) or isinstance(value, type):
            return
        package = module.partition(".")[0]
        if isinstance(value, FunctionType):
            # Unlike `__module__`, this is not copied by functools.wraps.
            home = str(value.__globals__.get("__name__")).partition(".")[0]
            is_original = home == package or home in sys.stdlib_module_names
        else:
            is_original = package_of(type(value)) in ("builtins", package)
        if not is_original or hasattr(value, "__func__"):
            raise NotFused(f"{path} has been patched")
        self._parts.append(f"{path} is {getattr(value, '__name__', None)}")
