"""Episodes, summed up."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Summary:
    """The returns of some episodes. For vector rewards, each figure is a list with one a part.

    Attributes:
        episodes: How many there were.
        std: The sample standard deviation; NaN for one episode.
        interval: The ends of Student's 95% confidence interval for the mean; NaN for one episode.
    """

    episodes: int
    mean: Any
    std: Any
    interval: tuple[Any, Any]
    min: Any
    max: Any
    mean_length: float

    def __str__(self) -> str:
        mean, low, high, least, most = map(_spell, (self.mean, *self.interval, self.min, self.max))
        if self.episodes == 1:
            return f"1 episode: return {mean}, length {self.mean_length:.0f}"
        return (
            f"{self.episodes} episodes: mean return {mean} (95% interval {low} to {high}), "
            f"least {least}, most {most}, mean length {self.mean_length:.1f}"
        )


def _spell(figure: float | list[float]) -> str:
    return f"[{', '.join(map(_spell, figure))}]" if isinstance(figure, list) else f"{figure:.5g}"


def summed_up(scores: Mapping[int, tuple[Any, int]]) -> Summary:
    """Takes each seed's return and length. Sums go by seed, so that they always round alike."""
    rewards, lengths = zip(*(scores[seed] for seed in sorted(scores)), strict=True)
    returns, count = np.array(rewards, np.float64), len(scores)
    with np.errstate(all="ignore"):
        mean = returns.mean(axis=0)
        std = np.sqrt(np.square(returns - mean).sum(axis=0) / (count - 1))
        margin = std * student_quantile(max(count - 1, 1)) / math.sqrt(count)
        interval = (mean - margin).tolist(), (mean + margin).tolist()
    least, most = returns.min(axis=0).tolist(), returns.max(axis=0).tolist()
    return Summary(count, mean.tolist(), std.tolist(), interval, least, most, sum(lengths) / count)


def student_quantile(degrees: int) -> float:
    """The t that 95% of Student's distribution lies within, to about seven digits.

    With t = sqrt(degrees) tan(angle), the angle's density goes as cos(angle) ** (degrees - 1).
    """
    angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 20_001)
    density = np.cos(angles) ** (degrees - 1)
    areas = np.cumsum(density) - (density + density[0]) / 2
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * areas[-1], areas, angles))
