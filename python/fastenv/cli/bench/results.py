"""What a comparison found."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastenv._common.intervals import student_quantile
from fastenv.cli.bench.contenders import Role
from fastenv.cli.bench.steppers import Sample

# These step no Python env, so neither the limit nor the other peers are their measure.
BATCHED_ROLES = ("native", "batched")
# A ratio whose interval spans more than this factor says too little.
_WIDEST_INTERVAL = 2.0


@dataclass
class Result:
    """A contender's env steps a second in each round, and its length. A failure has no rounds."""

    name: str
    role: Role
    rounds: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    details: list[Mapping[str, float]] = field(default_factory=list)
    workers: int | None = None

    def add(self, sample: Sample) -> None:
        self.rounds.append(sample.steps_per_second)
        self.seconds.append(sample.seconds)
        self.details.append(sample.details)

    def fail(self, error: str) -> None:
        self.error, self.rounds, self.seconds, self.details = error, [], [], []

    @property
    def steps_per_second(self) -> float | None:
        """All steps over all time. A median would pass over rare, slow resets."""
        return float(np.average(self.rounds, weights=self.seconds)) if self.rounds else None

    @property
    def spread(self) -> float | None:
        """The 95% interval of the rate is from ``rate / (1 + spread)`` to that many times it."""
        return _spread(self._residuals()) if len(self.rounds) > 1 else None

    def ratio_to(self, other: Result | None) -> float | None:
        ours, theirs = self.steps_per_second, other.steps_per_second if other else None
        return ours / theirs if ours and theirs else None

    def compared_with(self, other: Result | None) -> dict[str, Any] | None:
        """The ratio with its 95% interval. Rounds are paired, as they met the same noise."""
        if other is None or (ratio := self.ratio_to(other)) is None:
            return None
        if len(self.rounds) < 2:
            return {"ratio": ratio, "interval": None, "is_conclusive": False}
        factor = 1 + _spread(self._residuals() - other._residuals())  # noqa: SLF001
        low, high = ratio / factor, ratio * factor
        is_conclusive = not low <= 1 <= high and high / low <= _WIDEST_INTERVAL
        return {"ratio": ratio, "interval": [low, high], "is_conclusive": is_conclusive}

    def _residuals(self) -> NDArray[np.float64]:
        """How far each round pulls the logarithm of the rate."""
        seconds = np.array(self.seconds)
        steps = seconds * self.rounds
        residuals: NDArray[np.float64] = steps / steps.mean() - seconds / seconds.mean()
        return residuals


def _spread(residuals: NDArray[np.float64]) -> float:
    count = len(residuals)
    return math.expm1(student_quantile(count - 1) * residuals.std(ddof=1) / math.sqrt(count))


def fastest(results: Iterable[Result]) -> Result | None:
    measured = [result for result in results if result.rounds]
    return max(measured, key=lambda result: result.steps_per_second or 0, default=None)


class ResultSet(dict[str, Result]):
    """Each contender's result, by name."""

    @property
    def fastest_peer(self) -> Result | None:
        return fastest(self.with_role("peer"))

    @property
    def fastest_batched(self) -> Result | None:
        return fastest(self.with_role("batched"))

    @property
    def limit(self) -> Result | None:
        return fastest(self.with_role("limit"))

    def with_role(self, role: Role) -> list[Result]:
        return [result for result in self.values() if result.role == role]

    def as_json(self) -> dict[str, Any]:
        peer = self.fastest_peer
        rows = [self._row(result) for result in self.values()]
        return {"fastest_peer": peer.name if peer else None, "results": rows}

    def _row(self, result: Result) -> dict[str, Any]:
        is_batched = result.role in BATCHED_ROLES
        peer = self.fastest_batched if is_batched else self.fastest_peer
        batched = self.fastest_batched if result.role == "fastenv" else None
        return {
            "name": result.name,
            "role": result.role,
            "steps_per_second": result.steps_per_second,
            "spread": result.spread,
            "ratio_to_fastest_peer": result.ratio_to(peer),
            "share_of_limit": result.ratio_to(None if is_batched else self.limit),
            "vs_fastest_peer": None if result is peer else result.compared_with(peer),
            "vs_fastest_batched": result.compared_with(batched),
            "rounds": result.rounds,
            "round_seconds": result.seconds,
            "error": result.error,
            "warnings": result.warnings,
        }
