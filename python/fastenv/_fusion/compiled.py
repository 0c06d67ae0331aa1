"""The C++ of cpp/fusion, under a name that can have a stub file of its own."""

from fastenv._core.fusion import *  # noqa: F403
