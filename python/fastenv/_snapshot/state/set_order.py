"""Envs that depend on the order of a set whose items would hash differently after a restore.

Such a set cannot be put back in its order. Text hashes by a key of the process, and most other
objects by their address.
"""

from __future__ import annotations

import ast
import collections
import ctypes
import enum
import functools
import itertools
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from fastenv._common.errors import SnapshotError
from fastenv._common.introspection import closure_of, module_of
from fastenv._isolation.source import constant, last_name
from fastenv._snapshot.state import places
from fastenv._snapshot.state.objects import attributes_of
from fastenv._snapshot.state.survey import Survey

_SETS = ("set", "frozenset")
_ORDER_FREE = (*_SETS, "sorted", "sum", "len", "any", "all", "min", "max", "Counter", "isin")
_ORDERED = ("list", "tuple", "iter", "enumerate", "zip", "deque", "join", "extend", "fromiter")
_SET_METHODS = ("copy", "union", "difference", "intersection", "symmetric_difference")
_TEXT_HASHES = (str.__hash__, bytes.__hash__, enum.Enum.__hash__)
_MAX_ITEMS = 1000
_NEW_OBJECT = object()  # Stands for one that a step will make.

_Value = tuple[ast.expr, Any, bool]  # What names it, the value, and whether it is made a set.


class _Hashed(enum.IntEnum):
    """By what an item hashes."""

    VALUE = 0
    TEXT = 1
    ADDRESS = 2  # Of an object that stays where it is, such as a constant.
    COPY = 3  # The address of one that a restore replaces.


def describe(
    survey: Survey, held: list[Any], is_copied: Callable[[Any], bool]
) -> dict[str, Any] | None:
    """What the order needs of a process, if anything. ``held`` are the env's objects.

    Raises:
        SnapshotError: No restore could keep the order.
    """

    def worst(items: Any) -> _Hashed:
        hashes = (_hashed(item, is_copied) for item in items)
        return max(hashes, default=_Hashed.VALUE)

    finder, found = _Finder(survey, held), []
    for function, tree in survey.trees(None):
        for used in _used_in_order(tree):
            for node, items in finder.items(function, tree, used):
                if hashed := worst(items):
                    found.append((hashed, f"{ast.unparse(node)} in {function.__qualname__}"))
    if not found:
        return None
    hashed, where = max(found)
    need = {"where": where, "is by address": hashed > _Hashed.TEXT}
    if hashed is _Hashed.COPY:
        raise _refusal(need)
    return need | {"process": _process(need), "lasts": hashed is _Hashed.TEXT and _has_fixed_key()}


def check(need: dict[str, Any] | None, *, in_any_process: bool = False) -> None:
    """Refuses a state whose sets would be in another order here, or in a later process."""
    if need and not (need["lasts"] if in_any_process else need["process"] == _process(need)):
        raise _refusal(need)


def _refusal(need: dict[str, Any]) -> SnapshotError:
    cause = "addresses of its items" if need["is by address"] else "process's PYTHONHASHSEED"
    other = "" if need["is by address"] else ", or start every run with the same PYTHONHASHSEED"
    return SnapshotError(
        f"The env depends on the order of a set ({need['where']}), which a restore cannot keep, "
        f"as it follows the {cause}. Sort it there, or use a dict or a list{other}."
    )


def _process(need: dict[str, Any]) -> tuple[int, int]:
    return hash("fastenv"), id(sys.modules) if need["is by address"] else 0


def _has_fixed_key() -> bool:
    """Scripts often set the variable as they run, which is too late. So this checks the key."""
    seed = os.environ.get("PYTHONHASHSEED", "")
    if not (sys.flags.hash_randomization and seed.isdigit()):
        return not sys.flags.hash_randomization
    state, expected = int(seed), []
    for _ in range(8):  # As CPython derives it.
        state = state * 214013 + 2531011
        expected.append(state >> 16 & 255)
    return list((ctypes.c_ubyte * 8).in_dll(ctypes.pythonapi, "_Py_HashSecret")) == expected


