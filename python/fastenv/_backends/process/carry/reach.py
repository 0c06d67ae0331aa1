"""Which loaded modules, and which names in them, the envs' code may use."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium as gym

from fastenv._common.introspection import (
    closure_of,
    is_installed,
    module_of,
    nested_code,
    package_of,
)

_ELEMENTS = 100
_ENV_PACKAGES = ("gymnasium", "gym", "pettingzoo")
_ATOMS = (int, float, bool, bytes, type(None))


class Reach:
    """It follows the user's code and that of env packages, and stops at other libraries."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.modules: set[str] = set()
        self.names: set[str] = set()
        self.files: set[str] = set()  # Of the functions that the script defines.
        self._followed = {*_ENV_PACKAGES, *(package_of(cls) for cls in _env_classes())}
        self._seen: dict[int, Any] = {}
        self._pending = list(roots)
        self._has_env_id = False
        self._walk()
        if "make" in self.names and not self._has_env_id:  # The id is computed.
            self._pending += gym.registry
        if "gym" in self.modules:
            self._pending += [sys.modules.get("gym.envs.registration"), *_old_gym_entry_points()]
        self._walk()

    def add(self, roots: Iterable[Any]) -> None:
        self._pending += roots
        self._walk()

    def follows(self, module: str) -> bool:
        return _package(module) in self._followed or not is_installed(module)

    def _walk(self) -> None:
        while self._pending:
            while self._pending:
                value = self._pending.pop()
                if type(value) not in _ATOMS and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._pending += self._visit(value)
            # What may be reached as an attribute of a module.
            for name in self.modules:
                namespace = getattr(sys.modules[name], "__dict__", {})
                if _package(name) in sys.stdlib_module_names or name == "__main__":
                    continue
                found = (namespace[key] for key in self.names & namespace.keys())
                self._pending += [each for each in found if id(each) not in self._seen]
            self._pending = [each for each in self._pending if type(each) not in _ATOMS]

    def _note(self, module: Any) -> bool:
        """Returns whether its code is followed."""
        if not isinstance(module, str) or module not in sys.modules:
            return False
        if _package(module) == "fastenv":
            return False
        self.modules.add(module)
        return self.follows(module)

    def _visit(self, value: Any) -> Iterator[Any]:
        if isinstance(value, str):
            yield from self._visit_text(value)
        elif isinstance(value, types.ModuleType):
            self._note(value.__name__)
        elif isinstance(value, types.FunctionType):
            yield from self._visit_function(value)
        elif isinstance(value, type):
            if self._note(vars(value).get("__module__")):
                yield from (*value.__bases__, *vars(value).values())
        elif isinstance(value, functools.partial):
            yield from (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, (types.MethodType, staticmethod, classmethod)):
            yield from (value.__func__, getattr(value, "__self__", None))
        elif isinstance(value, property):
            yield from (value.fget, value.fset)
        elif isinstance(value, dict):
            if value is not gym.registry and value is not sys.modules:
                yield from itertools.islice(dict.values(value), _ELEMENTS)
        elif isinstance(value, (list, tuple, set, frozenset)):
            yield from itertools.islice(value, _ELEMENTS)
        else:
            module = module_of(type(value))
            yield type(value)
            if _package(module) in ("fastenv", "argparse", "types") or self._note(module):
                with contextlib.suppress(AttributeError):
                    yield from object.__getattribute__(value, "__dict__").values()

    def _visit_text(self, text: str) -> Iterator[Any]:
        """It may be an env's id, an entry point, or a name for ``getattr``."""
        if len(text) > 200:
            return
        module, _, name = text.rpartition(":")
        self.names.add(name)
        if name in gym.registry:
            self._has_env_id = True
            yield gym.registry[name]
        yield sys.modules.get(module)

    def _visit_function(self, function: types.FunctionType) -> Iterator[Any]:
        module = module_of(function)
        yield from closure_of(function).values()
        yield from (function.__defaults__, function.__kwdefaults__)
        is_followed = self._note(module)
        if not is_followed and "<locals>" not in function.__qualname__:
            return
        if module == "__main__":
            self.files.add(function.__code__.co_filename)
        for code in nested_code(function.__code__):
            self.names.update(code.co_names)
            for name in code.co_names:
                yield function.__globals__.get(name)
                if not is_installed(module):  # It may be imported inside the function.
                    yield sys.modules.get(name) or sys.modules.get(f"{_package(module)}.{name}")
            if not is_installed(module):
                yield from code.co_consts


def _package(module: str) -> str:
    return module.partition(".")[0]


def _env_classes() -> Iterator[type]:
    """Wrappers are left out, as trainers define them too."""
    bases = [getattr(sys.modules.get(name), "Env", None) for name in ("gymnasium", "gym")]
    bases += [
        getattr(sys.modules.get("pettingzoo"), name, None) for name in ("AECEnv", "ParallelEnv")
    ]
    pending = [base for base in bases if isinstance(base, type)]
    while pending:
        cls = pending.pop()
        if cls.__name__ != "Wrapper":
            pending += type.__subclasses__(cls)
            if package_of(cls) not in ("stable_baselines3", "sb3_contrib", "ray"):
                yield cls


def _old_gym_entry_points() -> Iterator[Any]:
    registry: Any = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    for spec in registry.values() if isinstance(registry, dict) else registry.all():
        yield getattr(spec, "entry_point", None)
