"""Exact evaluation and rollouts. docs/evaluation.md is the manual."""

from fastenv._evaluation.run import Run, run_episodes
from fastenv._evaluation.summary import Summary

__all__ = ["Run", "Summary", "run_episodes"]
