"""What a call may do and give: of a function, a method or a class."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import sys
import types
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from fastenv._common.global_streams import NUMPY_GENERATOR, PYTHON_GENERATOR
from fastenv._isolation import libraries
from fastenv._isolation.attributes import Attributes, are_namespaces, instances_of
from fastenv._isolation.library_calls import LibraryCalls, functions_among
from fastenv._isolation.program import Arguments, Function, Program, functions_in
from fastenv._isolation.references import (
    NOTHING,
    Kind,
    Reference,
    References,
    Unimported,
    contents,
    copied,
    elements,
    inside,
    module_of,
    refer,
    union,
)


class Calls:
    """A call only passes its arguments in. The function is read in the next pass over all."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.attributes = Attributes(self)
        self.library = LibraryCalls(self)
        self._entered: set[Reference] = set()

    def used(self, references: References) -> References:
        """Notes what follows from merely naming these objects."""
        program = self.program
        program.count_work(1 + len(references))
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
                for cls in type(value).__mro__[:-1]:
                    program.grow(program.records, cls.__name__, frozenset([each]))
            elif isinstance(value, Unimported):
                program.note_library(value)
            elif each.kind is Kind.MODULE and libraries.library_of(value.__name__) == "random":
                program.findings.draws = True
        return references

    # Methods

    def method(
        self, owners: References, name: str, arguments: Arguments, key: Any = None
    ) -> References:
        """``key`` is the constant that a method such as ``get`` looks up."""
        if are_namespaces(owners):
            return self.call(self.attributes.get(owners, name), arguments)
        shared = frozenset(each for each in owners if not each.depth)
        found = union(self.attributes.of_shared(each, name) for each in shared)
        found = self.used(found | self.attributes.of_own(owners, name))
        views = frozenset(each for each in found if each.is_table)
        own = frozenset(each for each in found - views if not each.depth)
        result = views | self.call(own, arguments, is_method=True)
        # The owner may always be a library's object too, such as a list or a generator.
        result |= self.library.method(owners, name, arguments, key)
        if not functions_among(own) or name == "__init__":
            result |= self.library.unknown_method(owners, name, arguments)
        return self.used(result)

    def special_method(self, name: str, owners: References, *given: References) -> References:
        """As an operator calls it."""
        result = NOTHING
        for cls, member in list(self.program.members.get(name, ())):
            functions = union(refer(each, name) for each in functions_in(member))
            arguments = Arguments((instances_of(owners, cls), *given))
            result |= self.call(functions, arguments, is_method=True)
        return result

    # Functions

    def call(
        self, targets: References, arguments: Arguments, is_method: bool = False
    ) -> References:
        if not targets and not is_method:  # One of the env's own objects, such as an itemgetter.
            result = self.call(self.attributes.of_own(NOTHING, "__call__"), arguments, True)
            return result | {e for e in elements(arguments.everything) if not e.is_table}
        callable_ones = (each for each in self.used(targets) if not each.depth)
        return self.used(union(self._call_one(each, arguments) for each in callable_ones))

    def call_once(self, targets: References, arguments: Arguments) -> References:
        """Leaves out those whose call this one is part of, which would never end."""
        fresh = targets - self._entered
        self._entered |= fresh
        try:
            return self.call(fresh, arguments, is_method=True)
        finally:
            self._entered -= fresh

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
            return self.library.function(value, None, arguments)
        if target.kind is Kind.RECORD:  # One that is not callable stands for a weak reference.
            method = self.attributes.of_shared(target, "__call__") if callable(value) else None
            return frozenset([target]) if method is None else self.call_once(method, arguments)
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
            return self.library.method(NOTHING, value.__name__, arguments)
        if owner is not None and not isinstance(owner, types.ModuleType):
            return self._call_bound(target, owner, arguments)
        if _is_read(value):
            function = program.function_for(value)
            return program.bind(function, arguments) if function else NOTHING
        if hasattr(value, "__objclass__"):  # As in dict.update(table).
            first, *rest = arguments.positional or [arguments.loose]
            given = arguments._replace(positional=tuple(rest))
            self.attributes.get(first, value.__name__)
            return self.library.method(first, value.__name__, given)
        module = module_of(value) or target.name.rpartition(".")[0]
        return self.library.function(f"{module}.{value.__name__}", value, arguments)

    def _call_bound(self, target: Reference, owner: Any, arguments: Arguments) -> References:
        name = target.value.__name__
        owners = self.used(refer(owner, target.name.rpartition(".")[0] or target.name))
        if _is_read(function := getattr(target.value, "__func__", None)):
            return self.call(refer(function, target.name), arguments.after(owners))
        if isinstance(owner, EnvSpec):
            return self.library.unknown_method(owners, name, arguments)
        if name == "__subclasses__":
            return inside(contents(owner.__subclasses__(), target.name))
        if isinstance(owner, (type, np.ufunc)):
            return self.library.function(f"{module_of(owner)}.{name}", target.value, arguments)
        if isinstance(owner, (dict, list, set)):
            owners = frozenset(replace(each, kind=Kind.CONTAINER) for each in owners)
        is_record = any(each.kind in (Kind.RECORD, Kind.SPACE) for each in owners)
        if name == "sample" and is_record:
            self.program.note_writes(owners)
        found = NOTHING if is_record else union(self.attributes.of_shared(e, name) for e in owners)
        views = frozenset(each for each in found if each.is_table)
        return views | self.library.method(owners, name, arguments)

    # Classes

    def add_class(self, cls: type) -> None:
        """Also reads the user's replacements for functions that a known family's class calls."""
        self.program.add_class(cls)
        for module in dict.fromkeys(map(module_of, cls.__mro__)):
            if libraries.library_of(module) in libraries.FAMILIES and module in sys.modules:
                for name, value in list(vars(sys.modules[module]).items()):
                    is_code = isinstance(value, (types.FunctionType, type))
                    if is_code and libraries.is_users(module_of(value)):
                        self.call_once(refer(value, name), Arguments())

    def _construct(self, cls: type, arguments: Arguments) -> References:
        self.add_class(cls)
        result = self._initialise(cls, "__new__", arguments.after(refer(cls, cls.__name__)))
        self._initialise(cls, "__init__", arguments.after(NOTHING))
        if libraries.is_library(module := module_of(cls)):
            return self.library.function(f"{module}.{cls.__name__}", cls, arguments)
        if issubclass(cls, enum.Enum):
            return elements(refer(cls, cls.__name__))
        if dataclasses.is_dataclass(cls) or hasattr(cls, "_fields"):
            held = self._generated_fields(cls, arguments)
            self.attributes.update(held)
            self._initialise(cls, "__post_init__", Arguments((NOTHING,), loose=elements(held)))
            return result | (inside(elements(held)) if issubclass(cls, tuple) else NOTHING)
        if issubclass(cls, dict):
            return result | arguments.as_mapping()
        if issubclass(cls, (list, set)):
            return result | copied(arguments.everything)
        if issubclass(cls, BaseException):  # Whoever catches it has them.
            self.program.grow(self.program.fields, "args", inside(arguments.everything))
        return result

    def _initialise(self, cls: type, name: str, arguments: Arguments) -> References:
        members = [each for at, each in self.program.members.get(name, ()) if at in cls.__mro__]
        functions = union(refer(each, name) for member in members for each in functions_in(member))
        return self.call_once(functions, arguments)

    def _generated_fields(self, cls: type, arguments: Arguments) -> References:
        """What a new dataclass or named tuple holds, by the names of its fields."""
        parameters = inspect.signature(cls).parameters
        given = dict(zip(parameters, arguments.positional, strict=False))
        for name, values in arguments.keywords:
            given[name] = given.get(name, NOTHING) | values
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        defaults = {name: each.default for name, each in parameters.items()}
        held = union(inside(arguments.loose, label=name) for name in parameters)
        for each in fields:
            if each.default_factory is not dataclasses.MISSING:
                made = self.call(refer(each.default_factory, each.name), Arguments())
                held |= inside(made, label=each.name)
                defaults.pop(each.name, None)
        for name, default in defaults.items():
            if default is not inspect.Parameter.empty:
                held |= inside(refer(default, f"the default of {name}"), label=name)
        return held | union(inside(values, label=name) for name, values in given.items())


def _is_read(function: Any) -> bool:
    is_python = isinstance(function, types.FunctionType)
    return is_python and not libraries.is_library(module_of(function))
