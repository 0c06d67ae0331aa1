"""What an env tells the main process about its episode."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

REPORT_KEY = "fastenv: report"


@dataclass
class Trajectory:
    """Recorded steps. Observations and actions are lists of leaves, which nothing else holds."""

    observations: list[list[Any]] = field(default_factory=list)
    actions: list[list[Any]] = field(default_factory=list)
    rewards: list[Any] = field(default_factory=list)

    def extend(self, later: Trajectory) -> None:
        self.observations += later.observations
        self.actions += later.actions
        self.rewards += later.rewards


class Fingerprint(NamedTuple):
    ordinal: int  # How many episodes this copy of the env had begun before.
    start: int  # A checksum of the first observation.
    whole: int  # And of the return, the length and the last observation as well.


@dataclass
class Report:
    """The totals so far. ``trajectory`` has only the steps since the last report.

    ``success`` is None until the env has said either way. The last two fields come at the end.
    """

    reward: Any
    length: int
    trajectory: Trajectory | None
    success: bool | None = None
    video: bytes | None = None
    fingerprint: Fingerprint | None = None


class InvalidResultsError(ValueError):
    """The episodes already yielded cannot be trusted, so the run has no summary."""
