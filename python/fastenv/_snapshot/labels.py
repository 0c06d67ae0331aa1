"""The fixed labels under which files store fastenv's own classes and functions.

A file never holds a private path, so code can be moved and renamed. A public class or function is
stored under its public name, and a private one under its label in ``PRIVATE``. Any other is
refused when the snapshot is taken. Labels are part of the file format: never change or reuse one.

An instance is stored as its label and a dict: its attributes or, if its class has ``__setstate__``,
what ``__getstate__`` returns. A class whose dict has changed defines ``upgrade_stored(dict)``, a
static method that turns any earlier dict into the current one, and returns a current one as it is.
"""

from __future__ import annotations

import importlib
import io
import pickle
import pkgutil
import sys
import types
from typing import Any

from fastenv._common.errors import SnapshotError
from fastenv._snapshot import format_1

PICKLE_PROTOCOL = 5

PRIVATE = {
    "adapter": "fastenv._adapters.adapter:Adapter",
    "adapter settings": "fastenv._adapters.adapter:AdapterConfig",
    "keyword support": "fastenv._common.signatures:Takes",
    "global generators": "fastenv._common.global_streams:GlobalStreams",
    "global generators' state": "fastenv._snapshot.format_1:GeneratorsState",
    "parallel game": "fastenv._adapters.pettingzoo.parallel_adapter:ParallelAdapter",
    "one-seat game": "fastenv._adapters.pettingzoo.one_row:OneSeatAdapter",
    "turn-based game": "fastenv._adapters.pettingzoo.one_row:AECAdapter",
    "seat": "fastenv._adapters.pettingzoo.padded_seat:PaddedSeat",
    "parallel game with opponents": "fastenv.games._opponents:ParallelWithOpponents",
    "turn-based game with opponents": "fastenv.games._opponents:AECWithOpponents",
    "game with late rewards": "fastenv._adapters.pettingzoo.late_rewards:LateRewards",
    "agent": "fastenv._agents.agent:Agent",
    "model": "fastenv._agents.model:Model",
    "built-in agents": "fastenv.games._builtin:BuiltinAgents",
    "radio features": "fastenv.games._pommerman:RadioFeatures",
    "opponent pool": "fastenv.games._lineup:OpponentPool",
    "opponent": "fastenv.games._players:Player",
    "frozen model": "fastenv.games._frozen:Frozen",
    "frozen model in a seat": "fastenv.games._frozen:FrozenInSeat",
    "game from lists": "fastenv.games._lists:ListGame",
    "game from lists, with JSON": "fastenv.games._lists:JsonListGame",
    "default is_alive": "fastenv.games._pommerman:is_listed_alive",
    "tournament rules": "fastenv.games._match:TournamentConfig",
}
_LABELS = {path: label for label, path in PRIVATE.items()}
_PUBLIC_MODULES = [
    f"fastenv{part}" for part in ("", ".aio", ".games", ".loggers", ".remote", ".sb3")
]


def is_fastenvs(value: Any) -> bool:
    """Whether ``value`` is a class or function that fastenv defines."""
    if not issubclass(type(value), (type, types.FunctionType)):
        return False
    return str(getattr(value, "__module__", "")).partition(".")[0] == "fastenv"


def label_of(value: Any) -> str:
    """The label of one of fastenv's classes or functions.

    Raises:
        SnapshotError: It has none, so no later release could be sure to find it.
    """
    name = value.__qualname__
    path = f"{value.__module__}:{name}"
    if path in _LABELS:
        return _LABELS[path]
    for module in _PUBLIC_MODULES:
        if getattr(sys.modules.get(module), name, None) is value:
            return f"{module}:{name}"
    raise SnapshotError(f"fastenv's {name} is not something that a snapshot stores")


def resolve(label: str) -> Any:
    """The class or function that a label stands for."""
    if label not in PRIVATE and ":" not in label:
        raise SnapshotError(f"the snapshot holds a {label!r}, which is unknown; upgrade fastenv")
    return pkgutil.resolve_name(PRIVATE.get(label, label))


def upgraded(cls: type, attributes: dict[str, Any]) -> dict[str, Any]:
    """The stored attributes of an instance of ``cls``, as the class has them today."""
    if not is_fastenvs(cls):
        return attributes
    renamed = format_1.RENAMED.get(label_of(cls), {})
    attributes = {renamed.get(name, name): value for name, value in attributes.items()}
    upgrade = getattr(cls, "upgrade_stored", None)
    return upgrade(attributes) if upgrade else attributes


def reference_to(value: object) -> tuple[str, str] | None:
    """A pickler's persistent id for fastenv's classes and functions; None for all else."""
    return ("fastenv", label_of(value)) if is_fastenvs(value) else None


class Pickler(pickle.Pickler):
    """Ordinary pickling, except for fastenv's own classes and functions."""

    def persistent_id(self, value: object) -> tuple[str, str] | None:
        return reference_to(value)


class Unpickler(pickle.Unpickler):
    """Reads labels, and the private paths that format 1 had in their place."""

    def persistent_load(self, reference: Any) -> Any:
        match reference:
            case ("fastenv", label):
                return resolve(label)
        raise SnapshotError(f"The saved state is damaged (it refers to {reference!r}).")

    def find_class(self, module: str, name: str) -> Any:
        if label := format_1.LABELS.get(f"{module}.{name}"):
            return resolve(label)
        if module.startswith("cloudpickle") and name == "subimport":
            return _import_module
        return super().find_class(module, name)


def _import_module(name: str) -> types.ModuleType:
    """With a function that uses ``fastenv``, cloudpickle lists submodules that may have moved."""
    is_gone = name.startswith("fastenv.") and name not in _PUBLIC_MODULES
    return importlib.import_module("fastenv" if is_gone else name)


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    Pickler(file, PICKLE_PROTOCOL).dump(value)
    return file.getvalue()


def loads(data: bytes) -> Any:
    return Unpickler(io.BytesIO(data)).load()
