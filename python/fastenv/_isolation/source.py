"""The syntax tree of a function that is already loaded."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import types
import warnings

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_MANGLED = re.compile(r"_[^_]\w*?(__\w*[^_\W])")


def unmangled(name: str) -> str:
    """``_Class__name`` as it is written in the source."""
    match = _MANGLED.fullmatch(name)
    return match[1] if match else name


def node_of(function: types.FunctionType) -> FunctionNode | None:
    """None if there is no source, or if it has been edited since the import."""
    code = function.__code__
    # A function that a trainer has sent through cloudpickle has only its module's file.
    file = function.__globals__.get("__file__") if code.co_filename == "<dynamic-code>" else None
    source = "".join(linecache.getlines(file or code.co_filename, function.__globals__))
    used = {unmangled(part) for name in code.co_names for part in name.split(".")} - {""}
    nodes = [
        node
        for node in _definitions(source).get((code.co_firstlineno, code.co_name), ())
        if used <= _identifiers(node)
    ]
    lambdas = [node for node in nodes if isinstance(node, ast.Lambda)]
    if len(lambdas) > 1:  # Several on one line: all are read.
        parameters = list(code.co_varnames[: code.co_argcount])
        lambdas = [each for each in lambdas if [arg.arg for arg in each.args.args] == parameters]
        body = ast.BoolOp(ast.Or(), [each.body for each in lambdas])
        return ast.copy_location(ast.Lambda(lambdas[0].args, body), lambdas[0]) if lambdas else None
    return nodes[0] if nodes else None


@functools.lru_cache(256)
def _definitions(source: str) -> dict[tuple[int, str], list[FunctionNode]]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has already given those of the source.
        tree = ast.parse(source)
    found: dict[tuple[int, str], list[FunctionNode]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found.setdefault((node.lineno, "<lambda>"), []).append(node)
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            line = min(each.lineno for each in (node, *node.decorator_list))
            found.setdefault((line, node.name), []).append(node)
    return found


@functools.lru_cache(4096)
def _identifiers(function: FunctionNode) -> frozenset[str]:
    """Also the names that the compiler adds."""
    found = {"__name__", "__module__", "__qualname__", "__class__", "AssertionError"}
    for node in ast.walk(function):
        for _, value in ast.iter_fields(node):
            for text in value if isinstance(value, list) else [value]:
                if isinstance(text, str) and not isinstance(node, ast.Constant):
                    found.update(text.split("."))
    return frozenset(found)
