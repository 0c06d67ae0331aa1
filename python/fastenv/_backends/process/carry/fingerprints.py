"""Digests of a module's attributes that can be compared between processes."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import logging
import marshal
import os
import pickle
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

import fastenv._core as _core
from fastenv._common.introspection import is_installed, members_of, module_of, package_of
from fastenv._worker.main import WORKER_VARIABLE, worker_mark

Path = tuple[str, ...]  # An attribute of a module, or of one of its classes.
Fingerprints = dict[Path, bytes]

_MAX_DEPTH = 10
_MAX_OBJECTS = 200_000
_TEXTUAL = (type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype)
_TEXTUAL += (re.Pattern, os.PathLike)  # type: ignore[assignment]
_BOOKKEEPING = re.compile(r"__\w+__|_abc_impl|_value2member_map_|@.*")


def attributes_of(module: types.ModuleType) -> Iterator[tuple[Path, Any]]:
    for name, value in list(vars(module).items()):
        if isinstance(value, types.ModuleType) or _BOOKKEEPING.fullmatch(name):
            continue
        yield (name,), value
        if isinstance(value, type) and vars(value).get("__module__") == module.__name__:
            yield from _attributes_of_class(value, (name,))


def _attributes_of_class(cls: type, path: Path) -> Iterator[tuple[Path, Any]]:
    for name, value in members_of(cls).items():
        if isinstance(value, types.FunctionType) or not _BOOKKEEPING.fullmatch(name):
            yield (*path, name), value
        if isinstance(value, type) and value.__qualname__ == ".".join((*path, name)):
            yield from _attributes_of_class(value, (*path, name))


def fingerprint(value: Any) -> bytes:
    return hashlib.sha256(repr(_Describer().describe(value, 0)).encode(errors="replace")).digest()


class _Describer:
    def __init__(self) -> None:
        self._open: set[int] = set()
        self._count = 0

    def describe(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if issubclass(cls, _TEXTUAL):
            return repr(value)
        if module_of(cls).startswith("absl.flags"):  # Their values go as switches.
            return cls.__name__
        if issubclass(cls, (type, types.ModuleType, logging.Logger)):
            return [getattr(value, name, None) for name in ("__module__", "__name__")]
        self._count += 1
        if id(value) in self._open or depth > _MAX_DEPTH or self._count > _MAX_OBJECTS:
            return cls.__name__
        self._open.add(id(value))
        try:
            parts = [self.describe(part, depth + 1) for part in _parts_of(value)]
        except Exception:  # It will not be looked into, in either process.
            parts = []
        self._open.remove(id(value))
        return cls.__name__, sorted(parts, key=repr) if issubclass(cls, (set, frozenset)) else parts


def _parts_of(value: Any) -> Iterator[Any]:
    cls = type(value)
    if cls is types.FunctionType:
        code = value.__code__
        yield from (os.path.basename(code.co_filename), code.co_name, code.co_firstlineno)
        yield from (value.__defaults__, value.__kwdefaults__)
        if is_installed(module_of(value)):  # Its closure may hold a cache.
            yield vars(value).get("__wrapped__")
        else:
            yield from (cell.cell_contents for cell in value.__closure__ or ())
    elif issubclass(cls, (staticmethod, classmethod, types.MethodType)):
        yield value.__func__
    elif issubclass(cls, property):
        yield from (value.fget, value.fset)
    elif issubclass(cls, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif issubclass(cls, (types.BuiltinFunctionType, np.ufunc)):
        yield value.__name__
    elif issubclass(cls, np.ndarray):
        data = np.ascontiguousarray(value)
        yield from (value.shape, value.dtype)
        yield (
            data.tolist() if value.dtype.hasobject else hashlib.sha256(data.view("B").data).digest()
        )
    elif issubclass(cls, dict):
        yield from (part for item in list(dict.items(value)) for part in item)
    elif issubclass(cls, (list, tuple, set, frozenset)):
        yield from list(value)
    elif hasattr(cls, "numpy") and hasattr(cls, "detach"):  # A tensor.
        yield value.detach().cpu().numpy()
    elif hasattr(value, "__dict__") and package_of(cls) not in ("pandas", "random"):
        yield dict(sorted(vars(value).items()))
    else:
        yield from value.__reduce_ex__(2)[1:3]
        yield list(value) if hasattr(cls, "__len__") and hasattr(cls, "append") else None


def main(setup: bytes, setup_file: int, result_file: int) -> NoReturn:
    """Runs in a clean interpreter: imports the named modules, and writes their fingerprints."""
    _core.die_with_parent()
    os.environ[WORKER_VARIABLE] = worker_mark(os.getppid(), os.getpid())
    names, sys.argv = pickle.loads(setup)
    for name in names:
        with contextlib.suppress(BaseException):  # A worker that needs it will say why.
            importlib.import_module(name)
    found = {
        name: {path: fingerprint(value) for path, value in attributes_of(sys.modules[name])}
        for name in names
        if name in sys.modules
    }
    with open(result_file, "wb") as result:
        result.write(marshal.dumps(found))
    os._exit(0)
