"""The variables that one function sees, during one pass over it."""

from __future__ import annotations

import ast
import builtins
import contextlib
import sys
from collections.abc import Iterator

from fastenv._isolation.program import ANY_CONTAINER, Function, Program
from fastenv._isolation.references import NOTHING, References, refer


class Scope:
    def __init__(self, program: Program, function: Function) -> None:
        self._program, self._function = program, function
        spec = function.node.args
        parameters = [*spec.posonlyargs, *spec.args, *spec.kwonlyargs, spec.vararg, spec.kwarg]
        self.parameters = [each.arg for each in parameters if each is not None]
        self.locals: dict[str, References] = {}
        self.outer: dict[str, bool] = {}  # Names declared global (True) or nonlocal.
        self.new_containers: set[str] = set()  # Variables whose container has no other name yet.
        self._branches = 0

    @contextlib.contextmanager
    def branch(self) -> Iterator[None]:
        self._branches += 1
        yield
        self._branches -= 1

    @contextlib.contextmanager
    def comprehension(self, loops: list[ast.comprehension]) -> Iterator[None]:
        """Its variables hide others only inside it."""
        nodes = [node for loop in loops for node in ast.walk(loop.target)]
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        hidden = {name: self.locals[name] for name in names & self.locals.keys()}
        yield
        for name in names:
            self.locals.pop(name, None)
        self.locals |= hidden

    def set(self, name: str, values: References, *, replaces: bool = True) -> None:
        program, function = self._program, self._function
        self.new_containers.discard(name)
        if self.outer.get(name):
            module = sys.modules.get(function.namespace.get("__name__", ""))
            program.note_assignment(module, name, f"the global {name}")
        elif name in self.outer:
            holder = self._holder_of(name)
            if holder is not None and name in holder.cells:
                program.note_assignment(holder.cells[name], "cell_contents", f"the variable {name}")
            elif holder is not None:
                program.grow(holder.variables, name, values)
        else:
            is_sure = replaces and self._branches == 0
            self.locals[name] = values if is_sure else values | self.locals.get(name, NOTHING)
            function.variables.setdefault(name, NOTHING)
            program.grow(function.variables, name, values)

    def set_new_container(self, name: str, values: References, *, replaces: bool = True) -> None:
        may_be_alias = self._branches and name in self.locals and name not in self.new_containers
        self.set(name, values, replaces=replaces)
        if not may_be_alias and name not in self.outer:
            self.new_containers.add(name)

    def load(self, name: str) -> References:
        function = self._function
        if name in self.locals:
            found = function.variables[name] if function.has_inner_functions else self.locals[name]
        elif not self.outer.get(name) and (holder := self._holder_of(name)) is not None:
            found = holder.variables.get(name, NOTHING) | holder.closure.get(name, NOTHING)
        else:
            return refer(function.namespace.get(name, vars(builtins).get(name)), name)
        is_code = bool(found) and not any(each.is_data or each.depth for each in found)
        if is_code or name in self.new_containers:
            return found
        return found | self._program.fields.get(ANY_CONTAINER, NOTHING)

    def is_builtin(self, name: str) -> bool:
        return self.load(name) == refer(vars(builtins)[name], name)

    def _holder_of(self, name: str) -> Function | None:
        """The function in whose scope or closure a name that is not local is found."""
        function: Function | None = self._function
        while function is not None:
            is_variable = function is not self._function and name in function.variables
            if is_variable or name in function.cells:
                return function
            function = function.parent
        return None
