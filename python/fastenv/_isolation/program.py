"""The functions and classes that an env can reach, and what has been found in them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastenv._common.introspection import members_of
from fastenv._isolation import libraries, source
from fastenv._isolation.references import (
    NOTHING,
    Kind,
    Reference,
    References,
    copied,
    elements,
    inside,
    is_python_class,
    kind_of,
    module_of,
    refer,
    union,
)

ANY_FIELD = "*"  # For attributes whose names are computed.
ANY_CONTAINER = "[*]"  # For what is stored in a container that may go by any name.

_MAX_FUNCTIONS = 1500
# A count and not a time, so that the result is the same on every machine. It takes a few seconds.
_MAX_WORK = 1_000_000
_ACCESSORS = ("__get__", "__set__")
# What a batch, or a library's base class, calls at every step or reset.
_CORE_METHODS = frozenset({"reset", "step", "observation", "reward", "action", "act"})


@dataclass
class Findings:
    """With no ``reasons``, the env keeps to itself."""

    reasons: list[str] = field(default_factory=list)
    draws: bool = False  # Whether it may use a global random generator.
    is_complete: bool = True  # False if some of its code could not be followed.
    written: list[Any] = field(default_factory=list)  # Shared objects that it may change.
    assigned: list[tuple[Any, str]] = field(default_factory=list)  # By module, class or cell.


class Stop(Exception):
    """One doubt decides the placement."""


class Arguments(NamedTuple):
    """``loose`` may reach any parameter."""

    positional: tuple[References, ...] = ()
    keywords: tuple[tuple[str, References], ...] = ()
    loose: References = NOTHING

    @property
    def everything(self) -> References:
        return union([*self.positional, *(value for _, value in self.keywords), self.loose])

    def as_mapping(self) -> References:
        """What ``dict`` of these would hold. A positional one is a mapping, or a list of pairs."""
        given = union(self.positional)
        pairs = elements(frozenset(e for e in given if e.depth or not isinstance(e.value, dict)))
        named = union(inside(values, label=name) for name, values in self.keywords)
        return copied(given) | inside(elements(pairs) | self.loose) | named

    def after(self, first: References) -> Arguments:
        return self._replace(positional=(first, *self.positional))


@dataclass(eq=False)
class Function:
    """One for each piece of code, whoever calls it."""

    node: source.FunctionNode
    name: str
    filename: str
    namespace: dict[str, Any]
    parent: Function | None = None
    is_optional: bool = False  # No step or reset reaches it.
    has_inner_functions: bool = False
    parameters: dict[str, References] = field(default_factory=dict)
    variables: dict[str, References] = field(default_factory=dict)  # All that each ever holds.
    closure: dict[str, References] = field(default_factory=dict)
    cells: dict[str, types.CellType] = field(default_factory=dict)
    results: dict[str, References] = field(default_factory=dict)

    @property
    def returned(self) -> References:
        return self.results.get("return", NOTHING)


class Program:
    """The state of one inspection. Its tables only grow, and it ends when none does."""

    def __init__(self, *, is_exhaustive: bool, render_mode: str | None) -> None:
        self.findings = Findings()
        self.render_mode = render_mode
        self.functions: dict[object, Function] = {}
        self.classes: dict[type, None] = {}
        # By name alone, as the class of an env's own object is not known.
        self.fields: dict[str, References] = {}
        self.array_fields: set[str] = set()  # To store in these copies the numbers.
        self.alias_fields: set[str] = set()  # Their containers may go by other names too.
        self.records: dict[str, References] = {}  # Shared instances, by their class's name.
        self.outputs: dict[str, References] = {}  # What `step` and `reset` may return.
        self.keywords: dict[str, References] = {}  # Given to `gymnasium.make` and the like.
        self.library_names: set[str] = set()  # The attributes that unread methods use.
        self.members: dict[str, list[tuple[type, Any]]] = defaultdict(list)
        self.imports: dict[str, None] = {}  # Of modules that are not loaded yet.
        self.has_changed = False
        self.is_optional = False
        self.place = "the factory"
        self._is_exhaustive = is_exhaustive
        self._work = 0

    def doubt(self, what: str) -> None:
        if (reason := f"{self.place} {what}") not in self.findings.reasons:
            self.findings.reasons.append(reason)
        if not self._is_exhaustive:
            raise Stop

    def count_work(self, amount: int) -> None:
        self._work += amount
        if self._work > _MAX_WORK or len(self.functions) > _MAX_FUNCTIONS:
            self.findings.is_complete = False
            self.doubt("reaches too much code to check")
            raise Stop

    def note_writes(self, targets: References, attribute: str | None = None) -> None:
        for each in targets:
            is_immutable = each.kind is Kind.IMMUTABLE or isinstance(each.value, Function)
            if each.depth or is_immutable or not (each.is_data or attribute):
                continue
            if attribute is not None and not each.is_part:
                self.note_assignment(each.value, attribute, f"{each.name}.{attribute}")
                continue
            if not any(each.value is known for known in self.findings.written):
                self.findings.written.append(each.value)
            if not each.is_rest:  # Its samples show whether the code can change it.
                self.doubt(f"changes {each.name}, which the envs of a process would share")

    def note_assignment(self, holder: Any, name: str, shown: str) -> None:
        if not any(holder is known and name == own for known, own in self.findings.assigned):
            self.findings.assigned.append((holder, name))
        self.doubt(f"sets {shown}, which the envs of a process would share")

    @property
    def is_in_unused_rendering(self) -> bool:
        return self.is_optional and "render" in self.place.split()[0]

    def note_library(self, name: str) -> None:
        self.findings.draws |= libraries.draws(name)
        is_excused = self.is_optional and libraries.library_of(name) in libraries.PLOTTING
        is_excused |= self.is_in_unused_rendering and libraries.is_interactive(name)
        if not (is_excused or libraries.is_safe(name)):
            self.doubt(f"uses {name}, which may wait or keep state in its process")

    def grow(self, table: dict[str, References], name: str, values: References) -> None:
        if not values <= table.get(name, NOTHING):
            table[name] = table.get(name, NOTHING) | values
            self.has_changed = True

    # Functions

    def function_for(self, value: types.FunctionType) -> Function | None:
        key = value.__code__, id(value.__globals__)
        if (function := self.functions.get(key)) is None:
            if (node := source.node_of(value)) is None:
                self.findings.is_complete = False
                self.doubt(f"runs {value.__qualname__}, whose source cannot be read")
                return None
            function = Function(
                node, value.__qualname__, value.__code__.co_filename, value.__globals__
            )
            self.add_function(key, function)
        if function.is_optional and not self.is_optional:
            function.is_optional, self.has_changed = False, True
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            function.cells[name] = cell
            with contextlib.suppress(ValueError):  # It is empty.
                self.grow(function.closure, name, refer(cell.cell_contents, name))
        names = value.__code__.co_varnames[: value.__code__.co_argcount]
        defaults = zip(reversed(names), reversed(value.__defaults__ or ()), strict=False)
        for name, default in (*defaults, *(value.__kwdefaults__ or {}).items()):
            self.grow(function.parameters, name, refer(default, f"the default of {name}="))
        return function

    def add_function(self, key: object, function: Function) -> None:
        function.is_optional = self.is_optional
        self.functions[key] = function
        self.count_work(0)
        self.array_fields |= {name for name in source.number_arrays(function.node) if "." in name}
        self.has_changed = True

    def bind(self, function: Function, arguments: Arguments) -> References:
        """Passes the arguments in, and gives what the function may return."""
        spec = function.node.args
        ordered = [each.arg for each in (*spec.posonlyargs, *spec.args)]
        named = ordered + [each.arg for each in spec.kwonlyargs]
        grow = functools.partial(self.grow, function.parameters)
        for name, values in zip(ordered, arguments.positional, strict=False):
            grow(name, values)
        for name in named[min(len(arguments.positional), len(ordered)) :]:
            grow(name, arguments.loose)
        if spec.vararg:
            rest = union(arguments.positional[len(ordered) :]) | arguments.loose
            grow(spec.vararg.arg, inside(rest))
        for name, values in (*arguments.keywords, ("", arguments.loose)):
            if name in named:
                grow(name, values)
            elif spec.kwarg:
                grow(spec.kwarg.arg, inside(values, label=name or None))
        return function.returned

    # Classes

    def add_class(self, cls: type) -> None:
        if cls in self.classes:
            return
        self.classes[cls] = None
        self.has_changed = True
        module = module_of(cls)
        is_library = libraries.is_library(module)
        for base in cls.__bases__:
            if not is_library or libraries.library_of(module_of(base)) in libraries.FAMILIES:
                self.add_class(base)
        if is_library or not is_python_class(cls):
            self.note_library(f"{module}.{cls.__name__}")
        if not is_library and not libraries.is_library(module_of(type(cls))):
            self.doubt(f"uses {cls.__name__}, whose metaclass may keep state")
        if is_library and libraries.library_of(module) not in libraries.FAMILIES:
            return
        for name, member in members_of(cls).items():
            functions = list(functions_in(member))
            for each in functions if is_library else ():
                self.library_names.update(getattr(getattr(each, "__code__", None), "co_names", ()))
            is_special = name.startswith("__") and name.endswith("__")
            if (functions and not all(_is_given(each, cls) for each in functions)) or (
                not functions and not is_special and not _is_machinery(name, member)
            ):
                self.members[source.unmangled(name)].append((cls, member))

    def methods(self) -> Iterator[tuple[str, type, Any, bool]]:
        """Any of them may be called. The last value is whether steps and resets do without it."""
        for name, members in list(self.members.items()):
            is_core = name in _CORE_METHODS or name.startswith("__")
            is_core |= name == "render" and self.render_mode is not None
            for cls, member in members:
                if any(functions_in(member)):
                    yield name, cls, member, not is_core

    def reference_to(self, function: Function) -> References:
        return frozenset([Reference(id(function), function, Kind.FUNCTION, function.name)])


def functions_in(member: Any) -> Iterator[Callable[..., Any]]:
    """The code behind a method, a property or the like."""
    if isinstance(member, types.FunctionType):
        yield member
    elif isinstance(member, (staticmethod, classmethod)):
        yield member.__func__
    elif isinstance(member, property):
        yield from (each for each in (member.fget, member.fset, member.fdel) if each is not None)
    elif isinstance(member, (functools.cached_property, functools.partialmethod)):
        yield member.func
    elif is_descriptor(member):
        yield from (getattr(member, name) for name in _ACCESSORS if hasattr(type(member), name))


def is_descriptor(member: Any) -> bool:
    """Whether it is one of the user's own."""
    return any(hasattr(type(member), name) for name in _ACCESSORS) and (
        kind_of(member) is Kind.RECORD
    )


def _is_given(function: Any, cls: type) -> bool:
    """Whether a library wrote it: an unpatched method, or one that ``dataclass`` generated."""
    if not isinstance(function, types.FunctionType):
        return libraries.is_library(module_of(function)) and libraries.is_library(module_of(cls))
    if hasattr(function, "__wrapped__"):
        return libraries.is_library(module_of(function)) and _is_given(function.__wrapped__, cls)
    if function.__code__.co_filename.startswith("<attrs"):  # Its others may run the user's code.
        return function.__name__ == "__repr__"
    is_record = dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")
    is_generated = is_record and function.__code__.co_filename == "<string>"
    return is_generated or libraries.is_library(module_of(function))


def _is_machinery(name: str, member: Any) -> bool:
    is_native = module_of(type(member)) in ("builtins", "_collections", "collections")
    is_slot = is_native and hasattr(type(member), "__get__") and kind_of(member) is Kind.OPAQUE
    return is_slot or name == "_abc_impl" or (name.startswith("_") and name.endswith("_"))
