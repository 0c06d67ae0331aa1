"""Following attributes and calls."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import types
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from fastenv._common.global_streams import NUMPY_GENERATOR, PYTHON_GENERATOR
from fastenv._isolation import libraries, source
from fastenv._isolation.program import ANY_FIELD, Arguments, Function, Program, functions_in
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
    refer,
    union,
)

_MISSING = object()
_LOGGING = frozenset({"debug", "info", "warning", "error", "exception", "log", "isEnabledFor"})
_MAX_ESCAPES = 2000


class Calls:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._escaping: set[Reference] = set()

    def used(self, references: References) -> References:
        """Notes what follows from merely naming these objects."""
        program = self.program
        for each in references:
            value = each.value
            if each.depth or each.is_part or isinstance(value, Function):
                continue
            if each.kind is Kind.OPAQUE:
                program.note_writes(frozenset([each]))
            elif each.kind is Kind.CLASS:
                program.add_class(value)
            elif each.kind in (Kind.RECORD, Kind.SPACE):
                program.add_class(type(value))
            elif isinstance(value, Unimported):
                program.note_library(value)
            elif each.kind is Kind.MODULE and libraries.package_of(value.__name__) == "random":
                program.findings.draws = True
        return references

    def module(self, name: str) -> References:
        if (module := sys.modules.get(name)) is not None:
            return refer(module, name)
        if libraries.is_library(name):
            return _unimported(name)
        self.program.imports[name] = None
        return NOTHING

    # Attributes

    def attribute(self, owners: References, name: str) -> References:
        found = union(self._shared_attribute(each, name) for each in owners)
        if not _are_namespaces(owners):
            found |= self._own_attribute(owners, name)
        return self.used(found)

    def _own_attribute(self, owners: References, name: str) -> References:
        program, fields = self.program, self.program.fields
        if name == "__class__":
            return self.user_classes()
        if name == "__dict__":
            return inside(union(fields.values()))
        names = list(program.members) if name == ANY_FIELD else [name, "__getattr__"]
        found = union(fields.values()) if name == ANY_FIELD else fields.get(name, NOTHING)
        for each in names:
            for cls, member in program.members.get(each, ()):
                found |= self._member(cls, member, _instances(owners, cls), each)
        return found | fields.get(ANY_FIELD, NOTHING)

    def user_classes(self) -> References:
        classes = [cls for cls in self.program.classes if not libraries.is_library(module_of(cls))]
        return union(refer(cls, cls.__name__) for cls in classes) or refer(gym.Env, "its class")

    def _member(self, cls: type, member: Any, instances: References, name: str) -> References:
        """The value of a class's attribute, as its instances see it."""
        functions = union(refer(each, name) for each in functions_in(member))
        if not functions:
            return refer(member, f"{cls.__name__}.{name}")
        if isinstance(member, staticmethod):
            return functions
        first = refer(cls, cls.__name__) if isinstance(member, classmethod) else instances
        if isinstance(member, functools.cached_property):
            self.program.note_writes(instances, name)
        result = self.call(functions, Arguments((first,)))
        is_computed = isinstance(member, (property, functools.cached_property))
        return result if is_computed or name == "__getattr__" else _as_partial(functions)

    def _shared_attribute(self, owner: Reference, name: str) -> References:
        value, program, itself = owner.value, self.program, frozenset([owner])
        if owner.depth:
            return (
                elements(itself) if not hasattr(list, name) and not hasattr(dict, name) else itself
            )
        if isinstance(value, Unimported):
            return _unimported(f"{value}.{name}")
        if owner.kind in (Kind.ARRAY, Kind.FRAME):
            return self._array_attribute(owner, name)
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
        if owner.kind in (Kind.IMMUTABLE, Kind.OPAQUE) or isinstance(value, Function):
            return NOTHING
        if owner.kind is Kind.MODULE and libraries.is_library(value.__name__):
            return self._library_attribute(value, name)
        if name in (ANY_FIELD, "__dict__"):
            namespace = getattr(value, "__dict__", {})
            public = [held for key, held in namespace.items() if not key.startswith("__")]
            whole = frozenset([replace(owner, kind=Kind.CONTAINER, is_part=True)])
            return whole if name == "__dict__" else contents(public, owner.name)
        return self._stored_attribute(owner, name)

    def _stored_attribute(self, owner: Reference, name: str) -> References:
        value, shown = owner.value, f"{owner.name}.{name}"
        if name == "__class__":
            return refer(type(value), type(value).__name__)
        stored = (
            [key for key in dir(value) if source.unmangled(key) == name] if "__" in name else []
        )
        found = inspect.getattr_static(value, stored[0] if stored else name, _MISSING)
        if found is _MISSING:
            if owner.kind is Kind.MODULE:
                return (
                    self.module(f"{value.__name__}.{name}")
                    if hasattr(value, "__path__")
                    else NOTHING
                )
            return elements(frozenset([owner]))  # Such as a dict whose keys are attributes.
        is_in_class = owner.kind is Kind.CLASS or name not in getattr(value, "__dict__", ())
        if owner.kind is Kind.MODULE or not is_in_class:
            return refer(found, shown)
        functions = list(functions_in(found))
        if owner.kind is Kind.CLASS and not isinstance(found, classmethod):
            return union(refer(each, shown) for each in functions or [found])
        if functions and not all(libraries.is_library(module_of(each)) for each in functions):
            cls = value if owner.kind is Kind.CLASS else type(value)
            return self._member(cls, found, frozenset([owner]), name)
        if isinstance(value, (dict, list, set)) and callable(found):
            return self._shared_attribute(replace(owner, kind=Kind.CONTAINER), name)
        # A slot, a named tuple's field, or a library's own method or property.
        return NOTHING if name == "np_random" else refer(getattr(value, name, None), shown)

    def _library_attribute(self, module: types.ModuleType, name: str) -> References:
        dotted = f"{module.__name__}.{name}"
        found = vars(module).get(name, _MISSING)
        if found is _MISSING or dotted in ("sys.stdout", "sys.stderr", "sys.float_info"):
            return _unimported(dotted)
        references = refer(found, dotted)
        is_code = any(each.kind is Kind.FUNCTION for each in references)
        if is_code and libraries.is_library(module_of(found) or dotted):
            self.program.note_library(dotted)
        elif dotted == "sys.modules" or any(each.kind is Kind.OPAQUE for each in references):
            self.program.note_library(dotted)
            return NOTHING  # One of a safe library's own objects, such as scipy.stats.norm.
        return references

    def _array_attribute(self, owner: Reference, name: str) -> References:
        if name in libraries.ARRAY_WRITES:
            self.program.note_writes(frozenset([owner]))
        if owner.kind is Kind.FRAME:
            return NOTHING if name in libraries.FRAME_COPIES else frozenset([owner.part()])
        holds_objects = owner.value.dtype.hasobject and name not in ("shape", "size", "ndim")
        is_view = name in libraries.ARRAY_VIEWS or holds_objects
        return frozenset([owner.part()]) if is_view else NOTHING

    # Calls

    def method(self, owners: References, name: str, arguments: Arguments) -> References:
        program, keywords = self.program, dict(arguments.keywords)
        program.findings.draws |= name == "sample" and "pandas" in sys.modules
        shared = frozenset(each for each in owners if not each.depth)
        if _are_namespaces(owners):
            return self.call(self.attribute(owners, name), arguments)
        self._note_written_arguments(name, arguments)
        if "inplace" in keywords:
            program.note_writes(shared)
        found = (
            self.attribute(shared, name) if shared else self.used(self._own_attribute(shared, name))
        )
        views = frozenset(each for each in found if each.kind in (Kind.ARRAY, Kind.FRAME))
        result = views | self.call(found - views, arguments, is_method=True)
        if "copy" in keywords or "deep" in keywords:
            result |= frozenset(
                each.part() for each in shared if each.kind in (Kind.ARRAY, Kind.FRAME)
            )
        containers = frozenset(filter(_is_container, owners))
        held = elements(containers)
        if name == "items":
            result |= inside(held, 2)
        elif name in ("values", "keys", "copy", "union", "intersection", "difference"):
            result |= inside(held)
        elif name not in ("index", "count"):
            result |= held
        given = arguments.everything
        if name in ("get", "pop", "setdefault"):
            result |= union(arguments.positional[1:])
        elif name in ("choice", "choices", "sample", "permutation"):
            picked = frozenset(each for each in elements(given) if not each.is_part)
            result |= picked | inside(picked)
        elif name in ("get_wrapper_attr", "__getattribute__"):
            result |= self._own_attribute(NOTHING, ANY_FIELD)
        elif name in ("set_wrapper_attr", "__setattr__"):
            program.grow(program.fields, ANY_FIELD, given)
        if not found or name == "__init__":  # A library's method, which may call what it is given.
            result |= self._escape(_functions_among(given), Arguments(loose=held))
        return self.used(result)

    def call(
        self, targets: References, arguments: Arguments, is_method: bool = False
    ) -> References:
        if not targets and not is_method:
            members = self._own_attribute(NOTHING, "__call__")
            return self.call(members, arguments, is_method=True)
        callable_ones = (each for each in self.used(targets) if not each.depth)
        return self.used(union(self._call_one(each, arguments) for each in callable_ones))

    def _call_one(self, target: Reference, arguments: Arguments) -> References:
        value, program = target.value, self.program
        if target.is_partial:
            # Usually a method. Any other gets each argument in every later parameter too.
            arguments = arguments.after(NOTHING)
            if target.is_part:
                arguments = arguments._replace(loose=arguments.loose | union(arguments.positional))
        if isinstance(value, Function):
            return program.bind(value, arguments)
        if isinstance(value, Unimported):
            return self._library_call(value, None, arguments)
        if target.kind is Kind.RECORD:
            return self.method(frozenset([target]), "__call__", arguments)
        if target.kind is Kind.CLASS:
            return self._construct(value, arguments)
        if target.kind is not Kind.FUNCTION:
            return NOTHING
        if isinstance(value, functools.partial):
            positional = [refer(each, "an argument of the factory") for each in value.args]
            keywords = [(key, refer(each, key)) for key, each in value.keywords.items()]
            whole = Arguments(
                (*positional, *arguments.positional),
                (*keywords, *arguments.keywords),
                arguments.loose,
            )
            return self.call(refer(value.func, target.name), whole)
        owner = getattr(value, "__self__", None)
        if owner is PYTHON_GENERATOR or owner is NUMPY_GENERATOR:
            program.findings.draws = True
            return self.method(NOTHING, value.__name__, arguments)
        if owner is not None and not isinstance(owner, types.ModuleType):
            return self._call_bound(target, owner, arguments)
        if isinstance(value, types.FunctionType) and not libraries.is_library(module_of(value)):
            function = program.function_for(value)
            return program.bind(function, arguments) if function else NOTHING
        if hasattr(value, "__objclass__") and arguments.positional:  # As in dict.update(table).
            first, *rest = arguments.positional
            return self.method(first, value.__name__, arguments._replace(positional=tuple(rest)))
        module = module_of(value) or target.name.rpartition(".")[0]
        return self._library_call(f"{module}.{value.__name__}", value, arguments)

    def _call_bound(self, target: Reference, owner: Any, arguments: Arguments) -> References:
        value = target.value
        owners = self.used(refer(owner, target.name.rpartition(".")[0] or target.name))
        function = getattr(value, "__func__", None)
        if isinstance(function, types.FunctionType) and not libraries.is_library(
            module_of(function)
        ):
            return self.call(refer(function, target.name), arguments.after(owners))
        if isinstance(owner, (type, np.ufunc)):
            return self._library_call(f"{module_of(owner)}.{value.__name__}", value, arguments)
        is_data = any(each.kind not in (Kind.RECORD, Kind.SPACE) for each in owners)
        if is_data or isinstance(owner, (dict, list, set)):
            containers = frozenset(
                replace(each, kind=Kind.CONTAINER) if each.kind is Kind.RECORD else each
                for each in owners
            )
            return self.method(containers, value.__name__, arguments)
        if value.__name__ == "sample":
            self.program.note_writes(owners)
        return NOTHING

    def _construct(self, cls: type, arguments: Arguments) -> References:
        program, module = self.program, module_of(cls)
        for base in cls.__mro__:
            self._read_patches(base)
        for name, first in (("__new__", refer(cls, cls.__name__)), ("__init__", NOTHING)):
            for owner, member in list(program.members.get(name, ())):
                if owner in cls.__mro__:
                    functions = union(refer(each, name) for each in functions_in(member))
                    self.call(functions, arguments.after(first))
        if libraries.is_library(module):
            return self._library_call(f"{module}.{cls.__name__}", cls, arguments)
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        names = [each.name for each in fields] or list(getattr(cls, "_fields", ()))
        given = dict(zip(names, arguments.positional, strict=False)) | dict(arguments.keywords)
        for name in names:
            program.grow(program.fields, name, given.get(name, NOTHING) | arguments.loose)
        for each in fields:
            if each.default_factory is not dataclasses.MISSING:
                made = self.call(refer(each.default_factory, each.name), Arguments())
                program.grow(program.fields, each.name, made)
        if issubclass(cls, (dict, list, set)):
            return inside(elements(arguments.everything))
        return NOTHING

    def add_instance_of(self, cls: type) -> None:
        """For an object that the env holds, however it came to be built."""
        self.program.add_class(cls)
        for base in cls.__mro__:
            self._read_patches(base)

    def _read_patches(self, cls: type) -> None:
        """The user may have replaced a function that a known family's class calls."""
        if libraries.package_of(module_of(cls)) in libraries.FAMILIES:
            for name, value in list(
                getattr(sys.modules.get(module_of(cls)), "__dict__", {}).items()
            ):
                is_code = isinstance(value, (types.FunctionType, type))
                if is_code and not libraries.is_library(module_of(value)) and _is_script(value):
                    self._escape(refer(value, name), Arguments())

    # Libraries

    def _note_written_arguments(self, name: str, arguments: Arguments, inputs: int = 99) -> None:
        keywords = dict(arguments.keywords)
        written = union(arguments.positional[libraries.INPUT_COUNTS.get(name, inputs) :])
        written |= keywords.get("out", NOTHING) | keywords.get("dst", NOTHING)
        is_in_place = (name == "nan_to_num" and "copy" in keywords) or any(
            key.startswith("overwrite") for key in keywords
        )
        if name in libraries.WRITES_ARGUMENT or is_in_place:
            written |= union(arguments.positional[:1]) | arguments.loose
        self.program.note_writes(written)

    def _library_call(self, dotted: str, value: Any, arguments: Arguments) -> References:
        program, given = self.program, arguments.everything
        package, name = libraries.package_of(dotted), dotted.rpartition(".")[2]
        program.note_library(dotted)
        self._note_written_arguments(name, arguments, getattr(value, "nin", 99))
        if package in libraries.SIMULATORS:
            program.note_writes(
                frozenset(each for each in given if not isinstance(each.value, tuple))
            )
        if package in libraries.FAMILIES:
            return self._family_call(name, value, arguments)
        held = elements(given)
        called = self._escape(
            _functions_among(given | _closure_of(value)), Arguments(loose=_data(given | held))
        )
        if name in ("partial", "partialmethod"):
            return frozenset(
                replace(each, is_partial=True, is_part=True) for each in _functions_among(given)
            )
        if package in ("numpy", "scipy", "math", *libraries.SIMULATORS):
            is_view = name in libraries.ARRAY_VIEWS or "copy" in dict(arguments.keywords)
            arrays = (each for each in given if each.kind in (Kind.ARRAY, Kind.FRAME))
            objects = (
                frozenset(e for e in held if e.kind is Kind.RECORD) if name == "array" else NOTHING
            )
            return (frozenset(each.part() for each in arrays) if is_view else NOTHING) | inside(
                objects
            )
        if name in libraries.RETURNS_NEW:
            return NOTHING
        if name in libraries.SHALLOW_COPIES:
            named = union(values for _, values in arguments.keywords if name == "dict")
            copied = union(
                self._shared_attribute(e, ANY_FIELD) for e in given if e.kind is Kind.RECORD
            )
            program.grow(program.fields, ANY_FIELD, copied if name == "copy" else NOTHING)
            whole = frozenset(
                each for each in held if each.kind is not Kind.ARRAY or name != "copy"
            )
            return inside(whole | named)
        if name in libraries.PAIRINGS:
            return inside(held, 2)
        if name in libraries.PICKS:
            return held | (given if len(arguments.positional) > 1 else NOTHING)
        return called | inside(called) | given | held | inside(given | held)

    def _family_call(self, name: str, value: Any, arguments: Arguments) -> References:
        """Such a function may build or call whatever it is given, with whatever else it is."""
        if isinstance(value, type) and issubclass(value, gym.Space):
            return NOTHING
        pending = list(arguments.everything | _closure_of(value))
        targets: set[Reference] = set()
        keywords, seen, has_id = list(arguments.keywords), set(pending), False
        while pending:
            if len(seen) > _MAX_ESCAPES:
                self.program.doubt(f"gives {name} too many objects to check")
                break
            each = replace(pending.pop(), depth=0)
            held, inner = each.value, NOTHING
            if isinstance(held, (EnvSpec, WrapperSpec)) or each.kind is Kind.IMMUTABLE:
                has_id, inner = True, self._registered(held)
            elif each.kind in (Kind.FUNCTION, Kind.CLASS):
                targets.add(each)
            elif each.kind is Kind.CONTAINER and not each.is_part:
                inner = elements(frozenset([each]))
                if type(held) is dict and len(held) < 100:
                    keywords += [(k, refer(v, k)) for k, v in held.items() if isinstance(k, str)]
            elif each.kind is Kind.RECORD:
                inner = self._shared_attribute(each, ANY_FIELD) | elements(frozenset([each]))
                for method in ("__call__", "act", "reset"):
                    if hasattr(type(held), method):
                        self.method(self.used(frozenset([each])), method, Arguments())
            elif each.kind is Kind.OPAQUE:
                self.used(frozenset([each]))
            pending += inner - seen
            seen |= inner
        for key, values in (*keywords, (ANY_FIELD, _data(arguments.loose))):
            self.program.grow(self.program.keywords, key, values)
        if name in ("make", "_init") and not has_id and not targets:
            self.program.findings.is_complete = False
        self._escape(frozenset(targets), Arguments((), tuple(keywords), _data(arguments.loose)))
        return NOTHING

    def rebuild(self, spec: EnvSpec) -> None:
        """Reads what built an env whose id was computed, with any keyword that it may have got."""
        keywords = dict(self.program.keywords)
        loose = keywords.pop(ANY_FIELD, NOTHING)
        given = Arguments((refer(spec, spec.id),), tuple(keywords.items()), loose)
        self._family_call("make", None, given)

    def _registered(self, env: str | EnvSpec | WrapperSpec) -> References:
        """What an id or a spec builds. ``gymnasium.make`` copies the keywords in a spec."""
        spec: Any = env
        if isinstance(env, str):
            module, _, env_id = env.rpartition(":")
            if module and module not in sys.modules:
                self.program.imports[module] = None
            if (spec := gym.registry.get(env_id)) is None:
                self.program.findings.is_complete &= bool(self.program.imports)
                return NOTHING
        found = _functions_among(contents(spec.kwargs or {}, "a keyword"))
        found |= contents(getattr(spec, "additional_wrappers", ()), "a wrapper")
        if not isinstance(spec.entry_point, str):
            return found | refer(spec.entry_point, "the entry point")
        module, _, name = spec.entry_point.partition(":")
        if module in sys.modules:
            return found | refer(getattr(sys.modules[module], name, None), name)
        if libraries.is_library(module):  # Not loaded, and so not patched.
            self.program.note_library(f"{module}.{name}")
        self.program.imports[module] = None
        return found

    def _escape(self, functions: References, arguments: Arguments) -> References:
        """Calls what library code was given. The guard ends the cycles that this can make."""
        fresh = functions - self._escaping
        self._escaping |= fresh
        try:
            return self.call(fresh, arguments, is_method=True)
        finally:
            self._escaping -= fresh


