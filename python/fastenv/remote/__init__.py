"""Envs on other machines. Each name needs an extra, which is imported when the name is used."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fastenv._common import packaging as _packaging

if TYPE_CHECKING:
    from fastenv._backends.ray.cluster import Ray
    from fastenv.remote._dial_in.client import connect
    from fastenv.remote._dial_in.server import Server

__all__ = ["Ray", "Server", "connect"]

_GRPC = "grpc", "grpcio protobuf"  # The extra, and its packages.
_HOMES = {
    "Ray": ("fastenv._backends.ray.cluster", "ray", "ray"),
    "Server": ("fastenv.remote._dial_in.server", *_GRPC),
    "connect": ("fastenv.remote._dial_in.client", *_GRPC),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home, extra, packages = _HOMES[name]
    with _packaging.needs_extra(f"fastenv.remote.{name}", extra, packages):
        importlib.import_module(extra)
        value = getattr(importlib.import_module(home), name)
    _packaging.publish(__name__, [value])
    return value


def __dir__() -> list[str]:
    return __all__
