"""Which of the script's values an env needs, so that a restore leaves the others alone.

An env often holds the script's whole configuration, with the learner's settings and the job's
names and secrets, and reads a few fields.
"""

from __future__ import annotations

import argparse
import ast
import collections
import dataclasses
import functools
import os
import re
import types
from typing import Any

from fastenv._common.introspection import module_of
from fastenv._isolation.source import constant, last_name, unmangled
from fastenv._snapshot.state import places
from fastenv._snapshot.state.bytecode import APPENDS
from fastenv._snapshot.state.objects import attributes_of, native_base
from fastenv._snapshot.state.survey import Survey

_JOB_NAMES = re.compile(
    r"""(^|[_-])(slurm | pbs | lsb | cuda | nccl | omp | wandb | gpus? | device | mujoco_gl | pid
    | job_?(id|name) | (local|global|node)_rank | ^rank$ | world_size | ^display$
    | host(name)? | addr | port$ | ur[li]
    | (log|out|output|save|run|exp|checkpoint)_?(dir|folder|path|file|name|id)
    | (api|access|private)[_-]?key | (^|(api|access|auth|hf)_?)token$ | secret_key | secret$
    | passw(or)?d | auth(orization)? | credentials?)($|[_-])""",
    re.VERBOSE | re.IGNORECASE,
)
_COUNTS = re.compile("(n|num|max|min)_", re.IGNORECASE)  # Such as NUM_GPUS in a scheduling env.
_JOB_TEXTS = re.compile(r"^\w+://|(?=[^\W_]*\d)(?=[^\W_]*[a-z])[^\W_]{20}")  # An address or a key.
# Their methods read no attribute of a subclass's.
_BASES = ("builtins", "typing", "abc", "gymnasium.core", "gym.core", "pettingzoo.utils.env")
_TABLES = (dict, list, set, collections.deque)


def is_jobs(name: object, value: object) -> bool:
    """Whether it tells where or as what the job runs, or may be a secret."""
    if isinstance(value, str) and (os.path.isabs(value) or _JOB_TEXTS.search(value[:256])):
        return True
    is_named = isinstance(name, str) and _JOB_NAMES.search(name) and not _COUNTS.match(name)
    return bool(is_named) and places.is_plain(value)


