"""Stand-ins that the parts of the pickler return in place of a value."""

from __future__ import annotations

import operator
from typing import Any


class UncapturableError(Exception):
    """Its text says what was met. The code that catches it knows where."""


class Maker:
    """Pickles as a reference to a function of the reader. Pickle requires it to be callable."""

    def __init__(self, *reference: Any) -> None:
        self.reference = reference

    def __call__(self) -> None:
        raise NotImplementedError


class Field:
    """Pickles as the attribute of an object that is restored in place."""

    def __init__(self, owner: object, name: str) -> None:
        self.reduced = operator.attrgetter(name), (owner,)
