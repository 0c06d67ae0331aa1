"""The account of one finished episode."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

FAILURE_KEY = "env_failure"  # In the last info of an episode that a restart cut short.


@dataclass(slots=True)
class Episode:
    """What ``on_episode_end`` hooks receive, and ``run_episodes`` yields.

    Attributes:
        env_id: Which env of the batch played it or, in a batch of games, which row.
        number: Its place among the batch's finished episodes, from 1.
        reward: The sum of the env's own rewards, before any ``transform_reward``: a float, or
            an array for vector rewards.
        length: Its steps.
        terminated: Whether the env ended it.
        truncated: Whether a time limit or a failure ended it.
        seconds: Wall-clock time from its reset to its end.
        total_steps: Env steps that the whole batch had taken by then.
        info: The info of its last step.
        variables: What was put in ``envs.variables[env_id]`` while it ran.
        failure: Why it was cut short under ``on_failure="restart"``; otherwise None.
        game_id: The number of the game that the row belongs to. Without games, ``env_id``.
        agent: The row's agent in a parallel game; otherwise None.
        seed: The seed of its reset, if ``run_episodes`` played it; otherwise None.
        task: Its task's name, if ``run_episodes`` was given tasks; otherwise None.
        success: Whether any of its steps met ``run_episodes``' ``success=``; None without that.
    """

    env_id: int
    number: int
    reward: Any
    length: int
    terminated: bool
    truncated: bool
    seconds: float
    total_steps: int
    info: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, Any] = field(default_factory=dict)
    failure: str | None = None
    game_id: int | None = None
    agent: Any = None
    seed: int | None = None
    task: str | None = None
    success: bool | None = None

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """An episode that an earlier release pickled gets the defaults of the newer fields."""
        Episode.__init__(self, **state[1])
