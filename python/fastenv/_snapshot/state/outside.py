"""State outside the env's own attributes: globals, class attributes and closures.

Two things are saved. An attribute that points at such an object is saved as a path to it, so that
``tile is GOAL`` still holds. And what the env's code changes there as it plays is saved, and
written back in place. The record has one entry for each:

    {"path": ..., "value": ...}          a number, a string or a tuple of such
    {"path": ..., "class": ...}          an object; its contents are among the record's values,
                                         or only those that "fields" names
    {"path": ..., "name": ...}           a variable of a module, a class or a function; likewise
"""

from __future__ import annotations

import collections
import enum
import functools
import logging
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium

from fastenv._common.errors import SnapshotError
from fastenv._common.global_streams import NUMPY_GENERATOR, PYTHON_GENERATOR, torch_generator
from fastenv._common.introspection import package_of
from fastenv._isolation import Findings, inspect_env
from fastenv._snapshot.state import code, contents, given, places
from fastenv._snapshot.state.layers import start_generator
from fastenv._snapshot.state.objects import attributes_of, full_name, replace_attributes
from fastenv._snapshot.state.places import MISSING, Path
from fastenv._snapshot.state.settings import Reads
from fastenv._snapshot.state.survey import Survey

Entry = dict[str, Any]
Write = tuple[str, bool, Callable[[], Any]]  # A name, whether steps change it, what restores it.

_CODE = (type, types.FunctionType, types.ModuleType, enum.Enum)
_NEVER_STATE = (logging.Logger, type(threading.Lock()), type(threading.RLock()))
# Larger code can take minutes to analyze, so all that it names is saved instead.
_MAX_FUNCTIONS, _MAX_MODULES = 120, 20
_FINDINGS_KEPT = 16
_findings: dict[frozenset[int], tuple[list[Any], Findings]] = {}


