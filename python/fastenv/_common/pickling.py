"""Pickling between the main process and its workers, for what the codec has no tag for.

cloudpickle sends a class from ``__main__`` or from a function by value, and each load rewrites
the methods and attributes of the class that it finds. Here a class is filled in only once a
process, and a worker refers to the script's classes by a token.
"""

from __future__ import annotations

import copy
import copyreg
import io
import marshal
import pickle
import types
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_unfilled: weakref.WeakSet[type] = weakref.WeakSet()
_scripts_classes: weakref.WeakSet[type] = weakref.WeakSet()
_sent: set[type] = set()  # A worker may refer to these at any later time.

_BY_VALUE_LENGTH = 6  # Of what cloudpickle reduces a class to.


def _register(cls: type, token: str | None = None) -> str:
    token = _tokens.setdefault(cls, token or uuid.uuid4().hex)
    _classes[token] = cls
    return token


def _known_class(token: str) -> type:
    return _classes[token]


def _arriving_class(
    token: str, from_main: bool, make: Callable[..., type], arguments: tuple[Any, ...]
) -> type:
    cls = _classes.get(token)
    if cls is None:
        cls = make(*arguments)
        _register(cls, token)
        _unfilled.add(cls)
    if from_main:
        _scripts_classes.add(cls)
    return cls


def _fill_class(cls: type, filling: tuple[Callable[[type, Any], object], Any]) -> None:
    if cls in _unfilled:
        set_state, state = filling
        set_state(cls, state)
        _unfilled.discard(cls)


def forwards_attributes(value: object) -> bool:
    """Whether it has ``__getattr__`` and default pickling, as Pommerman's agents do.

    Loading or copying such an object looks for ``__setstate__`` before it has any attributes,
    which makes most ``__getattr__`` methods recurse without end.
    """
    cls = type(value)
    return (
        hasattr(cls, "__getattr__")
        and not hasattr(cls, "__setstate__")
        and cls not in copyreg.dispatch_table
        and (cls.__reduce_ex__, cls.__reduce__) == (object.__reduce_ex__, object.__reduce__)
    )


def _set_attributes(value: object, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, *, to_worker: bool) -> None:
        self._file = io.BytesIO()
        self._to_worker = to_worker
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            # Pickle would keep the flag, and what arrives belongs to its receiver.
            return value.copy().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if type(value) is types.CodeType:  # cloudpickle drops its file, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        is_class = isinstance(value, type)
        if not is_class and forwards_attributes(value):
            parts = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            return (*parts, _set_attributes) if isinstance(parts[2], dict) else parts
        if is_class and not self._to_worker and value in _scripts_classes:
            return _known_class, (_tokens[value],)
        reduced = super().reducer_override(value)
        if not is_class or reduced is NotImplemented or len(reduced) != _BY_VALUE_LENGTH:
            return reduced
        _sent.add(value)
        make, arguments, state, _, _, set_state = reduced
        arrival = (_register(value), self._to_worker, make, arguments)
        return _arriving_class, arrival, (set_state, state), None, None, _fill_class


def dumps_for_worker(value: object) -> bytes:
    return Pickler(to_worker=True).dumps(value)


def dumps_for_main(value: object) -> bytes:
    return Pickler(to_worker=False).dumps(value)


def copy_if_possible(value: Any) -> Any:
    """What stands in for pickling within one process."""
    try:
        return copy.deepcopy(value)
    except Exception:
        return value


def register_classes_before_fork() -> None:
    """Gives a token to each class that a fork inherits and that cannot be imported."""
    seen: set[int] = set()
    unvisited: list[type] = [object]
    while unvisited:
        children: list[type] = type.__subclasses__(unvisited.pop())
        for cls in children:
            if id(cls) not in seen:
                seen.add(id(cls))
                unvisited.append(cls)
                if "<locals>" in cls.__qualname__ or vars(cls).get("__module__") == "__main__":
                    _register(cls)


def inherit_classes_after_fork() -> None:
    _scripts_classes.update(_classes.values())
