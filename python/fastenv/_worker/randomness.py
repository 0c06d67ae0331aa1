"""The process-wide random generators of a worker."""

from __future__ import annotations

import random
import secrets
import sys

import numpy as np


def seed_globals(seed: int | None) -> None:
    """With None, gives this process streams that its fork siblings do not share."""
    if seed is None:
        seed = secrets.randbits(63)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.manual_seed(seed % 2**63)
