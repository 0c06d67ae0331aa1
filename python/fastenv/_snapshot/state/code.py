"""Classes and functions that cannot be imported: lambdas, local ones and those of ``__main__``.

Code is not state. These are saved by name and found again in the env that is being restored, so
that ``isinstance``, enum members and a lambda's globals stay that env's own. A by-value
definition is saved as well, and is loaded only where the process has nothing of that name.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import hashlib
import importlib
import io
import marshal
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from fastenv._common.errors import SnapshotError
from fastenv._common.introspection import nested_code
from fastenv._snapshot import labels

Key = tuple[Any, ...]  # The kind, module and qualified name; for functions, what tells them apart.
Body = tuple[types.CodeType, dict[str, Any]]  # A function's code and globals.

PYTHON = sys.implementation.cache_tag
_DEFINITION_LIMIT = 2**20  # A definition drags along the globals that it mentions.
_definitions: weakref.WeakKeyDictionary[Any, bytes | None] = weakref.WeakKeyDictionary()


def _look_up(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def _import(module: str) -> types.ModuleType | None:
    try:
        return sys.modules.get(module) or importlib.import_module(module)
    except ImportError:
        return None


def is_importable(value: Any) -> bool:
    module = getattr(value, "__module__", "builtins")
    return module == "builtins" or (
        module != "__main__" and _look_up(module, value.__qualname__) is value
    )


def class_key(cls: type) -> Key:
    return "class", cls.__module__, cls.__qualname__


def function_key(code: types.CodeType, namespace: dict[str, Any]) -> Key:
    digest = hashlib.sha256()
    for part in nested_code(code):
        constants = [
            sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
            for constant in part.co_consts
            if not isinstance(constant, types.CodeType)
        ]
        digest.update(part.co_code + repr((constants, part.co_names, part.co_varnames)).encode())
    module = namespace.get("__name__")
    return "function", module, code.co_name, code.co_freevars, code.co_firstlineno, digest.digest()


def _is_module_namespace(namespace: dict[str, Any]) -> bool:
    name = namespace.get("__name__", "__main__")
    return name != "__main__" and getattr(sys.modules.get(name), "__dict__", None) is namespace


class BoundedFile(io.BytesIO):
    def __init__(self, limit: int) -> None:
        self._limit = limit

    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise OverflowError
        return super().write(data)


def _make_class() -> None:
    """Stands for ``Finder._make_class`` in a definition."""


def _fill_class() -> None:
    """Stands for ``Finder._fill_class`` in a definition."""


class _DefinitionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, except that loading fills in only the classes that it has just made."""

    def persistent_id(self, value: object) -> object:
        if value is _make_class or value is _fill_class:
            return "make" if value is _make_class else "fill"
        return labels.reference_to(value)

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if not isinstance(value, type) or reduced is NotImplemented or len(reduced) == 2:
            return reduced
        make, (*arguments, _tracking_id, extra), state, _, _, set_state = reduced
        skeleton = class_key(value), make, (*arguments, None, extra)
        return _make_class, skeleton, (set_state, state), None, None, _fill_class


def definition_of(value: Any) -> bytes | None:
    """None if it cannot be pickled, which matters only if it is later found to be missing."""
    if value not in _definitions:
        subject = value
        if isinstance(value, types.FunctionType):
            code, namespace = value.__code__, value.__globals__
            if _is_module_namespace(namespace):
                subject = marshal.dumps(code), sys.modules[namespace["__name__"]]
            else:
                cells = tuple(types.CellType() for _ in code.co_freevars)
                subject = types.FunctionType(code, namespace, None, None, cells)
        _definitions[value] = None
        with contextlib.suppress(Exception), BoundedFile(_DEFINITION_LIMIT) as file:
            _DefinitionPickler(file, 5).dump(subject)
            _definitions[value] = file.getvalue()
    return _definitions[value]


def _code_reachable_from(roots: list[Any]) -> Iterator[Any]:
    """The classes and functions that these objects use, nearest first."""
    queue = collections.deque(roots)
    seen = {id(root): root for root in roots}
    while queue:
        value = queue.popleft()
        kind = type(value)
        if issubclass(kind, type):
            if is_importable(value):
                continue
            yield value
            inside = [*vars(value).values(), *value.__bases__]
        elif kind is types.FunctionType:
            yield value
            inside = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
            if not _is_module_namespace(value.__globals__):
                names = (name for code in nested_code(value.__code__) for name in code.co_names)
                inside += map(value.__globals__.get, names)
        elif issubclass(kind, types.ModuleType | types.FrameType):
            continue
        else:
            inside = [kind, *gc.get_referents(value)]
        for held in inside:
            if id(held) not in seen and type(held) not in (int, float, str):
                seen[id(held)] = held
                queue.append(held)