class Outside:
    """Chooses the entries for one env, whose attributes hold the objects in ``met``.

    Attributes:
        objects: What each entry refers to; for a variable, its holder.
    """

    def __init__(
        self, env: Any, factory: Any, survey: Survey, met: dict[int, Any], *, is_shared: bool
    ) -> None:
        self.entries: list[Entry] = []
        self.objects: list[Any] = []
        self.survey = survey
        self.reads = Reads(survey, [*survey.layers, *met.values()])
        self._numbers: dict[int, int] = {}
        self._functions = [factory] if ("factory",) in survey.roots.values() else []
        # The script may change what is inside an object from the factory, so paths into it may
        # not last. Only a part that the env's own attributes hold is found by one.
        self._looks_into_given = True
        # Envs that share a process cannot each put their own copies into one table. So where a
        # table only might be changed, what it holds is still found by its path.
        self._trusts_tables = is_shared and _is_large(survey)
        self._written, self._assigned = self._find_changes(env, met)
        self._paths = self._find_paths()
        for key, path in self._paths.items():
            if key in self._written and not (self._trusts_tables and _is_inside_given(path)):
                self._add(survey.objects[key], path)
            for name in sorted(self._assigned.get(key, ())):
                self.entries.append({"path": path, "name": name, "is changed": True})
                self.objects.append(survey.objects[key])

    def number_of(self, value: Any) -> int | None:
        """The entry that stands for ``value``, if it is outside the env."""
        key = id(value)
        # No later code can compare with what only a constructor names, so a copy of that serves.
        is_named = key in self._paths and key not in self.survey.only_in_constructors
        if is_named and _is_inside_given(self._paths[key]):
            is_named = self._looks_into_given
        if is_named and key not in self._numbers and key not in self.survey.roots:
            is_plain = places.is_plain(value)
            if not _is_singleton(value) if is_plain else self._keeps_identity(value):
                self._add(value, self._paths[key])
        return self._numbers.get(key)

    def add_all(self, values: Iterable[Any]) -> None:
        """Adds an entry for each that is outside the env."""
        self._looks_into_given = False
        for value in values if self._paths else ():
            self.number_of(value)
        self._looks_into_given = True

    def add_given(self, given: dict[str, Any]) -> None:
        """Those that the survey lacks are saved whole, and the env is taken to change them."""
        for name, value in given.items():
            if id(value) not in self.survey.played:
                self._written.add(id(value))
                self._add(value, (("factory",), ("attribute", name)))

    def saves(self, holder: int, step: places.Step, part: Any) -> bool:
        """Whether an entry has what is in this place."""
        is_object = id(part) in self._numbers and not places.is_plain(part)
        return is_object or step[1] in self._assigned.get(holder, ())

    def holders(self) -> set[int]:
        """The objects that the entries' paths lead through."""
        inner = (entry["path"] for entry in self.entries if "value" not in entry)
        paths = {path[:stop] for path in inner for stop in range(2, len(path) + 1)}
        return {key for key, path in self._paths.items() if path in paths} if paths else set()

    def values(self) -> Iterator[tuple[str, Any]]:
        """The name and the value to save for each entry, with those that saving them adds."""
        self._looks_into_given = False
        for entry, value in zip(self.entries, self.objects, strict=True):
            if "value" not in entry:
                yield _name_of(entry), _read(entry, value)
        self._looks_into_given = True

    def aliases(self, met: dict[int, Any]) -> list[Any]:
        """All that is inside the changed tables, if the env's attributes (``met``) hold some."""
        inside: dict[int, Any] = {}
        pending = [
            part
            for key in self._paths
            for step, part in self.survey.parts[key].items()
            if self._may_change(key, step)
        ]
        while pending:
            value = pending.pop()
            is_text = type(value) is str and len(value) > 1  # It may be compared by identity.
            is_new = id(value) not in inside and id(value) not in self._paths
            if is_new and (is_text or self._is_data(value)):
                inside[id(value)] = value
                pending += self.survey.parts.get(id(value), {}).values()
        return list(inside.values()) if inside.keys() & met.keys() else []

    def changes_any(self, env: Any, values: list[Any]) -> bool:
        """Whether the env's code is found to change one of these, or has no source to tell by."""
        if _is_large(self.survey):
            return False
        findings = inspect_env(env, self._functions, exhaustive=True)
        changed = {id(each) for each in findings.written} | {id(x) for x, _ in findings.assigned}
        return not findings.is_complete or any(id(value) in changed for value in values)

    def _add(self, value: Any, path: Path) -> None:
        start_generator(value)
        self._numbers[id(value)] = len(self.entries)
        kind = {"value": value} if places.is_plain(value) else {"class": full_name(type(value))}
        self.entries.append({"path": path, "is changed": id(value) in self._written} | kind)
        if (fields := self.reads.fields_of(value)) is not None:
            self.entries[-1]["fields"] = fields
        self.objects.append(value)

    def _keeps_identity(self, value: Any) -> bool:
        return (
            contents.is_writable(value)
            or type(value) in (object, tuple, frozenset)
            or places.is_record(value, self.survey.is_users)
        )

    def _is_data(self, value: Any) -> bool:
        """Whether it, or something in it, could be changed."""
        if value is MISSING or places.is_plain(value) or issubclass(type(value), _CODE):
            return False
        if any(value is each for each in (PYTHON_GENERATOR, NUMPY_GENERATOR, torch_generator())):
            return False
        return not isinstance(value, _NEVER_STATE)

    def _may_change(self, holder: int, step: places.Step) -> bool:
        return (holder in self._written and not self._trusts_tables) or (
            step[0] == "attribute" and step[1] in self._assigned.get(holder, ())
        )

    def _find_paths(self) -> dict[int, Path]:
        """The shortest path to each object that does not lead through something that changes."""
        survey = self.survey
        paths: dict[int, Path] = {key: (root,) for key, root in survey.roots.items()}
        pending = collections.deque(paths)
        while pending:
            holder = pending.popleft()
            for step, part in survey.parts[holder].items():
                is_new = id(part) in survey.objects and id(part) not in paths
                if is_new and not self._may_change(holder, step):
                    paths[id(part)] = (*paths[holder], step)
                    pending.append(id(part))
        return paths

    def _find_changes(self, env: Any, met: dict[int, Any]) -> tuple[set[int], dict[int, set[str]]]:
        """The objects that steps and resets may change, and the variables that they may assign."""
        survey = self.survey
        written: set[int] = set()
        assigned: dict[int, set[str]] = collections.defaultdict(set)
        if not (survey.roots and self._could_change_any(met)):
            return written, assigned
        findings = _findings_for(env, self._functions, survey)
        changed = {id(value) for value in findings.written}
        for holder, name in findings.assigned:
            for key in self._keys_of(holder):
                if key not in survey.roots and not isinstance(holder, types.FunctionType):
                    changed.add(key)
                elif (key, name) in survey.played_names or name in survey.stored_names:
                    assigned[key].add(name)
        if not findings.is_complete:  # Anything that it names may be changed.
            changed |= {key for key in survey.played if not holds_handle(survey.parts[key])}
            for key, name in survey.played_names:
                value = survey.parts[key]["attribute", name]
                is_setting = name in survey.stored_by_calls and places.is_plain(value)
                if is_setting or (
                    name in survey.stored_names and not hasattr(type(value), "__get__")
                ):
                    assigned[key].add(name)
        for key in survey.played:
            for step, part in survey.parts[key].items():
                is_played = key not in survey.roots or (key, step[1]) in survey.played_names
                if not (is_played and id(part) in changed and self._is_data(part)):
                    continue
                if contents.is_writable(part) or places.is_record(part, survey.is_users):
                    written.add(id(part))
                elif isinstance(part, gymnasium.Space):
                    if findings.is_complete and "sample" in survey.played_attributes:
                        written.add(id(part))
                elif not _is_state_of_its_own(part):
                    continue
                elif key in survey.roots:  # It is restored by putting a copy in its place.
                    assigned[key].add(step[1])
                else:
                    written.add(key)
        for key, name in survey.keyed_globals:
            assigned[key].add(name)
        held = {
            id(value)
            for value in findings.written
            if id(value) in met and id(value) in survey.objects and self._keeps_identity(value)
        }
        return (written & survey.played) | held, assigned

    def _could_change_any(self, met: dict[int, Any]) -> bool:
        """Whether there is anything outside to change. If not, the slow analysis is skipped."""
        survey = self.survey
        if survey.keyed_globals or "__class__" in survey.played_attributes:
            return True
        for key in survey.played | (survey.objects.keys() & met.keys()):
            for step, part in survey.parts[key].items():
                if key in survey.roots and (key, step[1]) not in survey.played_names:
                    continue
                is_class = step[1] == "type" or id(part) in survey.roots
                is_stored = step[1] in survey.stored_names or step[1] in survey.stored_by_calls
                if is_class or type(part) is classmethod or is_stored:
                    return True
            value = survey.objects[key]
            if isinstance(value, gymnasium.Space):
                if "sample" in survey.played_attributes:
                    return True
                continue
            is_data = key not in survey.roots and self._is_data(value)
            if is_data and (self._keeps_identity(value) or _is_state_of_its_own(value)):
                return True
        return False

    def _keys_of(self, holder: Any) -> list[int]:
        """A function that was sent to a worker by value has its own copy of its module."""
        if isinstance(holder, types.ModuleType):
            roots = self.survey.roots.items()
            return [key for key, root in roots if root == ("module", holder.__name__)]
        return [id(holder)] if id(holder) in self.survey.played else []


