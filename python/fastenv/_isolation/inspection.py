"""Reading all the code that a factory, or an env that has been built, can reach."""

from __future__ import annotations

import collections
import functools
import importlib
import itertools
import re
import types
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from fastenv._common.errors import summary_of
from fastenv._common.global_streams import GlobalStreams
from fastenv._common.introspection import closure_of
from fastenv._isolation import libraries
from fastenv._isolation.calls import Calls
from fastenv._isolation.program import Arguments, Findings, Program, Stop, functions_in
from fastenv._isolation.references import NOTHING, elements, forget_contents, module_of, refer
from fastenv._isolation.walker import Walker

_MAX_PASSES = 50
_MAX_OBJECTS = 3000
_ELEMENTS = 30  # Of a container's, so many are looked at.
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
# Special methods that syntax calls on an object that is only read, such as ``__len__``.
_IMPLICIT = re.compile(
    r"__(?!init|new|post_init|set|del|call|enter|exit|getattr_|class_|i(?!ter|ndex|nt_|nvert))\w+__"
)


def inspect_factory(functions: Sequence[Any], *, may_import: bool) -> Findings:
    """Before anything is built. ``functions`` are the factory, and any transforms.

    With ``may_import``, the modules that they would import are imported and read too.
    """
    return _inspect(functions, (), render_mode=None, may_import=may_import, is_exhaustive=False)


def inspect_env(env: Any, functions: Sequence[Any] = (), *, exhaustive: bool = False) -> Findings:
    """Also reads the classes that ``env`` turns out to hold. ``exhaustive`` finds every doubt."""
    mode = getattr(env, "render_mode", None)
    findings = _inspect(
        functions, _code_in(env), render_mode=mode, may_import=True, is_exhaustive=exhaustive
    )
    if mode == "human":
        findings.reasons.append("it renders to a window, of which a process has one")
    return findings


def inspection_key(functions: Sequence[Any], env: Any = None) -> Hashable:
    """Equal for factories, and their envs, that differ only in numbers such as a seed."""
    # Each env has its own copy of its spec.
    code = (getattr(each, "entry_point", each) for each in _code_in(env))
    held = frozenset(map(_key, code)) if env is not None else None
    return tuple(map(_key, functions)), held, getattr(env, "render_mode", None)


def _key(value: Any, depth: int = 0) -> Hashable:
    if type(value) in (int, float, bool, type(None)):
        return None
    parts: Iterable[Any]
    if isinstance(value, functools.partial) and depth < 3:
        code, parts = tuple(value.keywords), (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, types.FunctionType) and depth < 3 and not value.__kwdefaults__:
        code = (value.__code__, id(value.__globals__))  # type: ignore[assignment]
        parts = (*closure_of(value).values(), *(value.__defaults__ or ()))
    else:
        return value if isinstance(value, (str, type)) else _Identity(value)
    return code, tuple(_key(part, depth + 1) for part in parts)


