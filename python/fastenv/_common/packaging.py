"""What the public packages need to present their names: extras, and public module names."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import ForwardRef


@contextlib.contextmanager
def needs_extra(feature: str, extra: str, packages: str) -> Iterator[None]:
    """Put it around an optional import. ``packages`` is what to give to ``pip install``."""
    try:
        yield
    except ImportError as error:
        kind = ModuleNotFoundError if isinstance(error, ModuleNotFoundError) else ImportError
        message = f"{feature} needs the {extra} extra ({error}); run: pip install {packages}"
        raise kind(message, name=error.name) from error


def publish(module: str, values: Iterable[object]) -> None:
    """Has the classes among ``values`` name ``module`` in reprs, tracebacks and pickles."""
    for cls in values:
        if not (isinstance(cls, type) and re.match(r"fastenv\b.*\._", cls.__module__)):
            continue
        # typing.get_type_hints would look for their names in the public module.
        annotations = cls.__annotations__
        for name, hint in annotations.items():
            text = getattr(hint, "__forward_arg__", hint)
            if isinstance(text, str):
                annotations[name] = ForwardRef(text, module=cls.__module__)
        cls.__module__ = module