class Reads:
    """``held`` are the env's layers and the objects in their attributes."""

    def __init__(self, survey: Survey, held: list[Any]) -> None:
        self._survey, self._held = survey, held

    def fields_of(self, value: Any) -> list[str] | None:
        """The keys or attributes that steps and resets use. None if they may use all of it."""
        cls, survey = type(value), self._survey
        is_record = cls in (argparse.Namespace, types.SimpleNamespace) or (
            dataclasses.is_dataclass(cls) and native_base(cls) is object
        )
        if not (is_record or cls in _TABLES) or self._hides_reads:
            return None
        if is_record:
            if survey.calls_packages or not places.is_record(value, survey.is_users):
                return None
            parts = attributes_of(value)
            read, stored = parts.keys() & survey.played_attributes, survey.stored_names
        else:
            uses, parts = self._uses_of(value), value
            if uses is None or any(kind in ("computed", "other") for kind, _ in uses):
                return None
            read, stored = ({key for kind, key in uses if kind == k} for k in ("read", "stored"))
            if (read or stored) and cls is not dict:  # A test for an item.
                return None
        return sorted(stored | {name for name in read if not is_jobs(name, parts.get(name))})

    def has_computed_keys(self, value: Any) -> bool:
        """Whether steps look into a table by more than the keys that their code spells."""
        return any(kind == "computed" for kind, _ in self._uses(self._names[id(value)]))

    def _uses_of(self, value: Any) -> set[tuple[str, Any]] | None:
        names = self._names[id(value)]
        is_known = names and None not in names and not names & self._survey.names_without_source()
        return self._uses(names) if is_known else None

    def _uses(self, names: set[Any]) -> set[tuple[str, Any]]:
        """Also those under the names that it is assigned or passed to."""
        pending, found = [unmangled(name) for name in names if name], set()
        for name in pending:
            for _, tree in self._survey.trees(None):
                for kind, what in _uses_in(tree).get(name, ()):
                    others = [what] if kind == "alias" else []
                    if kind == "argument":
                        others = [name for _, name in self._survey.parameters_for(*what)]
                    pending += set(others) - set(pending)
                    found |= set() if others else {("other" if kind == "argument" else kind, what)}
        return found

    @functools.cached_property
    def _hides_reads(self) -> bool:
        """Whether steps find attributes by computed names."""
        return any(
            last_name(node) in ("vars", "__dict__", "asdict", "astuple")
            or (
                isinstance(node, ast.Call)
                and last_name(node.func) == "getattr"
                and not constant(node.args[1 % len(node.args)])
            )
            for _, tree in self._survey.trees({"getattr", "vars", "__dict__", "asdict", "astuple"})
            for node in ast.walk(tree)
        )

    @functools.cached_property
    def _names(self) -> dict[int, set[Any]]:
        """What each table is called. None stands for a holder whose code was not read."""
        survey, names = self._survey, collections.defaultdict[int, set[Any]](set)
        tables = {id(each) for each in self._held if type(each) in _TABLES}
        holders = [(v, places.parts_of(v)) for v in self._held if type(v).__module__ != "builtins"]
        # Pickling makes a dict of each object's attributes, which is no other holder.
        copies = {tuple(map(id, parts.values())) for _, parts in holders}
        for each in self._held:
            if type(each) in (dict, list, tuple):
                inside = tuple(map(id, each.values() if type(each) is dict else each))
                for key in () if inside in copies else tables.intersection(inside):
                    names[key].add(None)
        holders += [(survey.objects[key], survey.parts[key]) for key in survey.played]
        for holder, parts in holders:
            if survey.roots.get(id(holder)) != ("factory",):
                for (kind, name), part in parts.items():
                    if type(part) in _TABLES:
                        is_read = kind == "attribute" and self._is_read(holder)
                        names[id(part)].add(name if is_read else None)
        return names

    def _is_read(self, holder: Any) -> bool:
        bases = (base for base in type(holder).__mro__ if module_of(base) not in _BASES)
        return id(holder) in self._survey.roots or (
            id(type(holder)) in self._survey.played
            and all(id(base) in self._survey.played for base in bases)
        )


@functools.lru_cache(4096)
def _uses_in(tree: ast.AST) -> dict[str, list[tuple[str, Any]]]:
    """What a function does with each variable or attribute."""
    uses: dict[Any, list[tuple[str, Any]]] = collections.defaultdict(list)
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    for node, parent in parents.items():
        if isinstance(node, ast.Constant) and isinstance(parent, ast.Call):  # As for getattr.
            uses[node.value].append(("other", None))
        elif name := last_name(node):
            is_assigned = isinstance(getattr(node, "ctx", None), ast.Store)
            if not is_assigned or isinstance(parent, ast.AugAssign):
                uses[name].append(_use(node, parent, parents.get(parent)))
    return uses


def _use(node: ast.AST, parent: ast.AST, outer: ast.AST | None) -> tuple[str, Any]:
    match parent, outer:
        case (ast.Attribute(_, method), ast.Call()) if method in APPENDS:
            return "none", None
        case (ast.Compare(_, [ast.Is() | ast.IsNot()]), _):
            return "none", None
        case (ast.Subscript(_, key) | ast.Compare(key, [ast.In() | ast.NotIn()]), _) | (
            ast.Attribute(_, "get"),
            ast.Call(_, [key, *_]),
        ) if key is not node:
            kind = "read" if isinstance(getattr(parent, "ctx", ast.Load()), ast.Load) else "stored"
            return (kind, constant(key)) if type(constant(key)) is str else ("computed", None)
        case (ast.Attribute(_, "items" | "values" | "keys") | ast.For() | ast.comprehension(), _):
            return "computed", None
        case (ast.Assign([ast.Name() | ast.Attribute() as target]), _):
            return "alias", last_name(target)
        case (ast.Call() as call, _) | (ast.keyword(), ast.Call() as call):
            return "argument", (call, node)
    return "other", None
