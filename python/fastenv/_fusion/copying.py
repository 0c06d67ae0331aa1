"""Finds wrappers that may make a shallow copy of a layer inside them.

During a call, a fused layer's ``__dict__`` holds its compiled step. A deep copy or a pickle gets
its own Python method in that place, but a shallow copy would step the original.
"""

from __future__ import annotations

import copy
import dis
import functools
import itertools
import sys
from types import CodeType, FunctionType

# None of their wrappers does so.
_LIBRARIES = {"gymnasium", "stable_baselines3", "fastenv", "numpy", "torch"}


def may_copy_shallowly(wrapper: object) -> bool:
    """Whether its methods, or functions that they name, use ``copy.copy`` or ``__dict__``."""
    scopes = [vars(base) for base in type(wrapper).__mro__]
    members = [scope[name] for scope in scopes for name in scope if name != "__init__"]
    pending = [getattr(each, "__func__", each) for each in members if _is_method(each)]
    seen: set[FunctionType] = set()
    while pending:
        function = pending.pop()
        if not isinstance(function, FunctionType) or function in seen or _is_library(function):
            continue
        seen.add(function)
        for name, following in _names_in(function.__code__):
            value = function.__globals__.get(name)
            if name in ("__dict__", "vars") or value is copy.copy or name == following == "copy":
                return True
            pending.append(value)
    return False


def _is_method(member: object) -> bool:
    return isinstance(member, (FunctionType, staticmethod, classmethod))


def _is_library(function: FunctionType) -> bool:
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


@functools.cache
def _names_in(code: CodeType) -> list[tuple[str, object]]:
    """Each name that the code uses, with the argument of the next instruction."""
    arguments = [each.argval for each in dis.get_instructions(code)]
    names = code.co_names + code.co_varnames  # `import copy` in a function makes a local.
    pairs = [pair for pair in itertools.pairwise(arguments) if pair[0] in names]
    nested = [each for each in code.co_consts if isinstance(each, CodeType)]
    return pairs + [pair for each in nested for pair in _names_in(each)]
