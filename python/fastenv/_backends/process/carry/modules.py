"""The attributes of modules and classes that differ from what a fresh import gives."""

from __future__ import annotations

import contextlib
import functools
import importlib
import marshal
import os
import pickle
import subprocess
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import fastenv._core as _core
from fastenv._backends.process.carry import fingerprints
from fastenv._backends.process.carry.fingerprints import Fingerprints, Path, fingerprint
from fastenv._backends.process.carry.reach import Reach
from fastenv._backends.process.carry.switches import ScriptPickler
from fastenv._backends.process.launch import interpreter_command, setup_file
from fastenv._common.errors import summary_of
from fastenv._common.introspection import is_installed, module_of, package_of
from fastenv._worker.recipe import FORK_ADVICE

_CODE = (types.FunctionType, type, staticmethod, classmethod, property)
_PLAIN = (type(None), bool, int, float, str, bytes, tuple, list, dict, set, frozenset)

# By module. None for one that a clean interpreter cannot import.
_fresh: dict[str, Fingerprints | None] = {}


class Change(NamedTuple):
    module: str
    path: Path
    value: Any
    expected: bytes | None = None  # For code, whose pickle may be only its name.
    is_deleted: bool = False
    held: tuple[Any, ...] = ()  # A function's defaults and closure, which its name does not carry.

    @property
    def name(self) -> str:
        return ".".join((self.module, *self.path))


