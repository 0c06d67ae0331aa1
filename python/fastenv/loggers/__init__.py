"""Hooks for ``on_episode_end=`` that record episodes. docs/loggers.md describes their output."""

from fastenv.loggers.console import Console
from fastenv.loggers.monitor_csv import MonitorCSV
from fastenv.loggers.tensor_board import TensorBoard

__all__ = ["Console", "MonitorCSV", "TensorBoard"]
