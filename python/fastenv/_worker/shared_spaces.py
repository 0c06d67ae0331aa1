"""Sending each distinct space once. An image's Box is four times as large as an observation."""

from __future__ import annotations

import hashlib
import pickle
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import Space


class SpaceKey(bytes):
    """Stands for a space in a ``Description``, until the main process has fetched one copy."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def persistent_id(self, value: object) -> str | None:
        if isinstance(value, type):
            return f"{value.__module__}.{value.__qualname__}"
        return "generator" if isinstance(value, np.random.Generator) else None


def key_of(space: Space[Any]) -> SpaceKey:
    """Spaces with one key are the same bit for bit, apart from the seeds of their samplers."""
    digest = hashlib.sha1(usedforsecurity=False)

    def write(data: Any) -> None:
        digest.update(pickle.PickleBuffer(data).raw())

    _Pickler(SimpleNamespace(write=write), pickle.HIGHEST_PROTOCOL).dump(space)
    return SpaceKey(digest.digest())
