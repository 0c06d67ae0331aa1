"""What a library's functions and methods may do with their arguments. Their code is not read."""

from __future__ import annotations

import logging
import sys
import types
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from fastenv._common.introspection import closure_of
from fastenv._isolation import libraries
from fastenv._isolation.program import ANY_FIELD, Arguments
from fastenv._isolation.references import (
    NOTHING,
    Kind,
    Reference,
    References,
    contents,
    copied,
    elements,
    inside,
    of_kind,
    refer,
    union,
)

if TYPE_CHECKING:
    from fastenv._isolation.calls import Calls

_MAX_OBJECTS = 2000
_NO_OUTPUT = 99  # As a count of inputs.


class LibraryCalls:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._program = calls, calls.program

    def _note_outputs(self, name: str, arguments: Arguments, inputs: int) -> None:
        """``inputs`` counts the positional arguments that are not output arrays."""
        keywords = dict(arguments.keywords)
        written = union(arguments.positional[inputs:])
        written |= union(keywords.get(key, NOTHING) for key in libraries.OUTPUT_KEYWORDS)
        written |= elements(frozenset(each for each in written if each.depth))
        says_no_copy = "copy" in keywords or len(arguments.positional) > 1
        is_in_place = any(key.startswith("overwrite") for key in keywords)
        if (
            name in libraries.WRITES_ARGUMENT
            or is_in_place
            or (name == "nan_to_num" and says_no_copy)
        ):
            written |= union(arguments.positional[:1] or keywords.values()) | arguments.loose
        self._program.note_writes(written)

    # Methods

    def method(
        self, owners: References, name: str, arguments: Arguments, key: Any = None
    ) -> References:
        """Goes by the method's name, as the class of an env's own object is not known."""
        program, keywords, given = self._program, dict(arguments.keywords), arguments.everything
        program.findings.draws |= name == "rvs" or (name == "sample" and "pandas" in sys.modules)
        self._note_outputs(name, arguments, libraries.INPUT_COUNTS.get(name, _NO_OUTPUT) - 1)
        if "inplace" in keywords or name in ("__setattr__", "__delattr__"):
            program.note_writes(owners)
        containers = frozenset(filter(_is_container, owners))
        held = elements(containers, key)
        if name == "items":
            result = inside(held, 2)
        elif name in ("copy", "_replace", "_asdict"):
            result = copied(containers) | arguments._replace(positional=()).as_mapping()
        elif name in ("values", "keys", "union", "intersection", "difference", "__iter__"):
            result = inside(held)
        else:
            result = NOTHING if name in ("index", "count") else held
        if "copy" in keywords or "deep" in keywords:
            result |= {each.part() for each in owners if each.is_table}
        if name in ("get", "pop", "setdefault"):
            result |= union(arguments.positional[1:])
        elif name in ("choice", "choices", "sample", "permutation"):
            picked = frozenset(each for each in elements(given) if not each.is_part)
            result |= picked | inside(picked)
        elif name in ("get_wrapper_attr", "__getattribute__"):
            result |= self._calls.attributes.of_own(NOTHING, ANY_FIELD)
        elif name in ("set_wrapper_attr", "__setattr__"):
            program.grow(program.fields, ANY_FIELD, given)
        return result

    def unknown_method(self, owners: References, name: str, arguments: Arguments) -> References:
        """The user has written none of that name. It may call what it is given."""
        if name in ("tick", "tick_busy_loop") and arguments.positional:
            self._program.note_library("pygame.time.Clock.tick")
        if name == "make":  # Of an env's spec.
            return self.function("gymnasium.make", None, arguments.after(owners))
        passed = elements(frozenset(filter(_is_container, owners)))
        passed |= owners if name == "pipe" else NOTHING
        functions = functions_among(arguments.everything)
        result = self._calls.call_once(functions, Arguments(loose=passed))
        # The attribute may also hold one of the env's own callable objects.
        if name in self._program.fields:
            result |= self._calls.special_method("__call__", NOTHING, *arguments.positional)
        return result

    # Functions

    def function(self, dotted: str, value: Any, arguments: Arguments) -> References:
        """``value`` is None if its module is not loaded."""
        program, given = self._program, arguments.everything
        package, name = libraries.library_of(dotted), dotted.rpartition(".")[2]
        program.note_library(dotted)
        inputs = libraries.INPUT_COUNTS.get(name, getattr(value, "nin", _NO_OUTPUT))
        self._note_outputs(name, arguments, inputs)
        if package in libraries.SIMULATORS:
            program.note_writes(frozenset(e for e in given if not isinstance(e.value, tuple)))
        if package in libraries.FAMILIES:
            return self._family_function(name, value, arguments)
        held = elements(given)
        # A decorator's result keeps the user's functions in its closure, or in a registry.
        code = given | _closure_of(value) | contents(getattr(value, "registry", ()), name)
        called = self._calls.call_once(functions_among(code), Arguments(loose=_data(given | held)))
        if name in ("partial", "partialmethod"):
            functions = functions_among(given)
            return frozenset(replace(each, is_partial=True, is_part=True) for each in functions)
        if package in ("numpy", "pandas", "scipy", "math", "statistics", *libraries.SIMULATORS):
            return _array_result(dotted, arguments)
        if name == "getLogger":
            return refer(logging.root, "a logger")
        if name in libraries.RETURNS_NEW:
            return NOTHING
        if name in libraries.KEYED_COPIES:
            return self._keyed_copy(name, arguments)
        if name in libraries.SHALLOW_COPIES:
            return inside(held)
        if name == "sum":  # Of lists, it joins them.
            return copied(frozenset(each for each in held if not each.is_table))
        if name == "fromkeys":
            keys = of_kind(elements(union(arguments.positional[:1])), Kind.RECORD, Kind.CLASS)
            return inside(keys | union(arguments.positional[1:]))
        if name in libraries.PAIRINGS:
            return inside(held, 2)
        if name in libraries.PICKS:
            return held | (given if len(arguments.positional) > 1 else NOTHING)
        anything = called | given | held
        return anything | inside(anything) | (inside(held, 3) if name == "groupby" else NOTHING)

    def _keyed_copy(self, name: str, arguments: Arguments) -> References:
        if name in ("dict", "OrderedDict"):
            return arguments.as_mapping()
        attributes, first = self._calls.attributes, union(arguments.positional)
        for record in of_kind(first, Kind.RECORD):
            attributes.update(NOTHING if record.depth else attributes.as_mapping(record))
        attributes.update(arguments._replace(positional=()).as_mapping())
        return copied(frozenset(filter(_is_container, first)))

    # The known families of envs

    def _family_function(self, name: str, value: Any, arguments: Arguments) -> References:
        """Such a function may build or call whatever it is given, with whatever else it is."""
        calls, program, given = self._calls, self._program, arguments.everything
        if isinstance(value, type) and issubclass(value, gym.Space):  # It samples from its parts.
            return _at_any_depth(of_kind(given | elements(given), Kind.SPACE))
        pending = list(given | _closure_of(value))
        targets: set[Reference] = set()
        keywords, seen, has_id = list(arguments.keywords), set(pending), False
        while pending:
            if len(seen) > _MAX_OBJECTS:
                program.doubt(f"gives {name} too many objects to check")
                break
            each = pending.pop().at(0)
            held, inner, itself = each.value, NOTHING, frozenset([each])
            if isinstance(held, (EnvSpec, WrapperSpec)) or each.kind is Kind.IMMUTABLE:
                has_id, inner = True, self._registered(held)
            elif each.kind in (Kind.FUNCTION, Kind.CLASS):
                targets.add(each)
            elif each.kind is Kind.CONTAINER and not each.is_part:
                inner = elements(itself)
                keywords += [(e.label, elements(frozenset([e]))) for e in copied(itself) if e.label]
            elif each.kind is Kind.RECORD:
                inner = calls.attributes.of_shared(each, ANY_FIELD) | elements(itself)
                for method in ("__call__", "act", "reset"):
                    if hasattr(type(held), method):
                        calls.method(calls.used(itself), method, Arguments())
            elif each.kind is Kind.OPAQUE:
                calls.used(itself)
            pending += inner - seen
            seen |= inner
        loose = _data(arguments.loose)
        for key, values in (*keywords, (ANY_FIELD, loose)):
            program.grow(program.keywords, key, values)
        if name in ("make", "_init") and not has_id and not targets:
            program.findings.is_complete = False
        if name == "TransformObservation":
            loose |= program.outputs.get("observation", NOTHING)
        calls.call_once(frozenset(targets), Arguments((), tuple(keywords), loose))
        return NOTHING

    def make_again(self, spec: EnvSpec) -> None:
        """Reads what built an env whose id was computed, with any keyword that it may have got."""
        keywords = dict(self._program.keywords)
        loose = keywords.pop(ANY_FIELD, NOTHING)
        given = Arguments((refer(spec, spec.id),), tuple(keywords.items()), loose)
        self._family_function("make", None, given)

    def _registered(self, env: str | EnvSpec | WrapperSpec) -> References:
        """What an id or a spec builds. ``gymnasium.make`` copies the keywords in a spec."""
        program = self._program
        spec: Any = env
        if isinstance(env, str):
            module, _, env_id = env.rpartition(":")
            if module and module not in sys.modules:
                program.imports[module] = None
            if (spec := gym.registry.get(env_id)) is None:
                program.findings.is_complete &= bool(program.imports)
                return NOTHING
        found = functions_among(contents(spec.kwargs or {}, "a keyword"))
        found |= contents(getattr(spec, "additional_wrappers", ()), "a wrapper")
        if not isinstance(spec.entry_point, str):
            return found | refer(spec.entry_point, "the entry point")
        module, _, name = spec.entry_point.partition(":")
        if module in sys.modules:
            return found | refer(getattr(sys.modules[module], name, None), name)
        if libraries.is_library(module):  # Not loaded, and so not patched.
            program.note_library(f"{module}.{name}")
        program.imports[module] = None
        return found