def _classes_in_process(key: Key) -> list[type]:
    seen: dict[int, type] = {}
    unvisited: list[type] = [object]
    while unvisited:
        children: list[type] = type.__subclasses__(unvisited.pop())
        unvisited += [cls for cls in children if id(cls) not in seen]
        seen.update((id(cls), cls) for cls in children)
    return [cls for cls in seen.values() if cls.__qualname__ == key[2] and class_key(cls) == key]


class Finder:
    """Finds what keys stand for, for one env. It searches no further than it must."""

    def __init__(self, roots: list[Any], definitions: dict[Key, bytes | None], python: str) -> None:
        self._search = _code_reachable_from(roots)
        self._definitions = definitions
        self._python = python
        self._classes: dict[Key, type] = {}
        self._functions: list[types.FunctionType] = []
        self._bodies: dict[Key, Body] = {}
        self._unfilled: set[type] = set()

    def _search_on(self) -> bool:
        found = next(self._search, None)
        if isinstance(found, type):
            self._classes.setdefault(class_key(found), found)
        elif found is not None:
            self._functions.append(found)
        return found is not None

    def _live_class(self, key: Key) -> type | None:
        while key not in self._classes and self._search_on():
            pass
        if key not in self._classes:
            named = _look_up(key[1], key[2])
            candidates = [named] if isinstance(named, type) else _classes_in_process(key)
            if len(candidates) == 1:
                self._classes[key] = candidates[0]
        return self._classes.get(key)

    def find_class(self, key: Key) -> type:
        cls = self._live_class(key)
        return self._load_definition(key) if cls is None else cls

    def existing_class(self, key: Key) -> type | None:
        """Also one that can be imported. No definition is loaded."""
        if key[1] != "__main__" and "<locals>" not in key[2]:
            _import(key[1])
            if isinstance(cls := _look_up(key[1], key[2]), type):
                return cls
        return self._live_class(key)

    def find_globals(self, module: str, name: str | None) -> dict[str, Any]:
        """The globals that the env's code sees for a module, preferably with ``name`` in them.

        A function that was sent to a worker by value has a copy of those that it uses.
        """
        if module != "__main__" and (imported := _import(module)):
            return vars(imported)
        for function in self._live_functions():
            found = function.__globals__
            if found.get("__name__") == module and (name is None or name in found):
                return found
        return getattr(sys.modules.get(module), "__dict__", {})

    def _live_functions(self) -> Iterator[types.FunctionType]:
        index = 0
        while index < len(self._functions) or self._search_on():
            if index < len(self._functions):
                yield self._functions[index]
                index += 1

    def find_body(self, key: Key) -> Body:
        if key not in self._bodies:
            self._bodies[key] = self._find_body(key)
        return self._bodies[key]

    def _find_body(self, key: Key) -> Body:
        *place, line, digest = key
        on_that_line = {}
        for function in self._live_functions():
            for code in nested_code(function.__code__):
                if code.co_name == key[2]:
                    *its_place, its_line, its_digest = function_key(code, function.__globals__)
                    if (its_place, its_digest) == (place, digest):
                        return code, function.__globals__
                    if (its_place, its_line) == (place, line):
                        on_that_line[its_digest] = code, function.__globals__
        if self._python != PYTHON and len(on_that_line) == 1:  # The same source, compiled anew.
            return on_that_line.popitem()[1]
        defined = self._load_definition(key)
        if isinstance(defined, tuple):
            return marshal.loads(defined[0]), defined[1].__dict__
        return defined.__code__, defined.__globals__

    def named_function(self, key: Key) -> types.FunctionType | None:
        """The live function itself, so that ``env.policy is greedy`` still holds."""
        code, namespace = self.find_body(key)
        function = namespace.get(code.co_name)
        return function if getattr(function, "__code__", None) is code else None

    def _load_definition(self, key: Key) -> Any:
        definition = self._definitions.get(key)
        if definition is None or self._python != PYTHON:
            reason = "could not be saved" if definition is None else f"needs {self._python}"
            raise SnapshotError(
                f"The state uses the {key[0]} {key[1]}.{key[2]}, which this env does not have, "
                f"and whose definition {reason}. Define it at the top level of a module."
            )
        steps = {"make": self._make_class, "fill": self._fill_class}

        class Unpickler(labels.Unpickler):
            def persistent_load(self, reference: Any) -> Any:
                return steps.get(reference) or super().persistent_load(reference)

        return Unpickler(io.BytesIO(definition)).load()

    def _make_class(self, key: Key, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
        cls = self._live_class(key)
        if cls is None:
            cls = self._classes[key] = make(*arguments)
            cls.__qualname__ = key[2]
            self._unfilled.add(cls)
        return cls

    def _fill_class(self, cls: type, filling: tuple[Callable[[type, Any], object], Any]) -> None:
        if cls in self._unfilled:
            self._unfilled.remove(cls)
            set_state, state = filling
            set_state(cls, state)
