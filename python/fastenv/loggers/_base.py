"""What the loggers share."""

from __future__ import annotations

import abc
import threading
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
        """Logs one episode. Raises ``ValueError`` after ``close``."""
        with self._lock:
            if self._is_closed:
                raise ValueError(
                    f"this {type(self).__name__} is closed, so it cannot log episode "
                    f"{episode.number}; keep it open for as long as the batch steps"
                )
            self._log(episode)

    def close(self) -> None:
        """Writes what is left and closes any file. Closing again does nothing."""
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
            f"a {type(self).__name__} cannot be pickled; it runs in the main process, so pass it "
            "as on_episode_end= and keep it out of the factories"
        )

    @abc.abstractmethod
    def _log(self, episode: Episode) -> None: ...

    @abc.abstractmethod
    def _finish(self) -> None: ...


def total_and_parts(reward: Any) -> tuple[float, list[float]]:
    """A vector reward's sum and its parts. A plain reward has no parts."""
    if not isinstance(reward, np.ndarray) or reward.ndim == 0:
        return float(reward), []
    return float(reward.sum()), [float(part) for part in reward.flat]
