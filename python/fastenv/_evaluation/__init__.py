"""``run_episodes``: evaluation and rollouts. docs/evaluation.md is the manual.

In the main process, ``EpisodeScheduler`` takes episodes from an ``EpisodeQueue`` and starts them in
a ``Pool``, and a ``Player`` steps them. Each row of that pool has an ``EpisodeRunner``, which holds
the user's env, keeps the episode's totals, and sends them back as a ``Report`` in the info.
"""

from fastenv._evaluation.run import Run, run_episodes
from fastenv._evaluation.summary import Summary

__all__ = ["Run", "Summary", "run_episodes"]
