"""Episodes as lines of standard ``logging``."""

from __future__ import annotations

import logging
import os
import sys
from typing import Any

import numpy as np

from fastenv._common.episode import Episode
from fastenv._common.options import whole_number
from fastenv.loggers._base import Logger


class Console(Logger):
    """Logs at level INFO. Where ``logging`` has no handler, the lines go to standard error.

    Args:
        logger: By default the one named "fastenv.episodes".
        every: Above 1, one line gives the means of that many episodes, and ``close`` the rest.
    """

    def __init__(self, logger: logging.Logger | None = None, *, every: int = 1) -> None:
        super().__init__()
        whole_number(1).check("every", every)
        if logger is None:
            logger = logging.getLogger("fastenv.episodes")
            if logger.level == logging.NOTSET:
                logger.setLevel(logging.INFO)
        elif not isinstance(logger, logging.Logger | logging.LoggerAdapter):
            raise TypeError(f"logger={logger!r} is not valid: give logging.getLogger(name)")
        self._logger = logger
        self._every = every or 1
        self._waiting: list[Episode] = []
        self._pid = os.getpid()

    def _log(self, episode: Episode) -> None:
        self._forget_parents_episodes()
        self._waiting.append(episode)
        if len(self._waiting) == self._every:
            self._finish()

    def _finish(self) -> None:
        self._forget_parents_episodes()
        episodes, self._waiting = self._waiting, []
        if not episodes or not self._logger.isEnabledFor(logging.INFO):
            return
        line = _describe(episodes[0]) if len(episodes) == 1 else _summarise(episodes)
        if self._logger.hasHandlers():
            self._logger.info("%s", line)
        else:
            print(line, file=sys.stderr, flush=True)

    def _forget_parents_episodes(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._waiting = os.getpid(), []


def _describe(episode: Episode) -> str:
    ending = "terminated" if episode.terminated else "truncated"
    if episode.failure is not None:
        ending = f"failed: {episode.failure!r}"
    return (
        f"episode {episode.number}, step {episode.total_steps}, env {episode.env_id}: "
        f"reward {_reward(episode.reward)}, length {episode.length}, "
        f"{episode.seconds:.3g} s, {ending}"
    )


def _summarise(episodes: list[Episode]) -> str:
    reward = np.mean([episode.reward for episode in episodes], axis=0)
    length = np.mean([episode.length for episode in episodes])
    failures = sum(episode.failure is not None for episode in episodes)
    return (
        f"episodes {episodes[0].number}-{episodes[-1].number}, step {episodes[-1].total_steps}: "
        f"mean reward {_reward(reward)}, mean length {length:.6g}"
        + (f", {failures} failed" if failures else "")
    )


def _reward(reward: Any) -> str:
    parts = ", ".join(f"{part:.6g}" for part in np.ravel(reward))
    return f"[{parts}]" if np.ndim(reward) else parts
