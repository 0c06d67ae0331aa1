"""Pickling a layer's attributes, with references to what is restored in place.

Those references are persistent ids, and are part of the file format:

    ("layer", n), ("simulator", n), ("generator", n)   an object of the env being restored
    ("batch", 0)                                       the batch inside vector wrappers
    n                                                  an object outside the env (see ``outside``)
    ("global", module, name)                           an object of the process
    ("class", key), ("function", key), ("named function", key)     a maker of one (see ``code``)
    ("fastenv", label)                                 a class or function of ours (see ``labels``)
    ("fill",), ("fill objects",), ("set grad",)        a function that sets an object's state
    ("array",), ("tensor",)                            a maker of a view (see ``arrays``)
"""

from __future__ import annotations

import collections
import copyreg
import functools
import gc
import importlib
import io
import math
import operator
import random
import re
import sys
import types
import weakref
from typing import Any

import cloudpickle
import numpy as np

from fastenv._common.errors import text_of
from fastenv._common.global_streams import torch_generator
from fastenv._core import fusion
from fastenv._snapshot import labels
from fastenv._snapshot.state import arrays, code, policy
from fastenv._snapshot.state.arrays import Views
from fastenv._snapshot.state.layers import start_generator
from fastenv._snapshot.state.objects import (
    attributes_of,
    full_name,
    native_base,
    replace_attributes,
)
from fastenv._snapshot.state.outside import Outside
from fastenv._snapshot.state.references import Field, Maker, UncapturableError

Reference = tuple[Any, ...]

_PROTOCOL = 5
_ATOMS = frozenset({str, int, float, bool, bytes, tuple, type(None)})
_CONTAINERS = (dict, list, set, frozenset, tuple, str, bytes, int, float)
_MUJOCO_PART = re.compile(r"_(MjData|MjModel)(\w+)Views")
_SELF_PICKLING_ARRAYS = (np.memmap, type(np.ma.masked))
_DICT_VIEWS = {
    type(getattr(kind(), name)()): operator.methodcaller(name)
    for kind in (dict, collections.OrderedDict)
    for name in ("keys", "values", "items")
}
_new_instance = copyreg._reconstructor  # type: ignore[attr-defined]


def _process_globals() -> dict[int, Reference]:
    places = [(random, "_inst"), (np.random.mtrand, "_rand"), (sys, "stdout"), (sys, "stderr")]
    # Code tests these with `is`, and `in` finds a NaN only by identity.
    places += [(module, name) for module in (np, math) for name in ("nan", "inf")]
    if torch_generator() is not None:
        places += ((sys.modules["torch"], "default_generator"),)
    return {id(getattr(module, name)): ("global", module.__name__, name) for module, name in places}


