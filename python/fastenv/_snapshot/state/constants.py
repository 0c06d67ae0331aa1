"""What an env's steps read outside the env, apart from all that ``outside`` saves.

That is the globals that they only read, their environment variables, and the tables and counters
of the other packages that they call. Any may differ in the process that the env is restored in.
Each is stored as (path, whether steps may change it, form, data). A large one is stored as a
digest, so a restore can only refuse it.
"""

from __future__ import annotations

import ast
import enum
import functools
import hashlib
import os
import pickle
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from fastenv._common.errors import SnapshotError
from fastenv._common.introspection import module_of, package_of
from fastenv._isolation.source import constant, last_name
from fastenv._snapshot.state import contents, places
from fastenv._snapshot.state.code import BoundedFile
from fastenv._snapshot.state.objects import inherits
from fastenv._snapshot.state.outside import Follower, Outside, Write, holds_handle
from fastenv._snapshot.state.places import MISSING, Path, Step
from fastenv._snapshot.state.references import UncapturableError
from fastenv._snapshot.state.settings import is_jobs
from fastenv._snapshot.state.survey import Survey, is_global_generator

Constant = tuple[Path, bool, str, Any]

# A package's table may be a cache, which a digest would refuse in every new process.
_MAX_BYTES, _MAX_PACKAGE_BYTES = 2**16, 2**22
_DATA_PACKAGES = ("builtins", "collections", "itertools", "random", "array", "numpy")
_NOT_DATA = ("__module__", "__doc__")
_SAMPLES = 16
_ENVIRON = ("module", "os"), ("attribute", "environ")


def save(outside: Outside, packages: Survey | None) -> list[Constant]:
    """``packages`` is a survey that has read the code of other packages too."""
    # They belong to the job, and may be secrets. A short one is taken for a setting.
    texts = [text for text in os.environ.values() if len(text) >= 8]
    found = _walk(outside.survey, outside, texts)
    if packages is not None:
        found += [each for each in _walk(packages, outside, texts) if each[1]]
    for name, is_changed in _environment_variables(outside.survey).items():
        value = os.environ.get(name)
        if not is_jobs(name, value) and (is_changed or value not in texts):
            found.append(((*_ENVIRON, ("item", name)), is_changed, "value", value))
    return found


def _walk(survey: Survey, outside: Outside, texts: list[str]) -> list[Constant]:
    """What another package holds, or a cached property, is taken to be changed by steps."""
    found: list[Constant] = []
    is_own, holders = outside.survey.is_users, outside.holders()
    pending: list[tuple[Path, int, bool]] = [
        ((root,), key, not is_own(root[1])) for key, root in survey.roots.items() if root[1:]
    ]
    seen = set(survey.roots)
    for path, key, is_holder_changed in pending:
        cls = type(survey.objects[key])
        for step, part in _parts_read(survey, key, outside).items():
            if part is MISSING or step[1] in _NOT_DATA or outside.saves(key, step, part):
                continue
            is_cached = isinstance(getattr(cls, str(step[1]), None), functools.cached_property)
            is_changed = is_holder_changed or is_cached
            if is_changed and places.is_plain(part) and step[1] not in survey.stored_names:
                continue
            if is_jobs(step[1], part) and not (is_changed and step[1] in survey.stored_names):
                continue
            is_divided = id(part) in holders or _holds_jobs(survey, id(part))
            is_divided = is_divided or bool(_named_parts(survey, id(part), outside))
            limit = _MAX_BYTES if is_own(path[0][1]) else _MAX_PACKAGE_BYTES
            if is_own(path[0][1]) and _is_network(part):
                found.append(((*path, step), is_changed, "digest", _digest(part)))
            elif not is_divided and (stored := _stored(part, texts, limit)):
                found.append(((*path, step), is_changed, *stored))
            elif id(part) in survey.played and id(part) not in seen:
                seen.add(id(part))
                module = module_of(type(part))
                is_changed |= survey.is_users(module) and not is_own(module)
                pending.append(((*path, step), id(part), is_changed))
    return found


def _is_network(value: Any) -> bool:
    """An SB3 model with envs is the script's learner, which it loads only after the restore."""
    if inherits(value, "stable_baselines3", "BaseAlgorithm"):
        return value.env is None
    return inherits(value, "torch", "Module", "Tensor")


def _holds_jobs(survey: Survey, key: int, depth: int = 0) -> bool:
    parts = survey.parts.get(key, {}).items() if depth < 3 else ()
    return any(is_jobs(s[1], v) or _holds_jobs(survey, id(v), depth + 1) for s, v in parts)


def _named_parts(survey: Survey, key: int, outside: Outside) -> dict[Step, Any]:
    """Of a script's settings, the env reads only those that its code names."""
    value = survey.objects.get(key)
    if not issubclass(type(value), dict) or outside.reads.has_computed_keys(value):
        return {}
    return {s: part for s, part in survey.parts[key].items() if s[1] in survey.played_attributes}


def _parts_read(survey: Survey, key: int, outside: Outside) -> dict[Step, Any]:
    parts = survey.parts[key]
    if key in survey.roots:
        return {s: part for s, part in parts.items() if (key, s[1]) in survey.played_names}
    if hasattr(type(survey.objects[key]), "__get__"):  # A method's name and defaults are code.
        return {step: part for step, part in parts.items() if not places.is_plain(part)}
    if not places.is_record(survey.objects[key], survey.is_users):
        return _named_parts(survey, key, outside) or parts
    return {
        step: part
        for step, part in ({} if holds_handle(parts) else parts).items()
        if step[0] != "attribute" or step[1] in survey.played_attributes
    }