def _is_inside_given(path: Path) -> bool:
    return path[0] == ("factory",) and len(path) > 2


def _is_singleton(value: Any) -> bool:
    return value in (None, (), "", b"") or (isinstance(value, int) and -5 <= value <= 256)


def _is_state_of_its_own(value: Any) -> bool:
    """Any other library object, such as a model or a progress bar, is the script's to manage."""
    if hasattr(type(value), "fileno"):
        return not getattr(value, "writable", bool)()
    is_queue = package_of(type(value)) in ("queue", "_queue", "multiprocessing")
    return hasattr(type(value), "__next__") or is_queue or package_of(type(value)) == "pandas"


def holds_handle(parts: dict[places.Step, Any]) -> bool:
    """An object with a lock or a file is taken for a logger or the like."""
    return any(isinstance(v, _NEVER_STATE) or hasattr(type(v), "fileno") for v in parts.values())


def _is_large(survey: Survey) -> bool:
    if survey.reaches_torch():  # The analysis would read torch's own code.
        return True
    prefixes = tuple(f"{package}." for package in survey.packages)
    module_count = sum(name.startswith(prefixes) for name in list(sys.modules))
    return survey.function_count > _MAX_FUNCTIONS or module_count > _MAX_MODULES


def _findings_for(env: Any, functions: list[Any], survey: Survey) -> Findings:
    """The analysis is slow, and is the same for as long as the code names the same objects."""
    if _is_large(survey):
        return Findings(is_complete=False)
    named = [survey.objects[key] for key, root in survey.roots.items() if root[1:]] + [
        part
        for key in survey.roots
        for (_, name), part in survey.parts[key].items()
        if name not in survey.stored_names and not places.is_plain(part)
    ]
    key = frozenset(map(id, named))
    if key not in _findings:
        if len(_findings) >= _FINDINGS_KEPT:
            del _findings[next(iter(_findings))]
        # The list keeps the ids valid.
        _findings[key] = named, inspect_env(env, functions, exhaustive=True)
    return _findings[key][1]


