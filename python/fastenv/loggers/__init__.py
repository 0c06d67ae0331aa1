"""Hooks for ``on_episode_end=`` that record episodes. See docs/episodes.md."""

from fastenv._common import packaging as _packaging
from fastenv.loggers._console import Console
from fastenv.loggers._monitor_csv import MonitorCSV
from fastenv.loggers._tensor_board import TensorBoard

__all__ = ["Console", "MonitorCSV", "TensorBoard"]

_packaging.publish(__name__, map(globals().get, __all__))
