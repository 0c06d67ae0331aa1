"""The native simulators whose state fastenv can read and write.

Each kind is a module with ``identity(simulator)``, a dict that must match for a state to fit;
``save(simulator)``, which gives plain data; and ``prepare(simulator, saved)``, which gives the
function that writes it back.
"""

from __future__ import annotations

import importlib
from types import ModuleType

from fastenv._snapshot.state.objects import inherits

_MODULES = {"MjData": "mujoco_state", "MjModel": "mujoco_state", "ALEInterface": "ale_state"}


def kind_of(value: object) -> str | None:
    for package, name in ("mujoco", "MjData"), ("mujoco", "MjModel"), ("ale_py", "ALEInterface"):
        if inherits(value, package, name):
            return name
    return None


def handler(kind: str) -> ModuleType:
    return importlib.import_module(f"fastenv._snapshot.state.{_MODULES[kind]}")
