"""Where a class comes from."""

from __future__ import annotations


def module_of(cls: type) -> str:
    return str(getattr(cls, "__module__", "builtins"))  # SWIG's types, as in Box2D, have none.


def package_of(cls: type) -> str:
    return module_of(cls).partition(".")[0]
