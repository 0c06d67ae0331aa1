"""The engine's interface for code that does its own waiting: asyncio and the dial-in client.

Submit a request through the batch (``step_async``, ``reset_async``, ``send``, ``reset``). Then
poll, and sleep on the descriptors while the answer is ``WAITING``. Collect when it is ``READY``.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Protocol

from fastenv._common.batch import Batch


class Status(enum.Enum):
    WAITING = enum.auto()
    READY = enum.auto()  # Collecting will neither block nor run a hook.
    NEEDS_ATTENTION = enum.auto()  # Only a blocking wait can go on: to run envs, hooks or restarts.


class Poller(Protocol):
    """No method blocks. Use it from one thread at a time, as the batch itself."""

    has_deadlines: bool  # If so, a blocking wait must run every SLICE_SECONDS to enforce them.

    @property
    def runs_in_waits(self) -> bool:
        """Whether the envs run only on a thread that is in a blocking wait for them."""

    def submit_may_block(self) -> bool:
        """Whether a request may first have to wait, rebuild envs or ask a schedule."""

    def poll(self) -> Status:
        """For the pending lock-step request, or call."""

    def descriptors(self) -> list[int]:
        """One turns readable at the next reply or death. With none, poll again at once.

        Any other use of the batch may close them.
        """

    def note_interruption(self) -> None:
        """Lets the next request discard the pending one, which nobody will collect."""


class PoolPoller(Poller, Protocol):
    """Only ``wait`` and ``attend`` block. Counts are of rows."""

    def ready_rows(self) -> int: ...

    def coming_rows(self) -> int:
        """Those that are ready or running."""

    def count_not_ready(self, env_ids: Iterable[int]) -> int: ...

    def require_coming(self, rows: int) -> None:
        """Raises ``ValueError`` unless that many can arrive."""

    def poll_rows(self, rows: int) -> Status: ...

    def attend(self, rows: int) -> None:
        """Does whatever ``NEEDS_ATTENTION``, and enforces deadlines. It waits for no row."""

    def wait(self, rows: int, timeout: float | None) -> None:
        """Returns once that many are ready, or raises ``WaitTimeoutError``."""

    def collect(self, rows: int | None) -> Batch:
        """The first ready rows, or with None all of them."""

    def recycle(self, env_ids: Iterable[int]) -> None:
        """Has these envs rebuilt in a new worker, if they have one, when they are next reset."""
