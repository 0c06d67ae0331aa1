"""Storing a value that belongs to no env, such as a setter's arguments. It may hold lambdas."""

from __future__ import annotations

from typing import Any

from fastenv._snapshot.state import code
from fastenv._snapshot.state.arrays import Views
from fastenv._snapshot.state.graph import Reader, Writer

_NOTHING_IN_PLACE: dict[str, list[Any]] = {"layer": [], "simulator": [], "generator": []}


def save(value: object) -> dict[str, Any]:
    """Returns plain data, or raises ``UncapturableError``."""
    writer = Writer(_NOTHING_IN_PLACE, Views([]))
    writer.write(value, vouched_for=True)
    data = writer.file.getvalue()
    return {"value": data, "definitions": writer.definitions, "python": code.PYTHON}


def load(saved: dict[str, Any]) -> Any:
    finder = code.Finder([], saved["definitions"], saved["python"])
    return Reader(saved["value"], _NOTHING_IN_PLACE, finder).load()
