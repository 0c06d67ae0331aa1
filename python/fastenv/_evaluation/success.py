"""Reading success from an env's steps."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from typing import Any

from fastenv._common.episode import Episode
from fastenv._common.errors import mark
from fastenv._common.signatures import has_parameter
from fastenv._evaluation.report import InvalidResultsError
from fastenv._evaluation.tasks import Task

Success = str | Callable[..., Any]


class SuccessReader:
    """Runs beside the env."""

    def __init__(self, success: Success) -> None:
        self._success = success
        self._extras = [name for name in ("reward", "terminated") if has_parameter(success, name)]

    def read(self, info: dict[str, Any], reward: Any, terminated: bool) -> bool | None:
        """Whether this step is a success, or None if its info lacks the key."""
        success = self._success
        try:
            if isinstance(success, str):
                return bool(info[success]) if success in info else None
            step = {"reward": reward, "terminated": terminated}
            return bool(success(info, **{name: step[name] for name in self._extras}))
        except Exception as error:
            mark(error, "success=, which must give one truth value for a step's info")
            raise


class SuccessKeyCheck:
    """Refuses a key that a task never gives, which would read as a success rate of 0."""

    def __init__(self, task: Task, key: str) -> None:
        self._task, self._key = task, key
        self._has_appeared = False

    def add(self, episode: Episode, *, has_key: bool, is_last: bool) -> None:
        """An env may give the key only on success, so only a likely typo is refused early."""
        self._has_appeared |= has_key
        if self._has_appeared:
            return
        keys = [str(key) for key in episode.info]
        similar = difflib.get_close_matches(self._key, keys, n=1, cutoff=0.8)
        if similar or is_last:
            fix = f"pass success={similar[0]!r}" if similar else "name one of those"
            raise InvalidResultsError(
                f"success={self._key!r} never appeared in the infos of {self._task}, whose last "
                f"has the keys {keys}; {fix} or, if the env gives the key only on success, pass "
                f"success=lambda info: info.get({self._key!r}, False)"
            )
