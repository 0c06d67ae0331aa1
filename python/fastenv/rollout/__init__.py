"""Exact evaluation and rollouts. docs/evaluation.md is the manual."""

from fastenv.rollout.run import Run, run_episodes
from fastenv.rollout.summary import Summary

__all__ = ["Run", "Summary", "run_episodes"]
