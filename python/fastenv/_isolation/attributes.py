"""What an attribute may be: of a shared object, of a module, or of one of the env's own objects."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from fastenv._isolation import libraries, source
from fastenv._isolation.program import (
    ANY_CONTAINER,
    ANY_FIELD,
    Arguments,
    Function,
    functions_in,
    is_descriptor,
)
from fastenv._isolation.references import (
    NOTHING,
    Kind,
    Reference,
    References,
    Unimported,
    contents,
    elements,
    inside,
    module_of,
    of_kind,
    refer,
    unimported,
    union,
)

if TYPE_CHECKING:
    from fastenv._isolation.calls import Calls

_MISSING = object()
_LOGGING = frozenset("debug info warning warn error critical exception log isEnabledFor".split())  # noqa: SIM905


class Attributes:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._program = calls, calls.program

    def get(self, owners: References, name: str) -> References:
        """An owner that is not a module or a class may always be one of the env's own objects."""
        found = union(self.of_shared(each, name) for each in owners)
        if not are_namespaces(owners):
            found |= self.of_own(owners, name)
        return self._calls.used(found)

    def update(self, held: References) -> None:
        """Notes that one of the env's objects takes the entries of this dict as attributes."""
        for each in held:
            value = elements(frozenset([each]))
            self._program.grow(self._program.fields, each.label or ANY_FIELD, value)

    def as_mapping(self, record: Reference) -> References:
        """What a shallow copy of a shared record's attributes holds."""
        names = [*getattr(record.value, "__dict__", ()), *getattr(record.value, "__slots__", ())]
        return union(inside(self.of_shared(record, name), label=name) for name in names)

    def module(self, name: str) -> References:
        if (module := sys.modules.get(name)) is not None:
            return refer(module, name)
        if self._program.is_in_unused_rendering and not libraries.is_library(name):
            return NOTHING  # To import a viewer may open a window, or fail for want of one.
        # A family's module is imported too, for the tables that it defines.
        if not libraries.is_library(name) or libraries.library_of(name) in libraries.FAMILIES:
            self._program.imports[name] = None
        return unimported(name) if libraries.is_library(name) else NOTHING

    # The env's own objects

    def of_own(self, owners: References, name: str) -> References:
        """By name alone. A method gets those ``owners`` that are of its class."""
        program, fields = self._program, self._program.fields
        if name == "__class__":
            classes = [cls for cls in program.classes if not libraries.is_library(module_of(cls))]
            return union(refer(cls, cls.__name__) for cls in classes) or refer(gym.Env, "its class")
        if name == "__dict__":
            return inside(union(fields.values()))
        names = list(program.members) if name == ANY_FIELD else [name, "__getattr__"]
        found = union(fields.values()) if name == ANY_FIELD else fields.get(name, NOTHING)
        for each in names:
            for cls, member in program.members.get(each, ()):
                found |= self._member(cls, member, instances_of(owners, cls), each)
        return found | fields.get(ANY_FIELD, NOTHING) | fields.get(ANY_CONTAINER, NOTHING)

    def _member(self, cls: type, member: Any, instances: References, name: str) -> References:
        """The value of a class's attribute, as its instances see it."""
        functions = union(refer(each, name) for each in functions_in(member))
        if not functions:
            return refer(member, f"{cls.__name__}.{name}")
        if isinstance(member, staticmethod):
            return functions
        first = refer(cls, cls.__name__) if isinstance(member, classmethod) else instances
        given = NOTHING
        if isinstance(member, functools.partialmethod):
            given = contents(member.args, name) | contents(member.keywords, name)
        if isinstance(member, functools.cached_property):
            self._program.note_writes(instances, name)
        result = self._calls.call(functions, Arguments((first,), loose=given))
        is_computed = isinstance(member, (property, functools.cached_property))
        if is_computed or is_descriptor(member) or name == "__getattr__":
            return result
        return frozenset(replace(each, is_partial=True) for each in functions)

    # Shared objects

    def of_shared(self, owner: Reference, name: str) -> References:
        value, program, itself = owner.value, self._program, frozenset([owner])
        if owner.depth:  # Such as a named tuple's field.
            is_method = hasattr(list, name) or hasattr(dict, name)
            return itself if is_method else elements(itself, None if name == ANY_FIELD else name)
        if isinstance(value, Unimported):
            return unimported(f"{value}.{name}")
        if owner.is_table:
            return self._of_table(owner, name)
        if owner.kind is Kind.CONTAINER:
            is_method = owner.is_part or callable(getattr(value, name, None))
            if is_method and name not in libraries.READING_METHODS and _is_mutator(owner, name):
                program.note_writes(itself)
            return itself if is_method else elements(itself)
        if owner.kind is Kind.LOGGER:
            if name not in _LOGGING:
                program.note_writes(itself)
            return NOTHING
        if owner.kind is Kind.SPACE and name in ("sample", "np_random"):
            program.note_writes(itself)
        if owner.kind in (Kind.IMMUTABLE, Kind.SLICE, Kind.OPAQUE) or isinstance(value, Function):
            return NOTHING
        if owner.kind is Kind.MODULE and libraries.is_library(value.__name__):
            return self._of_library(value, name)
        if name == "__dict__":
            return frozenset([replace(owner, kind=Kind.CONTAINER, is_part=True)])
        if name == ANY_FIELD:
            namespace = getattr(value, "__dict__", {})
            public = [held for key, held in namespace.items() if not key.startswith("__")]
            return union(refer(each, owner.name) for each in public)
        return self._stored(owner, name)

    def _stored(self, owner: Reference, name: str) -> References:
        """Of a module, a class, a function or a record, without running its code."""
        value, shown = owner.value, f"{owner.name}.{name}"
        if name == "__class__":
            return refer(type(value), type(value).__name__)
        keys = [key for key in dir(value) if source.unmangled(key) == name] if "__" in name else []
        found = inspect.getattr_static(value, keys[0] if keys else name, _MISSING)
        if found is _MISSING and owner.kind is Kind.MODULE:
            if hook := refer(vars(value).get("__getattr__"), shown):
                return self._calls.call(hook, Arguments())
            return self.module(f"{value.__name__}.{name}") if "__path__" in vars(value) else NOTHING
        if found is _MISSING:
            return elements(frozenset([owner]), name)  # Such as a dict whose keys are attributes.
        is_in_class = owner.kind is Kind.CLASS or name not in getattr(value, "__dict__", ())
        if owner.kind is Kind.MODULE or not is_in_class:
            return refer(found, shown)
        functions = list(functions_in(found))
        is_of_metaclass = found is vars(type).get(name, _MISSING)  # Such as __name__.
        is_bound = isinstance(found, (classmethod, types.ClassMethodDescriptorType))
        is_bound |= is_descriptor(found) or is_of_metaclass
        if owner.kind is Kind.CLASS and not is_bound:
            return union(refer(each, shown) for each in functions or [found])
        if functions and not all(libraries.is_library(module_of(each)) for each in functions):
            cls = value if owner.kind is Kind.CLASS else type(value)
            return self._member(cls, found, frozenset([owner]), name)
        if isinstance(value, (dict, list, set)) and callable(found):
            return self.of_shared(replace(owner, kind=Kind.CONTAINER), name)
        # A slot, a named tuple's field, or a library's own method or property.
        return NOTHING if name == "np_random" else refer(getattr(value, name, None), shown)

    def _of_library(self, module: types.ModuleType, name: str) -> References:
        dotted = f"{module.__name__}.{name}"
        found = vars(module).get(name, _MISSING)
        if found is _MISSING or dotted in ("sys.stdout", "sys.stderr", "sys.float_info"):
            return unimported(dotted)
        references = refer(found, dotted)
        if of_kind(references, Kind.FUNCTION) and libraries.is_library(module_of(found) or dotted):
            self._program.note_library(dotted)
        elif dotted == "sys.modules" or of_kind(references, Kind.OPAQUE):
            self._program.note_library(dotted)
            return NOTHING  # One of a safe library's own objects.
        return references

    def _of_table(self, owner: Reference, name: str) -> References:
        if name in libraries.ARRAY_WRITES:
            self._program.note_writes(frozenset([owner]))
        if name in libraries.SAME_RANK:
            return frozenset([owner.part(owner.rank)])
        if owner.kind is Kind.ARRAY:
            holds_objects = owner.value.dtype.hasobject and name not in ("shape", "size", "ndim")
            is_view = name in libraries.ARRAY_VIEWS or holds_objects
            return frozenset([owner.part()]) if is_view else NOTHING
        if owner.rank is not None and not hasattr(type(owner.value), name):  # A column.
            is_method = hasattr(np.ndarray, name) or name not in getattr(owner.value, "columns", ())
            if not is_method:
                return elements(frozenset([owner]))
        return NOTHING if name in libraries.FRAME_COPIES else frozenset([owner.part()])


def are_namespaces(owners: References) -> bool:
    kinds = (Kind.MODULE, Kind.CLASS)
    return bool(owners) and all(each.kind in kinds and not each.depth for each in owners)


def instances_of(owners: References, cls: type) -> References:
    """The env's own containers count too, if the class is a container."""
    is_container = issubclass(cls, (dict, list, set, tuple))
    return frozenset(
        e for e in owners if (is_container if e.depth else cls in type(e.value).__mro__)
    )


def _is_mutator(owner: Reference, name: str) -> bool:
    """The type of a part is not known, so its attribute may be a field."""
    return not owner.is_part or any(hasattr(cls, name) for cls in (list, dict, set, np.ndarray))
