"""Reading one function: which shared objects its expressions may give, and which it changes."""

from __future__ import annotations

import ast
import importlib.util
import os
from collections.abc import Iterable
from typing import Any

from fastenv._isolation import libraries, source
from fastenv._isolation.calls import Calls
from fastenv._isolation.program import ANY_CONTAINER, ANY_FIELD, Arguments, Function, is_descriptor
from fastenv._isolation.references import (
    NOTHING,
    SLICE,
    Kind,
    References,
    copied,
    elements,
    inside,
    of_kind,
    refer,
    union,
)
from fastenv._isolation.scope import Scope

_REFLECTION = ("getattr", "setattr", "delattr", "vars", "type", "super", "slice")
_OPERATORS = {ast.Mult: "mul", ast.MatMult: "matmul", ast.Div: "truediv", ast.Mod: "mod"}
_OPERATORS |= {ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"}
_ITEM_METHODS = {ast.Store: "__setitem__", ast.Del: "__delitem__"}
# Keywords that change nothing when they have these values.
_HARMLESS = {"copy": True, "deep": True, "inplace": False}


class Walker:
    """One pass over one function. It gives each expression the shared objects that it may be."""

    def __init__(self, calls: Calls, function: Function) -> None:
        self._calls, self._program, self._function = calls, calls.program, function
        self._attributes = calls.attributes
        self._scope = Scope(calls.program, function)
        for name in self._scope.parameters:
            self._scope.set(name, calls.used(function.parameters.get(name, NOTHING)))

    def run(self) -> None:
        node = self._function.node
        if isinstance(node, ast.Lambda):
            self._locate(node)
            self._return(self._value(node.body))
        else:
            self._statements(node.body)

    def _locate(self, node: ast.stmt | ast.expr) -> None:
        function = self._function
        self._program.place = (
            f"{function.name} ({os.path.basename(function.filename)}:{node.lineno})"
        )

    # Statements

    def _block(self, statements: Iterable[ast.stmt], passes: int = 1) -> None:
        """It may not run, so its assignments add to what a variable may hold."""
        with self._scope.branch():
            for _ in range(passes):
                before = dict(self._scope.locals)
                self._statements(statements)
                if self._scope.locals == before:
                    break

    def _statements(self, statements: Iterable[ast.stmt]) -> None:
        for node in statements:
            self._statement(node)
            match node:
                case ast.If(body=[*_, ast.Return()]):
                    if source.outcome_of(node.test, self._program.render_mode):
                        return

    def _statement(self, node: ast.stmt) -> None:
        self._locate(node)
        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._assign_from(target, value, is_only=len(targets) == 1)
            case ast.AnnAssign(target=target, value=value):
                if value is not None:
                    self._assign_from(target, value)
            case ast.AugAssign(target=target, value=value):
                current, operand = self._value(target), self._value(value)
                method = f"__i{_name_of(node.op)}__"
                self._program.note_writes(_having(current, method))
                result = self._operate(method, current, operand)
                self._assign(target, result | copied(_objects(operand)), replaces=False)
            case ast.Delete(targets=targets):
                for target in targets:
                    self._assign(target, NOTHING)
            case ast.Return(value=value):
                self._return(self._value(value))
            case ast.For() if (
                found := source.copies_entries(node)
            ) and "items" not in self._program.members:
                owners, mapping = map(self._value, found)
                self._set_attribute(owners, ANY_FIELD, NOTHING)
                for each in copied(mapping):
                    held = elements(frozenset([each]))
                    self._set_attribute(NOTHING, each.label or ANY_FIELD, held)
            case ast.For() | ast.AsyncFor():
                self._assign(node.target, self._elements(self._value(node.iter)), replaces=False)
                self._block([*node.body, *node.orelse], passes=10)
            case ast.While():
                self._block([ast.copy_location(ast.Expr(node.test), node), *node.body], passes=10)
                self._block(node.orelse)
            case ast.If():
                self._value(node.test)
                outcome = source.outcome_of(node.test, self._program.render_mode)
                self._block(node.body if outcome is not False else ())
                self._block(node.orelse if outcome is not True else ())
            case ast.With() | ast.AsyncWith():
                for item in node.items:
                    manager = self._value(item.context_expr)
                    entered = manager | self._calls.method(manager, "__enter__", Arguments())
                    self._calls.method(manager, "__exit__", Arguments())
                    if item.optional_vars is not None:
                        self._assign(item.optional_vars, entered)
                self._block(node.body)
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                self._scope.outer |= dict.fromkeys(names, isinstance(node, ast.Global))
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                defined = self._define(node, node.name)
                for decorator in reversed(node.decorator_list):
                    defined |= self._calls.call(self._value(decorator), Arguments((defined,)))
                self._scope.set(node.name, defined)
            case ast.ClassDef():
                self._program.doubt("defines a class as it runs")
            case _:
                self._parts_of(node, NOTHING)

    def _parts_of(self, node: ast.AST, subject: References) -> None:
        """For statements that bind nothing, or only names in patterns."""
        if isinstance(node, ast.MatchClass):
            subject |= self._attributes.get(subject, ANY_FIELD)
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                self._block([child])
            elif isinstance(child, ast.expr):
                subject |= self._value(child)
            else:
                if isinstance(child, ast.pattern) and (name := getattr(child, "name", None)):
                    held = elements(subject)
                    self._scope.set(name, subject | held | elements(held), replaces=False)
                self._parts_of(child, subject)

    def _return(self, values: References) -> None:
        self._program.grow(self._function.results, "return", values)

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        attributes, scope = self._attributes, self._scope
        for alias in node.names:
            if isinstance(node, ast.Import):
                found = attributes.module(alias.name)
                top = alias.name.partition(".")[0]
                scope.set(alias.asname or top, found if alias.asname else attributes.module(top))
            else:
                package = self._function.namespace.get("__package__")
                name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                module = attributes.module(name)
                scope.set(alias.asname or alias.name, module and attributes.get(module, alias.name))

    def _define(self, node: source.FunctionNode, name: str) -> References:
        program, outer = self._program, self._function
        if (function := program.functions.get(node)) is None:
            function = Function(
                node, f"{outer.name}.{name}", outer.filename, outer.namespace, outer
            )
            program.add_function(node, function)
        outer.has_inner_functions = True
        function.is_optional &= outer.is_optional
        spec = node.args
        ordered = reversed([*spec.posonlyargs, *spec.args])
        defaults = zip(ordered, reversed(spec.defaults), strict=False)
        for parameter, default in (*defaults, *zip(spec.kwonlyargs, spec.kw_defaults, strict=True)):
            program.grow(function.parameters, parameter.arg, self._value(default))
        return program.reference_to(function)

    # Assignments

    def _assign_from(self, target: ast.expr, value: ast.expr, *, is_only: bool = True) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            parts = (*target.elts, *value.elts)
            is_plain = not any(isinstance(each, ast.Starred) for each in parts)
            if is_plain and len(target.elts) == len(value.elts):
                for part, values in zip(target.elts, [*map(self._value, value.elts)], strict=True):
                    self._assign(part, values)
                return
        is_alias = not is_only or isinstance(value, (ast.Name, ast.Attribute))
        if isinstance(target, ast.Attribute) and is_alias:
            self._program.has_changed |= target.attr not in self._program.alias_fields
            self._program.alias_fields.add(target.attr)
        if isinstance(target, ast.Name) and is_only and source.is_new_container(value):
            self._scope.set_new_container(target.id, self._value(value))
        else:
            self._assign(target, self._value(value))

    def _assign(self, target: ast.expr, values: References, *, replaces: bool = True) -> None:
        match target:
            case ast.Name(id=name):
                self._scope.set(name, values, replaces=replaces)
            case ast.Attribute(value=owner, attr=name):
                self._set_attribute(self._owner(owner), name, values)
            case ast.Subscript(value=container, slice=index):
                owners, keys = self._owner(container), self._value(index)
                self._program.note_writes(_having(owners, _ITEM_METHODS[type(target.ctx)]))
                self._calls.special_method("__setitem__", NOTHING, keys, values)
                stored = inside(values, label=source.constant(index))
                if any(isinstance(each, ast.Slice) for each in getattr(index, "elts", [index])):
                    stored = copied(_objects(values))
                self._store_in(container, stored | inside(keys - SLICE))
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for part in parts:
                    self._assign(part, self._elements(values), replaces=replaces)
            case ast.Starred(value=rest):
                self._assign(rest, inside(values), replaces=replaces)

    def _set_attribute(self, owners: References, name: str, values: References) -> None:
        program = self._program
        program.note_writes(owners, name)
        if name == "__dict__":  # Every later assignment writes to it.
            program.note_writes(values)
            self._attributes.update(copied(values))
        if name in program.library_names and name not in libraries.READ_ONLY_FIELDS:
            program.note_writes(of_kind(_mutable_only(values), Kind.CONTAINER, Kind.ARRAY))
        program.has_changed |= name not in program.fields
        program.fields.setdefault(name, NOTHING)
        program.grow(program.fields, name, values)
        for _, member in program.members.get(name, ()):
            if isinstance(member, property) or is_descriptor(member):
                setter = getattr(member, "fset" if isinstance(member, property) else "__set__", 0)
                self._calls.call(refer(setter, name), Arguments((NOTHING, values)), is_method=True)

    def _store_in(self, container: ast.expr, held: References) -> None:
        """Notes that one of the env's own containers now holds more. ``held`` is inside it."""
        program, scope = self._program, self._scope
        arrays = program.array_fields | source.number_arrays(self._function.node) if held else ()
        if not held or source.array_key(container) in arrays:
            return
        match container:
            case ast.Attribute(attr="__dict__") | ast.Call(func=ast.Name(id="vars")):
                self._attributes.update(held)
            case ast.Attribute(attr=name) if name not in program.alias_fields:
                program.grow(program.fields, name, held)
            case ast.Subscript(value=outer, slice=index):
                self._store_in(outer, inside(held, label=source.constant(index)))
            case ast.Call(func=ast.Attribute(value=outer, attr="get" | "setdefault")):
                self._store_in(outer, inside(held))
            case ast.Name(id=name) if name in scope.new_containers:
                scope.set_new_container(name, held, replaces=False)
            case _:
                program.grow(program.fields, ANY_CONTAINER, held)

    # Expressions

    def _owner(self, node: ast.expr) -> References:
        """The value of what stands before a dot or a bracket, which makes no alias of it."""
        if isinstance(node, ast.Name):
            return self._calls.used(self._scope.load(node.id))
        return self._value(node)

    def _value(self, node: ast.expr | None) -> References:
        match node:
            case None:
                return NOTHING
            case ast.Constant(value=value):
                return refer(value, "an id")
            case ast.Name(id=name):
                found = self._owner(node)
                self._scope.new_containers.discard(name)
                return found
            case ast.Attribute(value=owner, attr=name):
                if name == "shuffle" and isinstance(owner, ast.Attribute):
                    self._program.doubt("keeps a method that changes whatever it is given")
                return self._attributes.get(self._owner(owner), name)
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
            case ast.BinOp(left=left, op=operator, right=right):
                first, second = self._value(left), self._value(right)
                result = self._operate(f"__{_name_of(operator)}__", first, second)
                # To add or repeat containers gives a new one with the same elements.
                return result | copied(_objects(first | second))
            case ast.Dict(keys=keys, values=values):
                return union(map(self._entry, keys, values))
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                with self._scope.comprehension(node.generators):
                    for loop in node.generators:
                        found = self._elements(self._value(loop.iter))
                        self._assign(loop.target, found, replaces=False)
                    return inside(union(map(self._value, _operands(node))))
        found = union(map(self._value, _operands(node)))
        if isinstance(node, (ast.Yield, ast.YieldFrom)):
            self._return(inside(found) | found)
        if isinstance(node, (ast.BoolOp, ast.Await)):
            return found
        is_scalar = isinstance(node, (ast.Compare, ast.UnaryOp, ast.JoinedStr, ast.FormattedValue))
        return NOTHING if is_scalar else inside(found)

    def _entry(self, key: ast.expr | None, value: ast.expr) -> References:
        if key is None:
            return copied(self._value(value))
        return inside(self._value(key)) | inside(self._value(value), label=source.constant(key))

    def _operate(self, method: str, left: References, right: References) -> References:
        result = self._calls.special_method(method, left, right)
        return result | self._calls.special_method(f"__r{method[2:]}", right, left)

    def _elements(self, containers: References, key: Any = None, dimensions: int = 1) -> References:
        found = elements(containers, key, dimensions=dimensions)
        found |= self._calls.special_method("__getitem__", containers)
        iterators = self._calls.special_method("__iter__", containers)
        return self._calls.used(found | iterators | elements(iterators))

    def _subscript(self, node: ast.Subscript) -> References:
        containers, index = self._owner(node.value), node.slice
        parts = index.elts if isinstance(index, ast.Tuple) else [index]
        slices = sum(isinstance(part, ast.Slice) for part in parts)
        is_irregular = of_kind(self._value(index), Kind.SLICE) or any(map(_adds_axes, parts))
        if not slices and not is_irregular:
            return self._elements(containers, source.constant(index), len(parts))
        tables = frozenset(each for each in containers if each.is_table)
        others = copied(containers - tables) | (SLICE if of_kind(containers, Kind.SLICE) else set())
        if is_irregular:
            return others | {each.part() for each in tables} | self._elements(containers - tables)
        return others | elements(tables, dimensions=len(parts) - slices)

    def _arguments(self, node: ast.Call) -> Arguments:
        starred = [at for at, each in enumerate(node.args) if isinstance(each, ast.Starred)]
        count = starred[0] if starred else len(node.args)
        positional = tuple(map(self._value, node.args[:count]))
        loose = union(map(self._value, node.args[count:]))
        named = []
        for keyword in node.keywords:
            values = self._value(keyword.value)
            if keyword.arg is None:
                for each in copied(values):
                    held = elements(frozenset([each]))
                    named += [(each.label, held)] if each.label else []
                    loose |= NOTHING if each.label else held
            elif source.constant(keyword.value) is not _HARMLESS.get(keyword.arg, ...):
                named.append((keyword.arg, values))
        return Arguments(positional, tuple(named), loose)

    def _call(self, node: ast.Call) -> References:
        arguments, function = self._arguments(node), node.func
        name = source.last_name(function)
        if name in libraries.STORES_IN_ARGUMENT and node.args:
            self._store_in(node.args[0], inside(union(arguments.positional[1:])))
        if not isinstance(function, ast.Attribute):
            if name in _REFLECTION and self._scope.is_builtin(name):
                return self._reflect(name, node, arguments)
            return self._calls.call(self._value(function), arguments)
        owners = self._owner(function.value)
        is_module = bool(owners) and all(each.kind is Kind.MODULE for each in owners)
        if name in libraries.STORING_METHODS and not is_module:
            is_bulk = name.startswith(("extend", "update"))
            held = arguments.as_mapping() if is_bulk else inside(arguments.everything)
            self._store_in(function.value, held)
        key = source.constant(node.args[0]) if node.args and name in ("get", "pop") else None
        return self._calls.method(owners, name, arguments, key)

    def _reflect(self, builtin: str, node: ast.Call, arguments: Arguments) -> References:
        attributes, parameters = self._attributes, self._scope.parameters
        owners, _, value = (*arguments.positional, NOTHING, NOTHING, NOTHING)[:3]
        named = node.args[1] if len(node.args) > 1 else node
        name = str(source.constant(named) or ANY_FIELD)
        if builtin == "getattr":
            is_hook = self._function.name.endswith(".__getattr__")
            if is_hook and not owners and source.last_name(named) in parameters[1:]:
                return value  # It passes the name on, and own attributes are found by name alone.
            return attributes.get(owners, name) | value
        if builtin in ("vars", "type"):
            return attributes.get(owners, "__dict__" if builtin == "vars" else "__class__")
        if builtin == "super":
            return self._scope.load(parameters[0]) if parameters else NOTHING
        if builtin == "slice":
            return SLICE
        self._set_attribute(owners, name, value)
        return NOTHING


def _operands(node: ast.AST) -> Iterable[ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.expr):
            yield child
        elif isinstance(child, ast.comprehension):
            yield from (ast.UnaryOp(ast.Not(), test) for test in child.ifs)


def _name_of(operator: ast.operator) -> str:
    """As in the name of its special method."""
    return _OPERATORS.get(type(operator), type(operator).__name__.lower())


def _adds_axes(index: ast.expr) -> bool:
    is_constant = isinstance(index, ast.Constant) and index.value in (None, ...)
    return is_constant or source.last_name(index) == "newaxis"


def _having(references: References, method: str) -> References:
    """Those that may have this method. On any other, the operation changes nothing in place."""
    return frozenset(e for e in references if e.is_part or hasattr(type(e.value), method))


def _objects(references: References) -> References:
    """Without arrays, whose numbers an operation copies."""
    return frozenset(each for each in references if not each.is_table)


def _mutable_only(references: References) -> References:
    return frozenset(e for e in references if not isinstance(e.value, (tuple, frozenset)))