class _Identity:
    """Keeps its object alive, so that no other takes its address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _inspect(
    functions: Sequence[Any],
    held: Iterable[Any],
    *,
    render_mode: str | None,
    may_import: bool,
    is_exhaustive: bool,
) -> Findings:
    program = Program(is_exhaustive=is_exhaustive, render_mode=render_mode)
    calls = Calls(program)
    try:
        roots = [each for each in functions if each is not None]
        _read(calls, roots, may_import)
        # A function that was defined in code that has been read holds the env's own objects.
        known = {(each.filename, each.node.lineno) for each in program.functions.values()}
        program.place = "the env"
        for each in held:
            code = getattr(each, "__code__", None)
            if isinstance(each, type):
                calls.add_class(each)
            elif code is None or (code.co_filename, code.co_firstlineno) not in known:
                roots.append(each)
        _read(calls, roots, may_import)
    except Stop:
        pass
    except Exception as error:
        program.findings.is_complete = False
        program.findings.reasons.append(f"its code could not be checked ({summary_of(error):.200})")
    finally:
        forget_contents()
    findings = program.findings
    findings.draws |= bool(findings.reasons) and not is_exhaustive
    return findings


def _read(calls: Calls, roots: list[Any], may_import: bool) -> None:
    """Imports come last: a factory that sets a variable first is a doubt by then."""
    program, imported = calls.program, set[str]()
    while True:
        _settle(calls, roots)
        if not (wanted := [name for name in program.imports if name not in imported]):
            return
        if not may_import:
            program.findings.is_complete &= all(map(libraries.is_library, wanted))
            return
        for name in wanted:
            imported.add(name)
            _import(program, name)
        program.imports.clear()


def _import(program: Program, name: str) -> None:
    program.place = "the env"
    try:
        importlib.import_module(name)
    except ModuleNotFoundError:
        return  # The env will fail in the same way, or do without it.
    except (Exception, SystemExit) as error:  # A script may parse its arguments as it is imported.
        program.doubt(f"imports {name}, which raised {summary_of(error):.200}")


def _settle(calls: Calls, roots: list[Any]) -> None:
    program = calls.program
    for _ in range(_MAX_PASSES):
        program.has_changed = program.is_optional = False
        program.place = "the factory"
        for root in roots:
            if isinstance(root, EnvSpec):
                calls.library.make_again(root)
            else:
                calls.call(refer(root, "the factory"), Arguments())
        _call_methods(calls)
        for each in list(program.functions.values()):
            program.is_optional = each.is_optional
            Walker(calls, each).run()
        if not program.has_changed:
            return
    program.findings.is_complete = False
    program.doubt("has code whose effects could not be followed")


def _call_methods(calls: Calls) -> None:
    """As a batch, a library's base class or Python's syntax may."""
    program = calls.program
    for name, cls, member, is_optional in list(program.methods()):
        program.is_optional, program.place = is_optional, f"{cls.__name__}.{name}"
        first = refer(cls, cls.__name__) if isinstance(member, classmethod) else NOTHING
        if _IMPLICIT.fullmatch(name):
            first |= program.records.get(cls.__name__, NOTHING)
        given = program.outputs.get(name, NOTHING)
        for function in functions_in(member):
            returned = elements(calls.call(refer(function, name), Arguments((first, given))))
            if name in ("step", "reset"):
                program.grow(program.outputs, "observation", returned)
                # Wrappers such as Monitor write to the info.
                program.note_writes(frozenset(e for e in returned if type(e.value) is dict))
    if any(cls.__name__ == "AECEnv" for cls in program.classes):
        program.place = "PettingZoo's AECEnv"
        for name in libraries.GAME_FIELDS:
            program.note_writes(calls.attributes.of_own(NOTHING, name))


def _code_in(env: Any) -> Iterator[Any]:
    """The classes of the objects that an env holds, and the functions among them."""
    pending, seen, classes = collections.deque([env]), {id(env)}, set()
    while pending and len(seen) < _MAX_OBJECTS:
        value = pending.popleft()
        cls = type(value)
        if isinstance(value, types.MethodType) and id(value.__self__) in seen:
            continue
        is_given = cls is types.FunctionType and libraries.is_library(module_of(value))
        if isinstance(value, (*_FUNCTIONS, EnvSpec)) and not is_given:
            yield value
            continue
        if cls not in classes:
            classes.add(cls)
            yield cls
        for held in _held_by(value):
            if type(held) not in (int, float, bool, str, type(None)) and id(held) not in seen:
                seen.add(id(held))
                if isinstance(held, gym.Env):  # Every layer is reached, whatever else is held.
                    pending.appendleft(held)
                else:
                    pending.append(held)


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        return closure_of(value).values()
    if isinstance(value, dict):
        return itertools.islice(dict.values(value), _ELEMENTS)
    if isinstance(value, (list, tuple, set, frozenset, collections.deque)):
        return itertools.islice(value, _ELEMENTS)
    if isinstance(value, GlobalStreams):  # Its tensor would bring in all of torch's code.
        return ()
    module = module_of(type(value))
    is_family = libraries.library_of(module) in libraries.FAMILIES
    if isinstance(value, (type, types.ModuleType, gym.Space)):
        return ()
    if (
        libraries.is_library(module)
        and not is_family
        and not isinstance(value, types.SimpleNamespace)
    ):
        return ()
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return ()
    return [
        held for name, held in attributes.items() if not name.startswith(("_saved_", "_ezpickle"))
    ]
