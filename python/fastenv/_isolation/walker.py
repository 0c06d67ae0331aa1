"""Reading one function: which shared objects its expressions may give, and which it changes."""

from __future__ import annotations

import ast
import builtins
import importlib.util
import os
import sys
from collections.abc import Iterable
from typing import Any

from fastenv._isolation import libraries
from fastenv._isolation.calls import Calls
from fastenv._isolation.program import ANY_FIELD, Arguments, Function
from fastenv._isolation.references import (
    NOTHING,
    Kind,
    References,
    elements,
    inside,
    refer,
    union,
)
from fastenv._isolation.source import FunctionNode

_NEW_CONTAINERS = (ast.List, ast.Set, ast.Dict, ast.ListComp, ast.SetComp, ast.DictComp)
_REFLECTION = ("getattr", "setattr", "delattr", "vars", "type", "super", "slice")


class Walker:
    def __init__(self, calls: Calls, function: Function) -> None:
        self._calls, self._program, self._function = calls, calls.program, function
        spec = function.node.args
        parameters = [*spec.posonlyargs, *spec.args, *spec.kwonlyargs, spec.vararg, spec.kwarg]
        self._parameters = [each.arg for each in parameters if each is not None]
        self._locals: dict[str, References] = {}
        self._outer: dict[str, bool] = {}  # Names declared global (True) or nonlocal.
        self._new_containers: set[str] = set()  # Variables that alias nothing.
        self._nesting = 0
        for name in self._parameters:
            self._set(name, calls.used(function.parameters.get(name, NOTHING)))

    def run(self) -> None:
        node = self._function.node
        if isinstance(node, ast.Lambda):
            self._locate(node)
            self._return(self._value(node.body))
        else:
            for statement in node.body:
                self._statement(statement)

    def _locate(self, node: ast.stmt | ast.expr) -> None:
        function = self._function
        self._program.place = (
            f"{function.name} ({os.path.basename(function.filename)}:{node.lineno})"
        )

    # Statements

    def _block(self, statements: Iterable[ast.stmt], passes: int = 1) -> None:
        """It may not run, so its assignments add to what a variable may hold."""
        self._nesting += 1
        for _ in range(passes):
            before = dict(self._locals)
            for statement in statements:
                self._statement(statement)
            if self._locals == before:
                break
        self._nesting -= 1

    def _statement(self, node: ast.stmt) -> None:
        self._locate(node)
        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._assign_from(target, value)
            case ast.AnnAssign(target=target, value=value):
                if value is not None:
                    self._assign_from(target, value)
            case ast.AugAssign(target=target, value=value):
                self._program.note_writes(_mutable(self._value(target)))
                self._assign(target, _as_operand(self._value(value)), replaces=False)
            case ast.Delete(targets=targets):
                for target in targets:
                    self._assign(target, NOTHING)
            case ast.Return(value=value):
                self._return(self._value(value))
            case ast.For() | ast.AsyncFor():
                self._assign(node.target, self._elements(self._value(node.iter)), replaces=False)
                self._block([*node.body, *node.orelse], passes=10)
            case ast.While():
                self._block([ast.copy_location(ast.Expr(node.test), node), *node.body], passes=10)
                self._block(node.orelse)
            case ast.If():
                self._value(node.test)
                if self._program.renders or not _needs_rendering(node.test):
                    self._block(node.body)
                self._block(node.orelse)
            case ast.With() | ast.AsyncWith():
                for item in node.items:
                    manager = self._value(item.context_expr)
                    entered = manager | self._calls.method(manager, "__enter__", Arguments())
                    self._calls.method(manager, "__exit__", Arguments())
                    if item.optional_vars is not None:
                        self._assign(item.optional_vars, entered)
                self._block(node.body)
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                self._outer |= dict.fromkeys(names, isinstance(node, ast.Global))
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                defined = self._define(node, node.name)
                for decorator in reversed(node.decorator_list):
                    defined |= self._calls.call(self._value(decorator), Arguments((defined,)))
                self._set(node.name, defined)
            case ast.ClassDef():
                self._program.doubt("defines a class as it runs")
            case _:
                self._parts_of(node, NOTHING)

    def _parts_of(self, node: ast.AST, subject: References) -> None:
        """For statements that bind nothing, or only names in patterns."""
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                self._block([child])
            elif isinstance(child, ast.expr):
                subject |= self._value(child)
            else:
                if isinstance(child, ast.pattern) and (name := getattr(child, "name", None)):
                    held = elements(subject)
                    self._set(name, subject | held | elements(held), replaces=False)
                self._parts_of(child, subject)

    def _return(self, values: References) -> None:
        self._program.grow(self._function.results, "return", values)

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        calls = self._calls
        for alias in node.names:
            if isinstance(node, ast.Import):
                found = calls.module(alias.name)
                top = alias.name.partition(".")[0]
                self._set(alias.asname or top, found if alias.asname else calls.module(top))
            else:
                package = self._function.namespace.get("__package__")
                name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                module = calls.module(name)
                self._set(
                    alias.asname or alias.name, module and calls.attribute(module, alias.name)
                )

    def _define(self, node: FunctionNode, name: str) -> References:
        program, outer = self._program, self._function
        if (function := program.functions.get(node)) is None:
            function = Function(
                node, f"{outer.name}.{name}", outer.filename, outer.namespace, outer
            )
            program.add_function(node, function)
        function.is_optional &= outer.is_optional
        spec = node.args
        ordered = reversed([*spec.posonlyargs, *spec.args])
        defaults = zip(ordered, reversed(spec.defaults), strict=False)
        for parameter, default in (*defaults, *zip(spec.kwonlyargs, spec.kw_defaults, strict=True)):
            program.grow(function.parameters, parameter.arg, self._value(default))
        return program.reference_to(function)

    # Variables

    def _set(self, name: str, values: References, *, replaces: bool = True) -> None:
        program, function = self._program, self._function
        if self._outer.get(name):
            module = sys.modules.get(function.namespace.get("__name__", ""))
            program.note_assignment(module, name, f"the global {name}")
        elif name in self._outer:
            holder = self._holder_of(name)
            if holder is not None and name in holder.cells:
                program.note_assignment(holder.cells[name], "cell_contents", f"the variable {name}")
            elif holder is not None:
                program.grow(holder.variables, name, values)
        else:
            is_sure = replaces and self._nesting == 0
            self._locals[name] = values if is_sure else values | self._locals.get(name, NOTHING)
            function.variables.setdefault(name, NOTHING)
            program.grow(function.variables, name, values)

    def _holder_of(self, name: str) -> Function | None:
        """The function in whose scope or closure a name that is not local is found."""
        function: Function | None = self._function
        while function is not None:
            is_variable = function is not self._function and name in function.variables
            if is_variable or name in function.cells:
                return function
            function = function.parent
        return None

    def _load(self, name: str) -> References:
        function = self._function
        if name in self._locals:
            is_captured = any(each.parent is function for each in self._program.functions.values())
            return function.variables[name] if is_captured else self._locals[name]
        if not self._outer.get(name) and (holder := self._holder_of(name)) is not None:
            return holder.variables.get(name, NOTHING) | holder.closure.get(name, NOTHING)
        return refer(function.namespace.get(name, vars(builtins).get(name)), name)

    def _assign_from(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            parts = (*target.elts, *value.elts)
            is_plain = not any(isinstance(each, ast.Starred) for each in parts)
            if is_plain and len(target.elts) == len(value.elts):
                for part, values in zip(target.elts, [*map(self._value, value.elts)], strict=True):
                    self._new_containers.discard(getattr(part, "id", ""))
                    self._assign(part, values)
                return
        if isinstance(target, ast.Name):
            is_new = isinstance(value, _NEW_CONTAINERS) and target.id not in self._locals
            (self._new_containers.add if is_new else self._new_containers.discard)(target.id)
        self._assign(target, self._value(value))

    def _assign(self, target: ast.expr, values: References, *, replaces: bool = True) -> None:
        match target:
            case ast.Name(id=name):
                self._set(name, values, replaces=replaces)
            case ast.Attribute(value=owner, attr=name):
                self._set_attribute(self._value(owner), name, values)
            case ast.Subscript(value=container, slice=index):
                self._value(index)
                self._program.note_writes(self._value(container))
                is_slice = isinstance(index, (ast.Slice, ast.Tuple))
                stored = _objects(elements(values)) if is_slice else values
                self._store_in(container, stored)
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for part in parts:
                    self._assign(part, self._elements(values, dimensions=1), replaces=replaces)
            case ast.Starred(value=rest):
                self._assign(rest, inside(values), replaces=replaces)

    def _set_attribute(self, owners: References, name: str, values: References) -> None:
        self._program.note_writes(owners, name)
        self._program.grow(self._program.fields, name, values)
        for _, member in self._program.members.get(name, ()):
            if isinstance(member, property) and member.fset is not None:
                self._calls.call(refer(member.fset, name), Arguments((NOTHING, values)))

    def _store_in(self, container: ast.expr, values: References) -> None:
        """Notes that one of the env's own containers now holds these."""
        if not values:
            return
        program = self._program
        match container:
            case ast.Attribute(attr="__dict__") | ast.Call(func=ast.Name(id="vars")):
                program.grow(program.fields, ANY_FIELD, values)
            case ast.Attribute(attr=name):
                program.grow(program.fields, name, inside(values))
            case ast.Subscript(value=outer):
                self._store_in(outer, inside(values))
            case ast.Name(id=name) if name in self._new_containers:
                self._set(name, inside(values), replaces=False)
            case _:  # It may be any container, under any name.
                program.grow(program.fields, ANY_FIELD, inside(values))
                if isinstance(container, ast.Name) and container.id in self._locals:
                    self._set(container.id, inside(values), replaces=False)

    # Expressions

    def _value(self, node: ast.expr | None) -> References:
        match node:
            case None:
                return NOTHING
            case ast.Constant(value=value):
                return refer(value, "an id")
            case ast.Name(id=name):
                return self._calls.used(self._load(name))
            case ast.Attribute(value=owner, attr=name):
                return self._calls.attribute(self._value(owner), name)
            case ast.Subscript():
                return self._subscript(node)
            case ast.Call():
                return self._call(node)
            case ast.Lambda():
                return self._define(node, "<lambda>")
            case ast.NamedExpr(target=target, value=value):
                self._assign(target, found := self._value(value), replaces=False)
                return found
            case ast.IfExp():
                self._value(node.test)
                return self._value(node.body) | self._value(node.orelse)
            case ast.Starred(value=value):
                return self._elements(self._value(value))
            case ast.Dict(keys=keys, values=values):
                pairs = zip(keys, map(self._value, values), strict=True)
                return inside(union(self._value(k) | v if k else elements(v) for k, v in pairs))
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                for loop in node.generators:
                    found = self._elements(self._value(loop.iter), dimensions=1)
                    self._assign(loop.target, found, replaces=False)
        found = union(map(self._value, _operands(node)))
        if isinstance(node, (ast.Yield, ast.YieldFrom)):
            self._return(inside(found) | found)
        if isinstance(node, ast.BinOp):
            return _as_operand(found)
        if isinstance(node, (ast.BoolOp, ast.Await)):
            return found
        is_scalar = isinstance(node, (ast.Compare, ast.UnaryOp, ast.JoinedStr, ast.FormattedValue))
        return NOTHING if is_scalar else inside(found)

    def _elements(self, containers: References, key: Any = None, dimensions: int = 1) -> References:
        found = elements(containers, key, dimensions=dimensions)
        for name in ("__getitem__", "__iter__"):
            if name in self._program.members:
                own = self._calls.call(self._calls.attribute(containers, name), Arguments(), True)
                found |= own | elements(own) if name == "__iter__" else own
        return self._calls.used(found)

    def _subscript(self, node: ast.Subscript) -> References:
        containers, index = self._value(node.value), node.slice
        self._value(index)
        parts = index.elts if isinstance(index, ast.Tuple) else [index]
        is_slice = any(
            isinstance(part, ast.Slice) or getattr(part, "value", 0) in (None, ...)
            for part in parts
        )
        if not is_slice:
            key = index.value if isinstance(index, ast.Constant) else None
            return self._elements(containers, key, len(parts))
        views = frozenset(each for each in containers if each.kind in (Kind.ARRAY, Kind.FRAME))
        views = frozenset(each for each in views if not each.depth)
        return elements(views) | inside(elements(containers - views))

    def _call(self, node: ast.Call) -> References:
        starred = [at for at, each in enumerate(node.args) if isinstance(each, ast.Starred)]
        count = starred[0] if starred else len(node.args)
        loose = union(map(self._value, node.args[count:]))
        keywords = [(each.arg, self._value(each.value)) for each in node.keywords]
        named = [(name, values) for name, values in keywords if name is not None]
        for mapping in (each for name, values in keywords if name is None for each in values):
            if not mapping.depth and not mapping.is_part and type(mapping.value) is dict:
                named += [(key, refer(held, key)) for key, held in mapping.value.items()]
            else:
                loose |= elements(frozenset([mapping]))
        positional = tuple(map(self._value, node.args[:count]))
        arguments = Arguments(positional, tuple(named), loose)
        function = node.func
        name = function.id if isinstance(function, ast.Name) else ""
        if name in _REFLECTION and self._load(name) == refer(vars(builtins)[name], name):
            return self._reflect(name, node, arguments)
        if not isinstance(function, ast.Attribute):
            return self._calls.call(self._value(function), arguments)
        owners, given = self._value(function.value), arguments.everything
        is_module = bool(owners) and all(each.kind is Kind.MODULE for each in owners)
        if function.attr in libraries.STORING_METHODS and not is_module:
            is_bulk = function.attr.startswith(("extend", "update"))
            by_name = union(values for _, values in named)
            self._store_in(function.value, elements(given) | by_name if is_bulk else given)
        return self._calls.method(owners, function.attr, arguments)

    def _reflect(self, builtin: str, node: ast.Call, arguments: Arguments) -> References:
        owners, _, value = (*arguments.positional, NOTHING, NOTHING, NOTHING)[:3]
        name = getattr(node.args[1], "value", None) if len(node.args) > 1 else None
        name = name if isinstance(name, str) else ANY_FIELD
        if builtin == "getattr":
            return self._calls.attribute(owners, name) | value
        if builtin == "vars":
            return self._calls.attribute(owners, "__dict__")
        if builtin == "type":
            return self._calls.attribute(owners, "__class__")
        if builtin == "super":
            return self._load(self._parameters[0]) if self._parameters else NOTHING
        if builtin == "slice":
            self._program.doubt("makes a slice object, whose views cannot be followed")
        else:
            self._set_attribute(owners, name, value)
        return NOTHING


def _operands(node: ast.AST) -> Iterable[ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.expr):
            yield child
        elif isinstance(child, ast.comprehension):
            yield from (ast.UnaryOp(ast.Not(), test) for test in child.ifs)


def _mutable(references: References) -> References:
    return frozenset(
        each
        for each in references
        if each.is_part or not isinstance(each.value, (tuple, frozenset, int, str))
    )


def _objects(references: References) -> References:
    """Without arrays, whose numbers an operation copies."""
    return frozenset(e for e in references if e.depth or e.kind not in (Kind.ARRAY, Kind.FRAME))


def _as_operand(references: References) -> References:
    """Adding or repeating containers gives a new one with the same elements."""
    return inside(elements(_objects(references)))


def _needs_rendering(test: ast.expr) -> bool:
    """Whether a condition is false while ``render_mode`` is None."""
    match test:
        case ast.BoolOp(op=ast.And(), values=parts):
            return any(map(_needs_rendering, parts))
        case ast.Compare(left=mode, ops=[ast.Eq()], comparators=[ast.Constant(value=str())]):
            return _needs_rendering(mode)
        case ast.Compare(left=mode, ops=[ast.IsNot()], comparators=[ast.Constant(value=None)]):
            return _needs_rendering(mode)
    return isinstance(test, ast.Attribute) and test.attr == "render_mode"
