"""Where code comes from, and what it holds."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np


def module_of(value: Any, unknown: str = "builtins") -> str:
    """A function's own, whatever ``functools.wraps`` has copied. SWIG's types name none."""
    if not isinstance(value, type):
        if isinstance(value, types.FunctionType):
            return str(value.__globals__.get("__name__", "__main__"))
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, np.ufunc):
            return "numpy"
        value = getattr(value, "__objclass__", None) or value
    return str(getattr(value, "__module__", None) or unknown)


def package_of(cls: type) -> str:
    return module_of(cls).partition(".")[0]


def is_installed(module: str) -> bool:
    """False for the user's own modules, and for the script."""
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names or "-packages" in file:
        return module != "__main__"
    return _has_distribution(package, file.rpartition(f"/{package}/")[0])


@functools.cache
def _has_distribution(package: str, folder: str) -> bool:
    """As in a folder that ``pip install --target`` has filled."""
    return bool(folder) and any(Path(folder).glob(f"{package}-*.dist-info"))


def members_of(cls: type) -> dict[str, Any]:
    """Its own, less the function in which Python 3.14 keeps its annotations."""
    return {name: member for name, member in vars(cls).items() if name != "__annotate_func__"}


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """Its free variables that have a value yet."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)