def _hashed(item: Any, is_copied: Callable[[Any], bool], depth: int = 0) -> _Hashed:
    method: Any = type(item).__hash__
    names = getattr(getattr(method, "__code__", None), "co_names", ())
    if method in _TEXT_HASHES:
        return _Hashed.TEXT
    if method is object.__hash__ or "id" in set(names) - attributes_of(item).keys():
        return _Hashed.COPY if item is _NEW_OBJECT or is_copied(item) else _Hashed.ADDRESS
    parts = [value for name, value in attributes_of(item).items() if name in names] if names else []
    parts += item if isinstance(item, (tuple, frozenset)) else ()
    hashes = (_hashed(part, is_copied, depth + 1) for part in parts if depth < 8)
    return max(hashes, default=_Hashed.VALUE)


class _Finder:
    """Finds what expressions stand for now. An attribute is known by its name alone."""

    def __init__(self, survey: Survey, held: list[Any]) -> None:
        self._survey, self._held = survey, held
        self._found: dict[tuple[Any, ast.expr], list[_Value]] = {}

    def items(self, function: Any, tree: ast.AST, used: ast.expr) -> Iterator[tuple[ast.expr, Any]]:
        """Those of each set that ``used`` may be. For an empty one, those that code adds to it."""
        for node, value, is_converted in self._values(function, tree, used):
            if isinstance(value, places.CONTAINERS if is_converted else (set, frozenset)):
                yield node, value or list(self._added_to(last_name(node)))

    def _added_to(self, name: str) -> Iterator[Any]:
        for function, tree in self._survey.trees({"add"}):
            for call in _nodes(tree, ast.Call):
                match call:
                    case ast.Call(ast.Attribute(inner, "add"), [item]) if last_name(inner) == name:
                        yield from _hashable(self._values(function, tree, item))

    def _values(self, function: Any, tree: ast.AST, node: ast.expr) -> list[_Value]:
        key = function, node
        if key not in self._found:
            self._found[key] = []  # Recursive calls add nothing.
            values = self._evaluate(function, tree, node)
            self._found[key] = list({(id(v[1]), v[2]): v for v in values}.values())
        return self._found[key]

    def _evaluate(self, function: Any, tree: ast.AST, node: ast.expr) -> Iterator[_Value]:
        of = functools.partial(self._values, function, tree)

        def inside(inner: ast.expr) -> Iterator[_Value]:
            for origin, value, _ in of(inner):
                parts = value.values() if isinstance(value, dict) else value
                if isinstance(value, np.ndarray):
                    parts = value.flat if value.dtype.kind in "OUS" else ()
                elif not isinstance(value, places.CONTAINERS):
                    continue
                yield from ((origin, part, False) for part in itertools.islice(parts, _MAX_ITEMS))

        match node:
            case ast.Name(name):
                line, code = node.lineno, function.__code__
                own = [
                    e for e in _nodes(tree, ast.Assign) if name == getattr(e.targets[0], "id", "")
                ]
                if earlier := [each for each in own if each.lineno < line]:
                    for origin, value, is_set in of(earlier[-1].value):
                        yield node if isinstance(origin, ast.Call) else origin, value, is_set
                elif name in code.co_varnames[: code.co_argcount]:
                    for caller in self._arguments.get((function, name), ()):
                        yield from self._values(*caller)
                elif not own:
                    yield (
                        node,
                        closure_of(function).get(name, function.__globals__.get(name)),
                        False,
                    )
                for loop in _nodes(tree, (ast.For, ast.comprehension)):
                    yield from inside(loop.iter) if last_name(loop.target) == name else ()
            case ast.SetComp(item):
                yield node, _hashable(of(item)), True
            case ast.Call(ast.Name("set"), []):
                yield node, set(), False
            case ast.Attribute(_, name):
                yield from ((node, value, False) for value in self._attributes.get(name, ()))
            case ast.Constant() | ast.JoinedStr():
                yield node, getattr(node, "value", ""), False
            case ast.Set(items) | ast.List(items) | ast.Tuple(items):
                values = [each for each in map(constant, items) if each is not None]
                yield node, values, isinstance(node, ast.Set)
            case ast.Subscript(inner):
                yield from inside(inner)
            case ast.BinOp(left, operator, right):
                yield from of(left)
                yield from of(right) if isinstance(operator, (ast.BitOr, ast.BitXor)) else ()
            case ast.Call(ast.Name(name), [inner]) if name in _SETS:
                yield from ((origin, value, True) for origin, value, _ in of(inner))
            case ast.Call(ast.Attribute(inner, name)) if name in _SET_METHODS:
                yield from of(inner)
            case ast.Call(called):
                cls = function.__globals__.get(last_name(called))
                if isinstance(cls, type) and getattr(cls, "__hash__", None) is object.__hash__:
                    yield node, _NEW_OBJECT, False
                for callee, body in self._survey.callees_of(node):
                    for result in filter(None, (each.value for each in _nodes(body, ast.Return))):
                        yield from self._values(callee, body, result)

    @functools.cached_property
    def _attributes(self) -> dict[str, list[Any]]:
        survey, found = self._survey, collections.defaultdict(list)
        classes = {cls for cls in set(map(type, self._held)) if survey.is_users(module_of(cls))}
        own = [places.parts_of(each) for each in self._held if type(each) in classes]
        for parts in (*own, *survey.parts.values()):
            for (kind, name), value in parts.items():
                if kind == "attribute" and value is not None and value is not places.MISSING:
                    found[name].append(value)
        return found

    @functools.cached_property
    def _arguments(self) -> dict[tuple[Any, str], list[tuple[Any, ast.AST, ast.expr]]]:
        """What callers pass for each (function, parameter)."""
        found = collections.defaultdict(list)
        for function, tree in self._survey.trees(None):
            for call in _nodes(tree, ast.Call):
                for node in (*call.args, *(each.value for each in call.keywords)):
                    for parameter in self._survey.parameters_for(call, node):
                        found[parameter].append((function, tree, node))
        return found


