"""How far an object's own pickling is believed, and what is never state."""

from __future__ import annotations

import enum
import io
import logging
import sys

import gymnasium
import numpy as np

from fastenv._common.introspection import package_of
from fastenv._snapshot.state import simulators
from fastenv._snapshot.state.objects import inherits, native_base

# Their pickles are known to hold the whole value. Anyone else's may leave state out.
_FAITHFUL_PACKAGES = sys.stdlib_module_names | {
    *("numpy", "scipy", "pandas", "torch", "jax", "jaxlib", "PIL", "shapely", "cloudpickle")
}
_PICKLING_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")
_PROCESS_PACKAGES = ("multiprocessing", "threading", "subprocess", "asyncio", "concurrent")


def refusal(value: object, *, vouched_for: bool) -> str | None:
    """Why a copy of ``value`` would be wrong, even if it can be pickled."""
    cls = type(value)
    if hasattr(cls, "fileno") and not isinstance(value, io.StringIO | io.BytesIO):
        return "an open file or connection"
    if package_of(cls) in _PROCESS_PACKAGES or inherits(value, "ctypes", "CDLL"):
        return "a handle that works only in this process"
    if isinstance(value, np.memmap) and value.flags.writeable and value.mode != "c":
        return "an array that is written to a file"
    if vouched_for:
        return None
    if simulators.kind_of(value):
        return "a simulator that is not a direct attribute of an env or wrapper"
    if hasattr(cls, "__del__") and not is_faithful(cls):
        return "an object that frees something in __del__"
    return None


def is_faithful(cls: type) -> bool:
    return package_of(cls) in _FAITHFUL_PACKAGES or issubclass(cls, enum.Enum | logging.Logger)


def pickles_itself(value: object, *, vouched_for: bool) -> bool:
    if vouched_for and has_python_hooks(type(value)):
        return not isinstance(value, gymnasium.utils.EzPickle) and not inherits(
            value, "gym", "EzPickle"
        )
    return is_faithful(type(value))


def has_python_hooks(cls: type) -> bool:
    """Whether Python code that we know nothing of decides what a pickle holds."""
    return any(
        hook in vars(base) and not is_faithful(base)
        for base in cls.__mro__[: cls.__mro__.index(native_base(cls))]
        for hook in _PICKLING_HOOKS
    )
