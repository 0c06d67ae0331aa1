"""fastenv's exceptions, and the marking of other people's."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Iterable, Iterator

from gymnasium.error import ClosedEnvironmentError


class _WorkerFault(Exception):
    """What is known of a worker that is gone.

    Attributes:
        env_ids: The envs that it held.
        pid: Its process id.
        env_id: The env that it was running, or None if it was between calls.
        call: What that env was doing: "step", "reset", "construction" or a call's name.
        stack: Its Python stack at the end, or "" if it left none.
        exitcode: Its exit status, negative for a signal; None if it is not known.
    """

    def __init__(
        self,
        message: str,
        *,
        env_ids: Iterable[int] = (),
        pid: int | None = None,
        env_id: int | None = None,
        call: str | None = None,
        stack: str = "",
        exitcode: int | None = None,
    ) -> None:
        super().__init__(message)
        self.env_ids = list(env_ids)
        self.pid = pid
        self.env_id = env_id
        self.call = call
        self.stack = stack
        self.exitcode = exitcode

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args, vars(self)


class WorkerError(_WorkerFault, RuntimeError):
    """A worker process ended.

    It has ``env_ids``, ``pid``, ``exitcode``, the ``env_id`` and ``call`` in progress, and
    the worker's ``stack``.
    """


class EnvTimeoutError(_WorkerFault, TimeoutError, multiprocessing.TimeoutError):
    """An env took longer than ``env_timeout``, so its worker was ended.

    It has the attributes of ``WorkerError``, and ``stack`` shows where the env was stuck.
    """


class WaitTimeoutError(TimeoutError, multiprocessing.TimeoutError):
    """A wait ran out of time. Nothing is lost, and it can be repeated."""


class SnapshotError(ValueError):
    """A state cannot be captured whole, or a snapshot does not fit. Nothing was changed."""


class SpaceMismatchError(ValueError, RuntimeError):
    """The envs' spaces differ. Gymnasium raises RuntimeError for this."""


def closed_error() -> ClosedEnvironmentError:
    return ClosedEnvironmentError("the batch has been closed; create a new one")


def foreign_error() -> ClosedEnvironmentError:
    return ClosedEnvironmentError(
        "the batch belongs to the process that this one was forked from; "
        "create a batch in this process"
    )


def add_note(error: BaseException, note: str) -> None:
    """``BaseException.add_note``, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)


def mark(error: BaseException, where: str) -> None:
    """Says where ``error`` came from: in its message if that is plain text, or else in a note."""
    message = text_of(error)
    if type(error).__str__ is BaseException.__str__ and error.args in ((), (message,)):
        error.args = (f"{message} [{where}]".lstrip(),)
    else:
        add_note(error, f"[{where}]")


@contextlib.contextmanager
def marking(where: str) -> Iterator[None]:
    """Marks what the block raises. It costs a microsecond, so code in a step calls ``mark``."""
    try:
        yield
    except Exception as error:
        mark(error, where)
        raise


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<its message cannot be printed>"


def summary_of(error: BaseException) -> str:
    """The type and message, with any note that ``mark`` made."""
    notes = [note for note in getattr(error, "__notes__", ()) if note.startswith("[")]
    return " ".join([f"{type(error).__name__}: {text_of(error)}", *notes])


def name_envs(env_ids: Iterable[int]) -> str:
    """Gives the likes of "env 3", "envs 0-7" and "envs 1, 4"."""
    ids = sorted(env_ids)
    if len(ids) == 1:
        return f"env {ids[0]}"
    if len(ids) > 2 and ids[-1] - ids[0] == len(ids) - 1:
        return f"envs {ids[0]}-{ids[-1]}"
    shown = ", ".join(map(str, ids[:8]))
    return f"envs {shown}" + (f" and {len(ids) - 8} more" if len(ids) > 8 else "")
