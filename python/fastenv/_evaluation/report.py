"""What an env tells the main process about its episode."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from fastenv._evaluation.trajectory import Trajectory

REPORT_KEY = "fastenv: report"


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
