"""What a comparison found."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastenv.cli.bench.contenders import Role

# These step no Python env, so neither the limit nor the other peers are their measure.
BATCHED_ROLES = ("native", "batched")


@dataclass
class Result:
    """One contender's env steps a second, in each round. One that failed has no rounds."""

    name: str
    role: Role
    rounds: list[float] = field(default_factory=list)
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    details: list[dict[str, float]] = field(default_factory=list)

    def median_of(self, detail: str) -> float:
        return statistics.median(each[detail] for each in self.details)

    @property
    def steps_per_second(self) -> float | None:
        return statistics.median(self.rounds) if self.rounds else None

    @property
    def spread(self) -> float | None:
        """Half the interquartile range, as a share of the median."""
        if len(self.rounds) < 2:
            return None
        low, median, high = np.percentile(self.rounds, [25, 50, 75])
        return float((high - low) / 2 / median)

    def ratio_to(self, other: Result | None) -> float | None:
        ours, theirs = self.steps_per_second, other.steps_per_second if other else None
        return ours / theirs if ours and theirs else None


def fastest(results: Iterable[Result]) -> Result | None:
    measured = [result for result in results if result.rounds]
    return max(measured, key=lambda result: result.steps_per_second or 0, default=None)


class Results(dict[str, Result]):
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
        rows = [
            {
                "name": result.name,
                "role": result.role,
                "steps_per_second": result.steps_per_second,
                "spread": result.spread,
                "ratio_to_fastest_peer": result.ratio_to(
                    self.fastest_batched if result.role in BATCHED_ROLES else peer
                ),
                "share_of_limit": result.ratio_to(
                    None if result.role in BATCHED_ROLES else self.limit
                ),
                "rounds": result.rounds,
                "error": result.error,
                "warnings": result.warnings,
            }
            for result in self.values()
        ]
        return {"fastest_peer": peer.name if peer else None, "results": rows}