def functions_among(references: References) -> References:
    return _at_any_depth(of_kind(references, Kind.FUNCTION, Kind.CLASS))


def _at_any_depth(references: References) -> References:
    return frozenset(each.at(0) for each in references)


def _array_result(dotted: str, arguments: Arguments) -> References:
    """A view of an argument, or a new array, which may hold the objects that it was given."""
    given, name = arguments.everything, dotted.rpartition(".")[2]
    objects = _at_any_depth(of_kind(given | elements(given), Kind.RECORD))
    result = inside(objects) | inside(objects, 2)
    is_view = name in libraries.ARRAY_VIEWS or dotted.startswith("numpy.ma.")
    if is_view or "copy" in dict(arguments.keywords):
        buffers = [e for e in given if e.is_table or isinstance(e.value, bytearray)]
        result |= {e.part(e.rank if name in libraries.SAME_RANK else None) for e in buffers}
    return result


def _is_container(reference: Reference) -> bool:
    is_builtin = isinstance(reference.value, (dict, list, tuple, set))
    return bool(reference.depth) or is_builtin or reference.kind is Kind.CONTAINER


def _data(references: References) -> References:
    return frozenset(each for each in references if each.is_data)


def _closure_of(value: Any) -> References:
    variables = closure_of(value) if isinstance(value, types.FunctionType) else {}
    return union(refer(held, name) for name, held in variables.items())