class Writer(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes values one after another. Objects that two values share stay shared."""

    def __init__(
        self, in_place: dict[str, list[Any]], views: Views, outside: Outside | None = None
    ) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, _PROTOCOL)
        self.definitions: dict[code.Key, bytes | None] = {}
        self._references = _process_globals() | {
            id(value): (kind, index)
            for kind, values in in_place.items()
            for index, value in enumerate(values)
        }
        self.met: dict[int, Any] = {}  # Every object that has been written, by id.
        self._in_place = in_place
        self._views = views
        self._outside = outside
        self._classes: dict[code.Key, type] = {}
        self._vouched_for = False
        self._latest: type | None = None

    def write(self, value: object, *, vouched_for: bool = False) -> None:
        """``vouched_for`` says that the env's author chose the value as being picklable."""
        self._vouched_for = vouched_for
        try:
            self.dump(value)
        except UncapturableError:
            raise
        except Exception as error:
            culprit = full_name(self._latest or type(value))
            raise UncapturableError(
                f"{culprit}, which cannot be pickled: {text_of(error)}"
            ) from error

    def persistent_id(self, value: object) -> Reference | int | None:
        if type(value) is Maker:
            return value.reference
        self.met[id(value)] = value
        if (reference := self._references.get(id(value))) is not None:
            return reference
        if type(value) in _ATOMS:  # Most values are, so this comes early.
            return self._outside.number_of(value) if self._outside else None
        if self._outside and (number := self._outside.number_of(value)) is not None:
            return number
        if issubclass(type(value), arrays.BUFFERS):
            self._views.note(value)
        return labels.reference_to(value)

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if issubclass(cls, type):
            return self._reduce_class(value)
        self._latest = cls
        start_generator(value)
        if issubclass(cls, np.ndarray) and not isinstance(value, _SELF_PICKLING_ARRAYS):
            return self._views.reduce(value)
        if arrays.is_tensor(value):
            return self._reduce_tensor(value)
        if reduced := arrays.reduce_other(value):
            return reduced
        if cls in _DICT_VIEWS:  # cloudpickle would give it a dict of its own.
            return _DICT_VIEWS[cls], tuple(gc.get_referents(value))
        if cls is Field:
            return value.reduced
        if cls is types.FunctionType:
            return self._reduce_function(value)
        if cls is types.CellType:
            return _reduce_cell(value)
        if cls is types.MethodType:
            return _reduce_method(value)
        if cls is fusion.Shortcut:  # What a wrapper got if it kept `self.env.step` during a step.
            return _reduce_method(value.__wrapped__)
        if cls is weakref.ref and id(value()) in self._references:
            return weakref.ref, (value(),)
        if cls in weakref.ProxyTypes:
            return weakref.proxy, (value.__repr__.__self__,)
        if cls is object:
            return _reduce_sentinel(value)
        if "__entries" in vars(cls) and value.name in cls.__members__:  # An enum of pybind11's.
            return getattr, (cls, value.name)
        if part := _MUJOCO_PART.fullmatch(cls.__name__):
            owners = [s for s in self._in_place["simulator"] if type(s).__name__ == part[1]]
            if len(owners) == 1:
                return operator.methodcaller(part[2].lower(), value.id), (owners[0],)
        if reason := policy.refusal(value, vouched_for=self._vouched_for):
            raise UncapturableError(f"{full_name(cls)}, {reason}")
        if policy.pickles_itself(value, vouched_for=self._vouched_for):
            return NotImplemented
        return _reduce_to_attributes(value)

    def _reduce_tensor(self, tensor: Any) -> Any:
        is_parameter = isinstance(tensor, sys.modules["torch"].nn.Parameter)
        # A parameter pickles a plain tensor, which comes here in its turn.
        reduced = NotImplemented if is_parameter else self._views.reduce(tensor)
        if not tensor.is_leaf or tensor.grad is None:
            return reduced
        make, arguments, *_ = tensor.__reduce_ex__(5) if reduced is NotImplemented else reduced
        return make, arguments, (tensor.grad, attributes_of(tensor)), None, None, Maker("set grad")

    def _reduce_class(self, cls: type) -> Any:
        if code.is_importable(cls):
            return super().reducer_override(cls) if cls.__module__ == "builtins" else NotImplemented
        key = code.class_key(cls)
        if self._classes.setdefault(key, cls) is not cls:
            raise UncapturableError(
                f"two classes that are both named {full_name(cls)}, and could not be told apart"
            )
        is_a_layers = any(type(layer) is cls for layer in self._in_place["layer"])
        self.definitions[key] = None if is_a_layers else code.definition_of(cls)
        return Maker("class", key), ()

    def _reduce_function(self, function: types.FunctionType) -> Any:
        if code.is_importable(function):
            return NotImplemented
        key = code.function_key(function.__code__, function.__globals__)
        self.definitions[key] = code.definition_of(function)
        if function.__globals__.get(function.__code__.co_name) is function and not (
            function.__closure__ or function.__defaults__ or function.__kwdefaults__
        ):
            return Maker("named function", key), ()
        # What it closes over is state: a wrapper's lambda may hold a generator or a counter.
        names = "__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__"
        state = vars(function) or None, {name: getattr(function, name) for name in names}
        return Maker("function", key), (function.__closure__,), state


def _reduce_cell(cell: types.CellType) -> Any:
    try:
        return types.CellType, (), (None, {"cell_contents": cell.cell_contents})
    except ValueError:
        return types.CellType, ()


def _reduce_method(method: types.MethodType) -> Any:
    """By name, unless the name now means something else, as after ``self.step = wrap(...)``."""
    owner, name = method.__self__, getattr(method, "__name__", "")
    if getattr(type(owner), name, None) is method.__func__:
        return types.MethodType, (Field(type(owner), name), owner)
    if isinstance(owner, type) and getattr(owner, name, None) == method:
        return getattr, (owner, name)
    return types.MethodType, (method.__func__, owner)


def _reduce_sentinel(sentinel: object) -> Any:
    """A bare ``object()`` is nothing but its identity."""
    for module_name, module in list(sys.modules.items()):
        for name, value in attributes_of(module).items():
            if value is sentinel and module_name != "__main__":
                return operator.attrgetter(name), (module,)
    return NotImplemented


def _reduce_to_attributes(value: Any) -> Any:
    """Saves all that ``value`` holds, whatever its ``__getstate__`` would have left out."""
    cls, attributes = type(value), attributes_of(value)
    if _has_stored_state(cls):
        attributes = value.__getstate__()
    base = native_base(cls)
    has_hooks = policy.has_python_hooks(cls)
    if base is object:
        reduces_itself = any("__reduce__" in vars(parent) for parent in cls.__mro__[:-1])
        if reduces_itself and isinstance(name := value.__reduce__(), str):
            return name  # A singleton.
        reduced = [_new_instance, (cls, object, None)]
    elif base is np.random.Generator:  # Such as gym's, whose class NumPy would not keep.
        reduced = [cls, (value.bit_generator,)]
    elif has_hooks and base in _CONTAINERS:
        reduced = [_new_instance, (cls, base, base(value))]
    elif has_hooks:
        raise UncapturableError(
            f"{full_name(cls)}, whose own pickling may leave out the native state of its base "
            f"{full_name(base)}"
        )
    elif not attributes:
        return NotImplemented
    else:
        reduced = list(value.__reduce_ex__(_PROTOCOL))
    make, arguments, native_state, items, pairs = [*reduced, None, None, None][:5]
    return make, arguments, (native_state, attributes), items, pairs, Maker("fill")


def _has_stored_state(cls: type) -> bool:
    return labels.is_fastenvs(cls) and {"__getstate__", "__setstate__"} <= vars(cls).keys()


def _set_grad(tensor: Any, state: tuple[Any, dict[str, Any]]) -> None:
    tensor.grad, attributes = state
    replace_attributes(tensor, attributes)


def _fill(value: Any, state: tuple[Any, dict[str, Any]]) -> None:
    native_state, attributes = state[0], labels.upgraded(type(value), state[1])
    if _has_stored_state(type(value)):
        value.__setstate__(attributes)
        return
    if native_state is not None and hasattr(type(value), "__setstate__"):
        value.__setstate__(native_state)
    replace_attributes(value, attributes)


_FUNCTIONS = {
    "fill": _fill,
    "fill objects": arrays.fill_objects,
    "set grad": _set_grad,
    "array": arrays.make_array,
    "tensor": arrays.make_tensor,
}


class Reader(labels.Unpickler):
    """Each ``load()`` gives the next value that a ``Writer`` wrote."""

    def __init__(self, data: bytes, in_place: dict[str, list[Any]], finder: code.Finder) -> None:
        super().__init__(io.BytesIO(data))
        self._in_place = in_place
        self._finder = finder

    def persistent_load(self, reference: Reference | int) -> Any:
        match reference:
            case int():
                return self._in_place["outside"][reference]
            case (("layer" | "simulator" | "generator" | "batch") as kind, index):
                return self._in_place[kind][index]
            case ("global", module, name):
                return getattr(importlib.import_module(module), name)
            case ("class", key):
                return functools.partial(self._finder.find_class, key)
            case ("function", key):
                return functools.partial(self._make_function, key)
            case ("named function", key):
                return lambda: self._finder.named_function(key) or self._make_function(key, None)
            case (name,) if name in _FUNCTIONS:
                return _FUNCTIONS[name]
        return super().persistent_load(reference)

    def _make_function(self, key: code.Key, cells: tuple[types.CellType, ...] | None) -> Any:
        body, namespace = self._finder.find_body(key)
        return types.FunctionType(body, namespace, None, None, cells)
