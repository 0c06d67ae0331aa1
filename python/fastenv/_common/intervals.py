"""95% confidence intervals, without SciPy."""

from __future__ import annotations

import math

import numpy as np

_Z = 1.9599639845400536  # 95% of a normal distribution lies within it.


def wilson_interval(count: int, total: int) -> tuple[float, float]:
    """For a rate. Unlike the normal approximation, it keeps a width at rates of 0 and 1."""
    centre = count + _Z**2 / 2
    spread = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4)
    low, high = ((centre + sign * spread) / (total + _Z**2) for sign in (-1, 1))
    return 0.0 if count == 0 else low, 1.0 if count == total else high


def student_quantile(degrees: int) -> float:
    """The t that 95% of Student's distribution lies within, to about seven digits.

    With t = sqrt(degrees) tan(angle), the angle's density goes as cos(angle) ** (degrees - 1).
    """
    angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 20_001)
    density = np.cos(angles) ** (degrees - 1)
    areas = np.cumsum(density) - (density + density[0]) / 2
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * areas[-1], areas, angles))