def _name_of(entry: Entry) -> str:
    return places.shown(entry["path"]) + (f".{entry['name']}" if "name" in entry else "")


def _variables(holder: Any) -> Any:
    return holder if type(holder) is dict else vars(holder)


def _read(entry: Entry, value: Any) -> Any:
    if "fields" in entry:
        parts = value if type(value) is dict else attributes_of(value)
        return {name: parts[name] for name in entry["fields"] if name in parts}
    if "name" not in entry:
        return contents.read(value)
    variables = _variables(value)
    return [variables[entry["name"]]] if entry["name"] in variables else []


def _write(entry: Entry, value: Any, saved: Any) -> None:
    name = entry.get("name")
    if "fields" in entry:
        parts = value if type(value) is dict else attributes_of(value)
        for field in set(entry["fields"]) - saved.keys():
            parts.pop(field, None)
        parts.update(saved)
        if parts is not value:
            replace_attributes(value, parts)
    elif name is None:
        contents.write(value, saved)
    elif type(value) is dict:
        value.pop(name, None)
        value.update((name, each) for each in saved)
    elif saved:
        setattr(value, name, saved[0])
    elif name in vars(value):
        delattr(value, name)


# Restoring


class Follower:
    """Follows paths in this process. One that leads nowhere gives ``MISSING``."""

    def __init__(self, finder: code.Finder, factory: Any) -> None:
        self._given = functools.cache(lambda: given.by_name(factory))
        self._globals = finder.find_globals
        self._class = functools.cache(finder.existing_class)
        self._parts: dict[int, dict[places.Step, Any]] = {}

    def __call__(self, path: Path, name: str | None = None) -> Any:
        """``name`` is a variable that a module's globals should have."""
        root, *steps = path
        value: Any
        if root[0] == "module":
            value = self._globals(root[1], steps[0][1] if steps else name)
        else:
            value = self._given() if root[0] == "factory" else self._class(root) or MISSING
        if steps and value is not MISSING:
            value = _variables(value).get(steps.pop(0)[1], MISSING)
        for step in steps:
            if id(value) not in self._parts:
                self._parts[id(value)] = places.parts_of(value)
            value = self._parts[id(value)].get(step, MISSING)
        return value


def find(entries: list[Entry], follow: Follower) -> list[Any]:
    """The live object for each entry."""
    found = []
    for entry in entries:
        value = follow(entry["path"])
        if "value" in entry:
            value = value if contents.are_equal(value, entry["value"]) else entry["value"]
        elif value is MISSING or entry.get("class") not in (None, full_name(type(value))):
            raise SnapshotError(
                f"The state refers to {places.shown(entry['path'])}, which this program lacks or "
                "has changed. Restore it with the code and the factory that it was saved with."
            )
        found.append(value)
    return found


def plan_writes(
    entries: list[Entry],
    objects: list[Any],
    load: Callable[[str], Any],
    is_trained: Callable[[Any], bool],
    *,
    rewrites_tables: bool,
) -> list[Write]:
    """One for each entry that differs now.

    ``load`` gives the next saved value. ``rewrites_tables`` includes equal tables too, so that they
    hold the same objects as the env's attributes.
    """
    writes: list[Write] = []
    for entry, value in zip(entries, objects, strict=True):
        if "value" in entry:
            continue
        name = _name_of(entry)
        saved = load(name)
        differs = not contents.are_equal(_read(entry, value), saved)
        if differs and is_trained(value):
            raise SnapshotError(
                f"The env shares {name} with an optimizer, and a restore would undo its training. "
                "Load the weights that it was saved with first, or give the env a copy."
            )
        if differs or (rewrites_tables and entry["is changed"]):
            if not entry.keys() & {"name", "fields"} and not contents.fits(value, saved):
                raise SnapshotError(
                    f"The state holds {name}, which has another size or cannot be written in this "
                    "program. Restore it with the code and data that it was saved with."
                )
            writes.append(
                (name, entry["is changed"], functools.partial(_write, entry, value, saved))
            )
    return writes
