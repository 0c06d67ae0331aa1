"""Reads a function's source, in a form that is the same on every version of Python."""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_Function = ast.FunctionDef | ast.Lambda
_WITHOUT_EFFECT = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}


class Source(NamedTuple):
    text: str  # The syntax tree, less docstrings and annotations.
    names: list[tuple[str, ...]]  # Every dotted name that it uses. `super()` counts as a name.
    imports: dict[str, str]  # The modules that it imports itself, by their local names.


@functools.cache
def source_of(filename: str, code: CodeType) -> Source | None:
    """None unless the file has one function that compiles to exactly this code."""
    nodes, codes = _parse(filename)
    found = [node for node in nodes if _place_of(node) == (code.co_name, code.co_firstlineno)]
    if len(found) != 1 or code not in codes:
        return None
    (function,) = found
    imports = {
        alias.asname or alias.name: alias.name
        for node in ast.walk(function)
        if isinstance(node, ast.Import)
        for alias in node.names
    }
    return Source(_dump(function), sorted(set(_dotted_names(function))), imports)


@functools.cache
def _parse(filename: str) -> tuple[list[_Function], list[CodeType]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Importing the file has shown them.
            tree = ast.parse("".join(linecache.getlines(filename)))
            codes = [compile(tree, filename, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return [], []
    for code in codes:
        codes.extend(each for each in code.co_consts if isinstance(each, CodeType))
    return [node for node in ast.walk(tree) if isinstance(node, _Function)], codes


def _place_of(node: _Function) -> tuple[str, int]:
    if isinstance(node, ast.Lambda):
        return "<lambda>", node.lineno
    return node.name, (node.decorator_list[0] if node.decorator_list else node).lineno


def _is_without_effect(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _dump(node: object) -> str:
    if isinstance(node, list):
        return f"[{','.join(_dump(each) for each in node if not _is_without_effect(each))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.JoinedStr):  # Some versions put empty strings among its parts.
        return "f" + _dump([each for each in node.values if getattr(each, "value", None) != ""])
    fields = [
        f"{name}={_dump(value)}"
        for name, value in ast.iter_fields(node)
        if name not in _WITHOUT_EFFECT and value is not None and value != []
    ]
    return f"{type(node).__name__}({','.join(fields)})"


def _dotted_names(node: object) -> Iterator[tuple[str, ...]]:
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield node.id, *attributes
    elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super":
        yield "super()", *attributes
    elif isinstance(node, list):
        for each in node:
            yield from _dotted_names(each)
    elif isinstance(node, ast.AST):
        for name, value in ast.iter_fields(node):
            if name not in _WITHOUT_EFFECT and name != "decorator_list":
                yield from _dotted_names(value)
