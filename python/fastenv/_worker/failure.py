"""An env's exception, on its way to the main process with its type and traceback."""

from __future__ import annotations

import contextlib
import os
import pickle
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fastenv._common.errors import add_note, mark, text_of
from fastenv._common.pickling import dumps_for_main
from fastenv._core import Activity
from fastenv._worker.output import NO_TERMINAL


class WorkerTraceback(Exception):
    """The cause of an exception that came from a worker. Its text is the traceback there."""


def describe(activity: Activity, call_name: str) -> str:
    return call_name if activity is Activity.CALL else activity.name.lower()


@dataclass
class Failure:
    env_id: int
    error: BaseException | None = None  # Within one process, the exception itself.
    pickles: tuple[bytes, ...] = ()  # Otherwise forms of it, the most faithful first.
    trace: str = ""
    activity: Activity = Activity.CALL

    @classmethod
    def for_sending(cls, env_id: int, error: BaseException) -> Failure:
        if type(error).__name__ == "BdbQuit":  # From pdb.set_trace(), which found no input.
            add_note(error, f"The debugger stopped, as {NO_TERMINAL}.")
        trace = "".join(traceback.format_exception(error)).rstrip()
        heading = f"in env {env_id}, in worker process {os.getpid()}"
        return cls(env_id, pickles=tuple(_pickles(error)), trace=f"{heading}\n{trace}")

    def exception(self, call_name: str) -> BaseException:
        error = self.error if self.error is not None else self._unpickled()
        mark(error, f"env {self.env_id}, in {describe(self.activity, call_name)}")
        return error

    def _unpickled(self) -> BaseException:
        error: BaseException = RuntimeError("an env raised an exception that cannot be loaded")
        for pickled in self.pickles:
            with contextlib.suppress(Exception):
                error = pickle.loads(pickled)
                break
        BaseException.__setattr__(error, "__cause__", WorkerTraceback(self.trace))
        return error


class _Rebuilt:
    """Unpickles as an exception, without calling its ``__init__``."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._arguments


def _rebuild(
    cls: type[BaseException], name: str, args: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    if name != cls.__name__:
        cls = type(name, (cls,), {})
    builtin = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: BaseException = builtin.__new__(cls, *args)
    BaseException.__setattr__(error, "args", args)
    vars(error).update(attributes)
    return error


def _portable(value: Any) -> Any:
    """``value`` if it survives pickling, or else its repr."""
    with contextlib.suppress(Exception):
        pickle.loads(dumps_for_main(value))
        return value
    with contextlib.suppress(Exception):
        return repr(value)
    return f"<{type(value).__name__}>"


def _pickles(error: BaseException) -> Iterator[bytes]:
    with contextlib.suppress(Exception):
        whole = dumps_for_main(error)
        copy = pickle.loads(whole)
        # An __init__ that formats its message would format it twice.
        if type(copy) is type(error) and text_of(copy) == text_of(error):
            yield whole
    args = tuple(map(_portable, error.args))
    attributes = {name: _portable(value) for name, value in vars(error).items()}
    name = type(error).__name__
    # A class that cannot travel, or that cannot be imported there, is replaced by its nearest base.
    for cls in type(error).__mro__:
        if issubclass(cls, BaseException):
            own_args = args if cls is type(error) else (text_of(error),)
            with contextlib.suppress(Exception):
                yield dumps_for_main(_Rebuilt(cls, name, own_args, attributes))
