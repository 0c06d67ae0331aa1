"""Getting what envs print out of their worker."""

from __future__ import annotations

import sys


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (AttributeError, OSError, ValueError):
            continue