def _hashable(values: list[_Value]) -> list[Any]:
    return [value for _, value, _ in values if value is not None and isinstance(value, Hashable)]


@functools.lru_cache(4096)
def _nodes(tree: ast.AST, kind: Any) -> list[Any]:
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


@functools.lru_cache(4096)
def _used_in_order(tree: ast.AST) -> list[ast.expr]:
    """What may be a set whose order is used."""
    calls = [call for call in _nodes(tree, ast.Call) if not _taken_in_order(call)]
    free = [arg for call in calls if last_name(call.func) in _ORDER_FREE for arg in call.args]
    return [each for node in ast.walk(tree) if node not in free for each in _taken_in_order(node)]


def _taken_in_order(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Call(ast.Attribute(inner, "pop"), []) | ast.Starred(inner):
            return [inner]
        case ast.Call(called, arguments) if last_name(called) in _ORDERED:
            return arguments
        case ast.Call(ast.Name("min" | "max"), [inner], keywords):  # The first wins a tie.
            return [inner] if any(each.arg == "key" for each in keywords) else []
        case ast.ListComp(_, loops) | ast.GeneratorExp(_, loops):
            return [loop.iter for loop in loops]
        case ast.For(_, inner) if any(map(_shows_order, ast.walk(node))):
            return [inner]
    return []


def _shows_order(node: ast.AST) -> bool:
    """In a loop. To fill cells, or to count, gives the same in any order."""
    match node:
        case ast.Expr(ast.Call(called)):
            return last_name(called) not in ("add", "discard", "remove", "print")
        case ast.Return(value):
            return not isinstance(value, ast.Constant | None)
    is_draw = last_name(node).endswith(("random", "rng"))
    return is_draw or isinstance(node, (ast.Break, ast.Yield))
