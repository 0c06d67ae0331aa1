"""The versions and the hardware that a figure belongs with. No package is imported for them."""

from __future__ import annotations

import contextlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from fastenv._backends.placement import usable_cpus

DISTRIBUTION = "fastenv-rl"
_DISTRIBUTIONS = (DISTRIBUTION, "numpy", "gymnasium", "stable-baselines3", "torch")


def installed_versions() -> dict[str, str | None]:
    """None stands for a distribution that is not installed."""
    return {"python": platform.python_version()} | {
        name: version_of(name) for name in _DISTRIBUTIONS
    }


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def hardware() -> dict[str, Any]:
    return {
        "cpu": _cpu_name(),
        "cpus": os.cpu_count(),
        "usable_cpus": usable_cpus(),
        "memory_bytes": psutil.virtual_memory().total,
        "platform": platform.platform(),
    }


def _cpu_name() -> str:
    with contextlib.suppress(OSError, ValueError):
        if found := re.search(
            r"^model name\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE
        ):
            return found[1].strip()
    return platform.processor() or platform.machine()
