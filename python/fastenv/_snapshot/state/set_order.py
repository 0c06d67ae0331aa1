"""Envs that depend on the order of a set whose items would hash differently after a restore.

Such a set cannot be put back in its order. Text hashes by a key of the process, and most other
objects by their address.
"""

from __future__ import annotations

import ast
import ctypes
import enum
import functools
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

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

    sets = [v for v in (*held, *survey.objects.values()) if issubclass(type(v), (set, frozenset))]
    found = []
    for function, tree in survey.trees(None if any(map(worst, sets)) else set(_SETS)):
        for node, depth, is_converted in _sets_in_order(tree):
            values = _values_of(node, function, survey, held)
            for _ in range(depth):
                values = [part for each in values for part in places.parts_of(each).values()]
            kinds = places.CONTAINERS if is_converted else (set, frozenset)
            if hashed := max((worst(v) for v in values if isinstance(v, kinds)), default=0):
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
        return _Hashed.COPY if is_copied(item) else _Hashed.ADDRESS
    parts = [value for name, value in attributes_of(item).items() if name in names] if names else []
    parts += item if isinstance(item, (tuple, frozenset)) else ()
    hashes = (_hashed(part, is_copied, depth + 1) for part in parts if depth < 8)
    return max(hashes, default=_Hashed.VALUE)


def _values_of(
    node: ast.expr, function: types.FunctionType, survey: Survey, held: list[Any]
) -> list[Any]:
    """An attribute is known by its name alone."""
    if isinstance(node, (ast.Set, ast.List, ast.Tuple)):
        return [set(map(constant, node.elts)) - {None}]
    if isinstance(node, ast.Name):
        return [closure_of(function).get(node.id, function.__globals__.get(node.id))]
    classes = {cls for cls in set(map(type, held)) if survey.is_users(module_of(cls))}
    own = [attributes_of(each).get(last_name(node)) for each in held if type(each) in classes]
    return own + [parts.get(("attribute", last_name(node))) for parts in survey.parts.values()]


@functools.lru_cache(4096)
def _sets_in_order(tree: ast.AST) -> list[tuple[ast.expr, int, bool]]:
    """What may be a set whose order is used, under how many subscripts, and if made by set()."""
    nodes = list(ast.walk(tree))
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]

    def sources(node: ast.expr, depth: int, is_converted: bool, line: int) -> Iterator[Any]:
        match node:
            case ast.Name(name):
                own = [each for each in assignments if getattr(each.targets[0], "id", "") == name]
                for each in [each for each in own if each.lineno < line][-1:]:
                    yield from sources(each.value, depth, is_converted, each.lineno)
                yield from [] if own else [(node, depth, is_converted)]
            case ast.Attribute() | ast.Set():
                yield node, depth, is_converted
            case ast.List() | ast.Tuple() if is_converted:
                yield node, depth, is_converted
            case ast.Subscript(inner):
                yield from sources(inner, depth + 1, is_converted, line)
            case ast.BinOp(inner):
                yield from sources(inner, depth, is_converted, line)
            case ast.Call(ast.Name(name), [inner]) if name in _SETS:
                yield from sources(inner, depth, True, line)
            case ast.Call(ast.Attribute(inner, name)) if name in _SET_METHODS:
                yield from sources(inner, depth, is_converted, line)

    calls = [node for node in nodes if isinstance(node, ast.Call)]
    free = [arg for call in calls if last_name(call.func) in _ORDER_FREE for arg in call.args]
    used = [each for node in nodes if node not in free for each in _taken_in_order(node)]
    return [found for each in used for found in sources(each, 0, False, each.lineno)]


def _taken_in_order(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Call(ast.Attribute(inner, "pop"), []) | ast.Starred(inner):
            return [inner]
        case ast.Call(called, arguments) if last_name(called) in _ORDERED:
            return arguments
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