def _unimported(name: str) -> References:
    return frozenset([Reference(hash(name), Unimported(name), Kind.MODULE, name)])


def _is_container(reference: Reference) -> bool:
    is_builtin = isinstance(reference.value, (dict, list, tuple, set))
    return bool(reference.depth) or is_builtin or reference.kind is Kind.CONTAINER


def _are_namespaces(owners: References) -> bool:
    kinds = (Kind.MODULE, Kind.CLASS)
    return bool(owners) and all(each.kind in kinds and not each.depth for each in owners)


def _instances(owners: References, cls: type) -> References:
    return frozenset(each for each in owners if not each.depth and cls in type(each.value).__mro__)


def _as_partial(functions: References) -> References:
    return frozenset(replace(each, is_partial=True) for each in functions)


def _functions_among(references: References) -> References:
    kinds = (Kind.FUNCTION, Kind.CLASS)
    return frozenset(replace(each, depth=0) for each in references if each.kind in kinds)


def _data(references: References) -> References:
    return frozenset(each for each in references if each.is_data)


def _closure_of(value: Any) -> References:
    if not isinstance(value, types.FunctionType):
        return NOTHING
    names = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    return union(refer(cell.cell_contents, name) for name, cell in names)


def _is_mutator(owner: Reference, name: str) -> bool:
    """The type of a part is not known, so its attribute may be a field."""
    return not owner.is_part or any(hasattr(cls, name) for cls in (list, dict, set, np.ndarray))


def _is_script(value: Any) -> bool:
    file = getattr(sys.modules.get(module_of(value)), "__file__", None) or ""
    return "-packages" not in file
