"""The syntax tree of a function that is already loaded, and what its syntax alone shows."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import types
import warnings
from typing import Any

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_MANGLED = re.compile(r"_[^_]\w*?(__\w*[^_\W])")
_ARRAY_MAKERS = ("zeros", "ones", "empty", "full", "zeros_like", "ones_like")
_CONTAINER_MAKERS = ("list", "dict", "set", "deque", "defaultdict", "OrderedDict", "copy")
_DISPLAYS = (ast.List, ast.Set, ast.Dict, ast.ListComp, ast.SetComp, ast.DictComp)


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
    """Also the names that the compiler adds, but none from the bodies of lambdas inside it."""
    found = {"__name__", "__module__", "__qualname__", "__class__", "AssertionError"}
    pending: list[ast.AST] = [function]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Lambda) and node is not function:
            node = node.args
        pending += ast.iter_child_nodes(node)
        for _, value in ast.iter_fields(node):
            for text in value if isinstance(value, list) else [value]:
                if isinstance(text, str) and not isinstance(node, ast.Constant):
                    found.update(text.split("."))
    return frozenset(found)


def last_name(node: ast.AST) -> str:
    """Of a variable or an attribute."""
    return str(getattr(node, "id", getattr(node, "attr", "")))


def constant(node: ast.AST) -> Any:
    """None if it is computed."""
    return node.value if isinstance(node, ast.Constant) else None


def is_new_container(node: ast.expr) -> bool:
    is_made = isinstance(node, ast.Call) and last_name(node.func) in _CONTAINER_MAKERS
    return is_made or isinstance(node, _DISPLAYS)


@functools.lru_cache(4096)
def number_arrays(function: FunctionNode) -> frozenset[str]:
    """The variables, and with a dot in front the attributes, that it gives an array of numbers."""
    found = set()
    for node in ast.walk(function):
        match node:
            case ast.Assign(targets=[target], value=ast.Call(func=ast.Attribute(attr=maker))):
                # Without a dtype, np.full makes an array of whatever it is given.
                words = {last_name(each) or constant(each) for each in ast.walk(node.value)}
                is_typed = maker != "full" or "dtype=" in ast.unparse(node.value)
                if maker in _ARRAY_MAKERS and is_typed and not words & {"object", "object_", "O"}:
                    found.add(array_key(target))
    return frozenset(found - {""})


def array_key(node: ast.expr) -> str:
    return "." * isinstance(node, ast.Attribute) + last_name(node)


def copies_entries(loop: ast.For | ast.AsyncFor) -> tuple[ast.expr, ast.expr] | None:
    """The object and the dict of ``for k, v in d.items(): setattr(it, k, v)``."""
    match loop:
        case ast.For(
            target=ast.Tuple(elts=names),
            iter=ast.Call(func=ast.Attribute(value=mapping, attr="items")),
            body=[ast.Expr(ast.Call(func=ast.Name(id="setattr"), args=[owner, *given]))],
            orelse=[],
        ) if [*map(ast.unparse, names)] == [*map(ast.unparse, given)]:
            return owner, mapping
    return None


def outcome_of(test: ast.expr, render_mode: str | None) -> bool | None:
    """What a condition on ``self.render_mode`` comes to. None if it depends on anything else."""
    match test:
        case ast.BoolOp(op=operator, values=parts):
            decisive = isinstance(operator, ast.Or)
            outcomes = {outcome_of(each, render_mode) for each in parts}
            return decisive if decisive in outcomes else None if None in outcomes else not decisive
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return None if (outcome := outcome_of(operand, render_mode)) is None else not outcome
        case ast.Attribute(value=ast.Name(id="self"), attr="render_mode"):
            return bool(render_mode)
        case ast.Compare(left=ast.Attribute() as mode, ops=[comparison], comparators=[other]):
            choices = getattr(other, "elts", [other])
            is_known = all(isinstance(each, ast.Constant) for each in choices)
            if is_known and outcome_of(mode, render_mode) is not None:
                is_among = render_mode in map(constant, choices)
                return is_among == isinstance(comparison, (ast.Eq, ast.Is, ast.In))
    return None
