"""Capturing and restoring the state of one env, with its wrappers and random generators.

Users keep these bytes in files, so every later release must read them. They are a header, then
a compressed pickle of plain dicts, lists and bytes, which names nothing of fastenv's:

- ``layers``: for each wrapper and env, outermost first, its class, its state and any log;
- ``simulators``: for each MuJoCo or ALE object, where it is held, its identity and its state;
- ``generators``, ``global generators``: random streams that are not among the attributes;
- ``outside``: the globals and class attributes that the env holds or changes (see ``outside``);
- ``constants``, ``set order``: what it only reads there, and what its sets need of a process;
- ``sharing``: the envs of its process, and its global generators (see ``sharing``);
- ``values``: the layers' attributes, the contents of what is outside, and the order of each set,
  as consecutive pickles that share a memo (see ``graph``);
- ``definitions``: stand-ins for classes and functions that cannot be imported (see ``code``).

Format 1 lacks ``outside``, ``constants``, ``set order``, ``sharing``, their values, and logs.
"""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Callable
from typing import Any

import gymnasium

from fastenv._common.errors import SnapshotError, summary_of
from fastenv._snapshot import format_1
from fastenv._snapshot.state import set_order
from fastenv._snapshot.state.layers import Layer, layers_of
from fastenv._snapshot.state.restoring import plan_restore
from fastenv._snapshot.state.saving import save
from fastenv._snapshot.state.sharing import Surroundings

__all__ = [
    "Surroundings",
    "capture",
    "capture_wrappers",
    "check_lasting",
    "prepare",
    "prepare_wrappers",
]

_MAGIC = b"ENVSTATE"
_FORMAT = 2
_HEADER = _MAGIC + _FORMAT.to_bytes(2, "little")


def capture(env: gymnasium.Env[Any, Any], surroundings: Surroundings | None = None) -> bytes:
    """The state of ``env`` and its wrappers. The env goes on as it would have.

    Raises:
        SnapshotError: Part of the state cannot be captured.
    """
    return _encode(save(layers_of(env), surroundings or Surroundings()))


def prepare(
    env: gymnasium.Env[Any, Any], state: bytes, surroundings: Surroundings | None = None
) -> Callable[[], None]:
    """Decodes and checks ``state``, and returns the function that puts it into ``env``.

    The env is unchanged until that function is called. Each call gives it fresh objects.

    Raises:
        SnapshotError: The bytes are damaged, or are the state of another kind of env.
    """
    record = _decode(state)
    return _prepared(lambda: plan_restore(layers_of(env), record, surroundings or Surroundings()))


def capture_wrappers(wrappers: list[Any], batch: object, surroundings: Surroundings) -> bytes:
    """As ``capture``, for the vector wrappers around a batch, outermost first."""
    return _encode(save(list(map(Layer, wrappers)), surroundings, batch))


def prepare_wrappers(
    wrappers: list[Any], batch: object, state: bytes, surroundings: Surroundings
) -> Callable[[], None]:
    """As ``prepare``, for what ``capture_wrappers`` returned."""
    record = _decode(state)
    return _prepared(lambda: plan_restore(list(map(Layer, wrappers)), record, surroundings, batch))


def check_lasting(state: bytes) -> None:
    """Refuses a state that only this process and its forks could restore."""
    if state.startswith(_MAGIC):  # A native kernel's has a form of its own.
        set_order.check(_decode(state).get("set order"), in_any_process=True)


def _prepared(plan: Callable[[], list[Callable[[], None]]]) -> Callable[[], None]:
    plans = [plan()]

    def apply() -> None:
        for action in plans.pop() if plans else plan():
            action()

    return apply


def _encode(record: dict[str, Any]) -> bytes:
    return _HEADER + zlib.compress(pickle.dumps(record, 5), 1)


def _decode(state: bytes) -> dict[str, Any]:
    if len(state) < len(_HEADER) or not state.startswith(_MAGIC):
        raise SnapshotError("These bytes are not the saved state of an env.")
    version = int.from_bytes(state[len(_MAGIC) : len(_HEADER)], "little")
    if not 1 <= version <= _FORMAT:
        raise SnapshotError(
            f"The env's state is in format {version}, and this release of fastenv reads formats "
            f"1 to {_FORMAT}. Upgrade fastenv."
        )
    try:
        record: dict[str, Any] = pickle.loads(zlib.decompress(state[len(_HEADER) :]))
    except Exception as error:
        raise SnapshotError(f"The env's saved state is damaged ({summary_of(error)}).") from error
    if version == 1:
        for layer in record["layers"]:
            layer["class"] = format_1.LABELS.get(layer["class"], layer["class"])
    return record
