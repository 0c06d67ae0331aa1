"""Checking the ids and indices by which users choose envs."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np

from fastenv._common.errors import name_envs


def whole_numbers(given: Any) -> list[int]:
    """One number or several, as a list. A bool is refused, as it most likely belongs to a mask."""
    if isinstance(given, np.ndarray) and given.dtype.kind in "iu" and given.ndim == 1:
        return list(given.tolist())
    is_many = isinstance(given, Iterable) and getattr(given, "ndim", 1) != 0
    numbers = []
    for each in given if is_many else [given]:
        if isinstance(each, (bool, np.bool_)) or not isinstance(each, SupportsIndex):
            raise TypeError(
                f"the env index {each!r:.80} is not valid; give whole numbers "
                "(np.flatnonzero makes them from a mask)"
            )
        numbers.append(operator.index(each))
    return numbers


def distinct_ids(env_ids: Any) -> list[int]:
    if env_ids is None:
        raise TypeError("env_ids is None; give whole numbers, such as the ids that recv() returned")
    chosen = whole_numbers(env_ids)
    if len(set(chosen)) < len(chosen):
        repeated = [each for each, times in Counter(chosen).items() if times > 1]
        raise ValueError(f"env_ids repeats {name_envs(repeated)}; give each id once")
    return chosen