class _DataPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        owner: Any = value if isinstance(value, (type, types.FunctionType)) else type(value)
        if package_of(owner) not in _DATA_PACKAGES or owner is object or is_global_generator(value):
            raise TypeError
        return NotImplemented


def _stored(value: Any, texts: list[str], limit: int) -> tuple[str, Any] | None:
    """None if it is not all data, or if it has an environment variable's text."""
    if isinstance(value, enum.Enum) or inherits(value, "pandas", "DataFrame", "Series"):
        return "digest", _digest(value)
    if callable(value):
        return None
    if value is None or type(value) in (bool, int, float):
        return "value", value
    file = BoundedFile(limit)
    try:
        _DataPickler(file, 5).dump(value)
    except OverflowError:
        return "digest", _digest(value)
    except Exception:
        return None
    data = file.getvalue()
    return None if any(os.fsencode(text) in data for text in texts) else ("pickle", data)


def _digest(value: Any) -> bytes:
    return hashlib.sha256(repr(_sample(value)).encode()).digest()


def _sample(value: Any, depth: int = 0) -> Any:
    """Sizes and evenly spaced items, since reading a whole data set would take too long."""
    if isinstance(value, enum.Enum):
        return value.name
    if inherits(value, "pandas", "DataFrame", "Series"):
        return value.shape, _sample(value.iloc[:: len(value) // _SAMPLES**2 + 1].to_numpy())
    if inherits(value, "stable_baselines3", "BaseAlgorithm"):
        return _sample(value.policy)
    if inherits(value, "torch", "Module"):
        return list(map(_sample, value.state_dict().values()))
    if inherits(value, "torch", "Tensor") and not inherits(
        value, "torch", "UninitializedTensorMixin"
    ):
        flat = value.detach().to_dense().flatten()
        return tuple(value.shape), flat[:: len(flat) // _SAMPLES**2 | 1].tolist()
    if isinstance(value, (np.ndarray, np.generic)):
        items = np.asarray(value).flat[:: value.size // _SAMPLES**3 | 1].tolist()
        return value.shape, list(filter(places.is_plain, items))
    if isinstance(value, (dict, *places.SEQUENCES)) and depth < 3:
        items = list(value.values() if isinstance(value, dict) else value)
        return len(items), [_sample(v, depth + 1) for v in items[:: len(items) // _SAMPLES + 1]]
    if isinstance(value, places.CONTAINERS):
        return len(value)
    is_path = isinstance(value, str) and os.path.isabs(value)
    return value if places.is_plain(value) and not is_path else None


def _environment_variables(survey: Survey) -> dict[str, bool]:
    """Those that steps and resets read, and whether they may set them too."""
    read: set[Any] = set()
    written: set[Any] = set()
    for function, tree in survey.trees({"environ", "getenv"}):
        for node in ast.walk(tree):
            match node:
                case ast.Subscript(holder, key, context):
                    verb = "get" if isinstance(context, ast.Load) else "setdefault"
                case ast.Compare(key, [ast.In() | ast.NotIn()], [holder]):
                    verb = "get"
                case ast.Call(called, [key, *_]):
                    holder, verb = getattr(called, "value", called), last_name(called)
                case _:
                    continue
            if last_name(holder) == "environ" or verb == "getenv":
                name = constant(key) or function.__globals__.get(getattr(key, "id", ""))
                name = name if isinstance(name, str) else None
                read.update([name] if verb in ("get", "getenv", "pop") else [])
                written.update([name] if verb in ("setdefault", "pop", "update") else [])
    if None in read & written:
        raise UncapturableError("os.environ, in which it keeps state under computed names")
    return {name: bool({name, None} & written) for name in sorted(read - {None})}


# Restoring


def plan_writes(saved: list[Constant], follow: Follower, notes: dict[Any, Any]) -> list[Write]:
    """``notes`` has what the envs before this one in its process need there."""
    writes: list[Write] = []
    for path, is_changed, form, data in saved:
        holder, step = follow(path[:-1], path[1][1]), path[-1]
        live: Any = os.environ.get(step[1]) if holder is os.environ else follow(path)
        value = pickle.loads(data) if form == "pickle" else data
        if live is MISSING and len(path) == 2 and not is_changed:
            continue  # The code no longer has it.
        if holder is not MISSING and not contents.are_equal(
            notes.setdefault((id(holder), step), value), value
        ):
            raise SnapshotError(
                f"The envs were saved with different values of {places.shown(path)}, and now "
                "share a process. Restore them on the same workers."
            )
        if contents.are_equal(_digest(live) if form == "digest" else live, value):
            continue
        if form != "digest" and (write := _writer(holder, step, live, value)):
            writes.append((places.shown(path), is_changed, write))
        elif not (live is MISSING and is_changed):  # Or else it is made at its first use.
            raise SnapshotError(
                f"The env reads {places.shown(path)}, which differs in this program. Restore it "
                "with the code and data that it was saved with, and seed what generates that data."
            )
    return writes


def _writer(holder: Any, step: Step, live: Any, value: Any) -> Callable[[], Any] | None:
    if type(live) is type(value) and contents.is_writable(live):
        held = contents.read(value)
        if contents.fits(live, held):
            return functools.partial(contents.write, live, held)
    if holder is os.environ and value is None:
        return functools.partial(os.environ.pop, step[1], None)
    is_item = step[0] == "item" and (live is not MISSING or not isinstance(holder, list))
    is_variable = step[0] == "attribute" and type(holder) is dict
    if is_variable or (is_item and isinstance(holder, (dict, list, type(os.environ)))):
        return functools.partial(holder.__setitem__, step[1], value)
    if step[0] != "attribute" or holder is MISSING or isinstance(holder, functools.partial):
        return None
    assign: Any = setattr if isinstance(holder, type) else object.__setattr__
    return functools.partial(assign, holder, step[1], value)
