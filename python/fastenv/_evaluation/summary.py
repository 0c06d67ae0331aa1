"""Statistics of a run's episodes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastenv._common.intervals import student_quantile, wilson_interval


class Score(NamedTuple):
    seed: int
    reward: Any
    length: int
    success: bool | None


@dataclasses.dataclass(frozen=True)
class Summary:
    """The returns of some episodes. For vector rewards, each figure is a list.

    Attributes:
        episodes: How many there were.
        std: The sample standard deviation; NaN for one episode.
        interval: The ends of Student's 95% confidence interval for the mean; NaN for one episode.
        success_rate: The share of episodes that succeeded; None without ``success=``.
        success_interval: The ends of Wilson's 95% confidence interval for that rate.
        tasks: The summary of each task that has finished an episode, by name.
    """

    episodes: int
    mean: Any
    std: Any
    interval: tuple[Any, Any]
    min: Any
    max: Any
    mean_length: float
    success_rate: float | None = None
    success_interval: tuple[float, float] | None = None
    tasks: dict[str, Summary] = dataclasses.field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        """The fields as data that JSON can hold. NaN and infinities become None."""
        plain: dict[str, Any] = _plain(dataclasses.asdict(self))
        return plain

    def __str__(self) -> str:
        """A table if there are tasks or a success rate, and otherwise one line."""
        if self.tasks or self.success_rate is not None:
            return self._table()
        mean, low, high, least, most = map(_spell, (self.mean, *self.interval, self.min, self.max))
        if self.episodes == 1:
            return f"1 episode: return {mean}, length {self.mean_length:.0f}"
        return (
            f"{self.episodes} episodes: mean return {mean} (95% interval {low} to {high}), "
            f"least {least}, most {most}, mean length {self.mean_length:.1f}"
        )

    def _table(self) -> str:
        rows = [each._cells(name) for name, each in [*self.tasks.items(), ("all", self)]]  # noqa: SLF001
        columns = [[pairs[0][0], *(cell for _, cell in pairs)] for pairs in zip(*rows, strict=True)]
        padded = [
            [(str.rjust if number else str.ljust)(cell, max(map(len, cells))) for cell in cells]
            for number, cells in enumerate(columns)
        ]
        return "\n".join("  ".join(line) for line in zip(*padded, strict=True))

    def _cells(self, name: str) -> list[tuple[str, str]]:
        """One row of the table, as pairs of a heading and a cell."""
        cells = [("task", name), ("episodes", str(self.episodes))]
        if self.success_interval is not None:
            low, high = self.success_interval
            cells.append(("success", f"{self.success_rate:.1%}"))
            cells.append(("95% interval", f"{low:.1%} to {high:.1%}"))
        return [
            *cells,
            ("mean return", _spell(self.mean)),
            ("95% interval", " to ".join(map(_spell, self.interval))),
            ("mean length", f"{self.mean_length:.1f}"),
        ]


def _spell(figure: float | list[float]) -> str:
    return f"[{', '.join(map(_spell, figure))}]" if isinstance(figure, list) else f"{figure:.5g}"


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def summarize(by_task: Mapping[str | None, list[Score]]) -> Summary:
    """Sums go by task and then by seed, so that they round alike in every run."""
    ordered = {task: sorted(scores) for task, scores in by_task.items() if scores}
    tasks = {task: _summarize(scores, {}) for task, scores in ordered.items() if task is not None}
    return _summarize([score for scores in ordered.values() for score in scores], tasks)


def _summarize(scores: list[Score], tasks: dict[str, Summary]) -> Summary:
    _, rewards, lengths, successes = zip(*scores, strict=True)
    returns, count = np.array(rewards, np.float64), len(scores)
    with np.errstate(all="ignore"):
        mean = returns.mean(axis=0)
        std = np.sqrt(np.square(returns - mean).sum(axis=0) / (count - 1))
        margin = std * student_quantile(max(count - 1, 1)) / math.sqrt(count)
        interval = (mean - margin).tolist(), (mean + margin).tolist()
    rate = None if successes[0] is None else sum(successes) / count
    return Summary(
        episodes=count,
        mean=mean.tolist(),
        std=std.tolist(),
        interval=interval,
        min=returns.min(axis=0).tolist(),
        max=returns.max(axis=0).tolist(),
        mean_length=sum(lengths) / count,
        success_rate=rate,
        success_interval=None if rate is None else wilson_interval(sum(successes), count),
        tasks=tasks,
    )
