"""The steps of an episode that is being recorded."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Trajectory:
    """Observations and actions are lists of leaves, which nothing else refers to."""

    observations: list[list[Any]] = field(default_factory=list)
    actions: list[list[Any]] = field(default_factory=list)
    rewards: list[Any] = field(default_factory=list)

    def extend(self, later: Trajectory) -> None:
        self.observations += later.observations
        self.actions += later.actions
        self.rewards += later.rewards
