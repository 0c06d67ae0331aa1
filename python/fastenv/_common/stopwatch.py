"""Time for deadlines, which leaves out what a job spends suspended."""

from __future__ import annotations

import time

LOOK_SECONDS = 0.25


class Stopwatch:
    """Read it at least every ``LOOK_SECONDS``: a much longer gap counts as a suspension."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def seconds(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._read_at, 2 * LOOK_SECONDS)
        self._read_at = now
        return self._seconds
