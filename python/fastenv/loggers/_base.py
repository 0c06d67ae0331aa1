"""What the loggers share."""

from __future__ import annotations

import abc
import os
import threading
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fastenv._common.episode import Episode

if TYPE_CHECKING:
    from typing_extensions import Self


class Logger(abc.ABC):
    """A callable of an ``Episode``. Batches on several threads may share one; none closes it."""

    def __init__(self) -> None:
        self._is_closed = False
        self._lock = threading.RLock()

    def __call__(self, episode: Episode) -> None:
        with self._lock:
            if self._is_closed:
                raise ValueError(
                    f"this {type(self).__name__} is closed, so it cannot log episode "
                    f"{episode.number}; keep it open for as long as the batch steps"
                )
            self._log(episode)

    def close(self) -> None:
        """Closing again does nothing."""
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be pickled; it runs in the caller, so pass it as "
            "on_episode_end= and keep it out of the factories"
        )

    @abc.abstractmethod
    def _log(self, episode: Episode) -> None: ...

    @abc.abstractmethod
    def _finish(self) -> None: ...


class LogFile:
    """A new file with no buffer, so a kill has nothing to lose and a fork nothing to repeat."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False  # The user's own exit handlers may still log.

    def append(self, data: bytes) -> None:
        """Writes all of it or, on a full disk, none: half a record would spoil those after it."""
        written = 0
        try:
            while written < len(data):
                written += os.write(self._descriptor, data[written:])
        except OSError as error:
            self.drop_last(written)
            error.filename = str(self._path)
            raise

    def drop_last(self, size: int) -> None:
        os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - size)

    def close(self) -> None:
        self._close()


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(f"{folder} is a file; give a folder to log in") from None


def total_and_parts(reward: Any) -> tuple[float, list[float]]:
    """A vector reward's sum and its parts. A plain reward has no parts."""
    if not isinstance(reward, np.ndarray) or reward.ndim == 0:
        return float(reward), []
    return float(reward.sum()), [float(part) for part in reward.flat]
