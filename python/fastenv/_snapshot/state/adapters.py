"""The state of ``fastenv.adapt``'s own layer, as plain data that names none of its classes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from fastenv._adapters.adapter import Adapter, config_of
from fastenv._common.errors import SnapshotError


def save_global_generators(adapter: Adapter) -> dict[str, Any] | None:
    """What ``own_global_rng=True`` keeps for the env. The adapter's other settings never change."""
    generators = config_of(adapter).generators
    return generators.get_state() if generators else None


def prepare_global_generators(adapter: Adapter, saved: dict[str, Any] | None) -> Callable[[], None]:
    generators = config_of(adapter).generators
    if (generators is None) != (saved is None):
        raise SnapshotError(
            f"The state was saved with own_global_rng={saved is not None}. Give fastenv.adapt "
            "the same for this env."
        )
    return functools.partial(generators.set_state, saved) if generators and saved else lambda: None