class _ChangePickler(ScriptPickler):
    """``functools.wraps`` gives a patch the name of what it replaces, so that name will not do."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.FunctionType:
            module = module_of(value)
            if value.__module__ != module and not is_installed(module):
                return self._dynamic_function_reduce(value)
        return super().reducer_override(value)


def _dumps(value: object) -> bytes:
    return _ChangePickler().dumps(value)


def pickle_changes(reach: Reach) -> tuple[list[str], bytes]:
    """Their names, and the changes. Raises if one that the envs may use cannot be sent."""
    changes: dict[str, Change] = {}
    while found := [each for each in _changes_in(reach) if each.name not in changes]:
        changes |= {each.name: each for each in found}
        reach.add(each.value for each in found)  # A patch may use further modules.
    carried = []
    for change in changes.values():
        try:
            _dumps(change)
            carried.append(change)
        except Exception as error:
            if _is_needed(change, reach):
                raise pickle.PicklingError(
                    f"the script changed {change.name}, which the envs may use, and its value "
                    f"cannot be pickled for a worker ({summary_of(error)}). {FORK_ADVICE}"
                ) from error
    return [each.name for each in carried], _dumps(carried)


def _is_needed(change: Change, reach: Reach) -> bool:
    is_users = not is_installed(change.module) or _is_users_code(change.value)
    return is_users and (change.path[-1] in reach.names or isinstance(change.value, _CODE))


def _is_users_code(value: Any) -> bool:
    value = getattr(value, "__func__", value) if isinstance(value, _CODE) else value
    is_code = isinstance(value, (types.FunctionType, type))
    return not is_installed(module_of(value if is_code else type(value)))


def _changes_in(reach: Reach) -> Iterator[Change]:
    names = [name for name in list(sys.modules) if name in reach.modules and name != "__main__"]
    _import_afresh([name for name in names if name not in _fresh])
    for name in names:
        if (fresh := _fresh[name]) is None:
            continue
        now = dict(fingerprints.attributes_of(sys.modules[name]))
        for path, value in now.items():
            is_in_new_class = len(path) > 1 and path[:-1] not in fresh
            if is_in_new_class or not _may_matter(name, path, value, reach):
                continue
            if fresh.get(path) != (own := fingerprint(value)):
                expected = own if isinstance(value, _CODE) else None
                yield Change(name, path, value, expected, held=_held_by(value))
        for path in fresh.keys() - now.keys():
            is_own = len(path) == 1 or any(each[:-1] == path[:-1] for each in now)
            if is_own and path[-1] in reach.names and not is_installed(name):
                yield Change(name, path, None, is_deleted=True)


def _function_of(value: Any) -> types.FunctionType | None:
    function = value.__func__ if isinstance(value, (staticmethod, classmethod)) else value
    return function if type(function) is types.FunctionType and _is_users_code(function) else None


def _held_by(value: Any) -> tuple[Any, ...]:
    if (function := _function_of(value)) is None:
        return ()
    cells = {}
    for at, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # It is empty.
            if not isinstance(cell.cell_contents, _CODE):
                cells[at] = cell.cell_contents
    return function.__defaults__, function.__kwdefaults__, cells


def _restore_held(value: Any, held: tuple[Any, ...]) -> None:
    if held:
        function: Any = getattr(value, "__func__", value)
        function.__defaults__, function.__kwdefaults__, cells = held
        for at, content in cells.items():
            function.__closure__[at].cell_contents = content


def _may_matter(module: str, path: Path, value: Any, reach: Reach) -> bool:
    """A library's private data, and its objects, are its own business: mostly caches and handles.

    That does not hold for a package of envs, whose settings may take any form.
    """
    if value is gym.registry:
        return False
    is_mentioned = path[-1] in reach.names
    if not is_installed(module):
        return is_mentioned or len(path) > 1 or not isinstance(value, _CODE)
    if _is_users_code(value):
        return is_mentioned or len(path) > 1
    if module.startswith("gym.") and path == ("registry",):
        return True
    if not is_mentioned or module.partition(".")[0] in sys.stdlib_module_names:
        return False
    if reach.follows(module):
        holders = (module.partition(".")[0], "argparse", "types", "collections")
        is_record = package_of(type(value)) in holders
        return is_record or isinstance(value, (*_PLAIN, *_CODE, np.ndarray, np.generic))
    return not path[-1].startswith("_") and isinstance(value, (*_PLAIN, *_CODE))


def _import_afresh(names: list[str]) -> None:
    """In this process's environment, so that what a worker's own variables change stays its own."""
    if not names:
        return
    with (
        setup_file(pickle.dumps((names, sys.argv))) as setup,
        open(_core.anonymous_file(), "rb") as result,
        open(_core.anonymous_file(), errors="replace") as complaints,
    ):
        ended = subprocess.run(
            interpreter_command(fingerprints.__name__, setup.fileno(), [result.fileno()]),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=complaints,
            pass_fds=(setup.fileno(), result.fileno()),
        )
        if not (size := os.fstat(result.fileno()).st_size):
            own = [name for name in names if not is_installed(name)] or names
            complaints.seek(0)
            raise pickle.PicklingError(
                f"a new interpreter died as it imported {', '.join(own):.300}, so what the script "
                f"changed there is not known. {FORK_ADVICE}\nIts exit code was "
                f"{ended.returncode}, and its stderr ended with:\n{complaints.read()[-2000:]}"
            )
        found = marshal.loads(os.pread(result.fileno(), size, 0))
    _fresh.update({name: found.get(name) for name in names})


def apply_changes(names: list[str], pickled: bytes) -> str | None:
    """Returns why that failed, if it did."""
    name = ", ".join(names)
    try:
        changes: list[Change] = pickle.loads(pickled)
        # All are imported first, as they were in the script before it changed any.
        modules = [importlib.import_module(change.module) for change in changes]
        for change, module in zip(changes, modules, strict=True):
            name = change.name
            holder = functools.reduce(getattr, change.path[:-1], module)
            _restore_held(change.value, change.held)
            if change.is_deleted:
                delattr(holder, change.path[-1])
            elif change.expected not in (None, fingerprint(change.value)):
                raise ValueError("a function that it wraps was changed in place")
            else:
                setattr(holder, change.path[-1], change.value)
    except Exception as error:
        return (
            f"the script changed {name:.500}, and a worker cannot do the same "
            f"({summary_of(error)}). {FORK_ADVICE}"
        )
    return None
