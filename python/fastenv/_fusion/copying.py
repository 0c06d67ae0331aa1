"""Finds layers that may make a shallow copy of themselves, or of a layer inside them.

During a call, a fused layer's ``__dict__`` holds its compiled step. A deep copy or a pickle gets
its own Python method in that place, but a shallow copy would step the original. ``Shortcut``
watches for copies that are not foreseen here.
"""

from __future__ import annotations

import copy
import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from fastenv._common.introspection import closure_of, is_installed, module_of

# None of their envs and wrappers does so.
_LIBRARIES = {"gymnasium", "ale_py", "stable_baselines3", "fastenv", "numpy", "torch"}
# They run before any step, or only for a deep copy, a pickle or `copy.copy`.
_NOT_IN_A_STEP = {"__init__", "__getstate__", "__setstate__"}


def may_copy_shallowly(layer: object) -> bool:
    """Whether its methods, or code that they name, use ``copy.copy`` or ``__dict__``."""
    holders = {id(layer): _scopes_of(layer)}  # The objects in which a name may be an attribute.
    pending = [
        _function_of(member)
        for base in type(layer).__mro__
        for name, member in vars(base).items()
        if name not in _NOT_IN_A_STEP
    ]
    seen: set[FunctionType] = set()
    while pending:
        function = pending.pop()
        if not isinstance(function, FunctionType) or function in seen or _is_library(function):
            continue
        seen.add(function)
        module: Mapping[str, object] = {}  # The one just named, as in `library.clone`.
        for name, following in _names_in(function.__code__):
            if name in ("__dict__", "vars") or name == following == "copy":
                return True
            scopes: list[Mapping[str, object]] = [
                function.__globals__,
                closure_of(function),
                module,
            ]
            module = {}
            scopes += itertools.chain.from_iterable(holders.values())
            for value in [scope[name] for scope in scopes if name in scope]:
                if value is copy.copy:
                    return True
                if isinstance(value, ModuleType) and following in vars(value):
                    module = vars(value)
                pending.append(_function_of(value))
                if id(value) not in holders and _is_the_users(value):
                    holders[id(value)] = _scopes_of(value)
                    pending.append(inspect.getattr_static(type(value), "__call__", None))
    return False


def _function_of(member: Any) -> object:
    if type(member) is property:
        return member.fget
    return member.__func__ if type(member) in (MethodType, staticmethod, classmethod) else member


def _scopes_of(holder: object) -> list[Mapping[str, object]]:
    if isinstance(holder, type):
        return [vars(base) for base in holder.__mro__]
    return [getattr(holder, "__dict__", {}), *_scopes_of(type(holder))]


def _is_the_users(value: object) -> bool:
    """Not from an installed package: somewhere, every large one uses ``__dict__``."""
    owner = value if isinstance(value, (type, ModuleType)) else type(value)
    return not (_is_library(owner) or is_installed(module_of(owner)))


def _is_library(code: object) -> bool:
    package = module_of(code).partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


@functools.cache
def _names_in(code: CodeType) -> list[tuple[str, object]]:
    """Each name that the code uses, with the argument of the next instruction."""
    arguments = [each.argval for each in dis.get_instructions(code)]
    names = code.co_names + code.co_varnames + code.co_freevars  # `import copy` may make a local.
    pairs = [pair for pair in itertools.pairwise(arguments) if pair[0] in names]
    nested = [each for each in code.co_consts if isinstance(each, CodeType)]
    return pairs + [pair for each in nested for pair in _names_in(each)]
