"""Refusing envs that are seeded when built, whose copies all play the same episodes.

``RepeatCheck`` compares fingerprints, which costs the envs nothing. Copies also agree by chance,
or because the env is deterministic, so ``copies_repeat`` then tests one env before any refusal.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastenv._evaluation.report import Fingerprint, InvalidResultsError
from fastenv._evaluation.tasks import Task

FINGERPRINTED_EPISODES = 32  # Of each copy.

_REPLAYS = 8
_TRIAL_EPISODES = 16
# Unseeded copies agree on a sequence with this many changes in under 1 of 1,000 tests.
_LEAST_CHANGES = 3


def checksum(value: Any, before: int = 0) -> int:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        for item in value:
            before = checksum(item, before)
        return before
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype != object:
        return zlib.crc32(array.tobytes(), before)
    return zlib.crc32(repr(value).encode(), before)


class _Agreement:
    """Whether all copies have had the same checksum for their *n*-th episode, for every *n*."""

    def __init__(self) -> None:
        self.by_ordinal: dict[int, int] = {}
        self.has_matched = self.is_cleared = False

    def add(self, ordinal: int, value: int) -> None:
        self.has_matched |= ordinal in self.by_ordinal
        self.is_cleared |= self.by_ordinal.setdefault(ordinal, value) != value

    def holds(self) -> bool:
        return self.has_matched and not self.is_cleared

    def varies(self) -> bool:
        return len(set(self.by_ordinal.values())) > 1


class RepeatCheck:
    """One task's. Runs in the main process."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._starts, self._wholes = _Agreement(), _Agreement()

    def add(self, fingerprint: Fingerprint, test: Callable[..., bool], *, is_last: bool) -> None:
        """``test`` calls ``EpisodeRunner.copies_repeat`` on the env that has just finished."""
        starts, wholes = self._starts, self._wholes
        starts.add(fingerprint.ordinal, fingerprint.start)
        wholes.add(fingerprint.ordinal, fingerprint.whole)
        # Where each copy has played only once, nothing shows yet whether the episodes vary.
        played_once = is_last and len(starts.by_ordinal) == 1
        if played_once and wholes.holds():
            repeats = test(with_steps=False, varies=False) or test(with_steps=True, varies=False)
        elif starts.holds() and (starts.varies() or played_once):
            starts.is_cleared = True
            repeats = test(with_steps=False, varies=starts.varies())
        elif wholes.holds() and wholes.varies():
            wholes.is_cleared = True
            repeats = test(with_steps=True, varies=True)
        else:
            return
        if repeats:
            raise InvalidResultsError(
                f"every copy of {self._task} plays the same episodes, whatever seed its reset "
                "gets, so they would be counted more than once; give the factory a seed parameter "
                "with no default, and build the env with it: `lambda seed: make_env(seed=seed)`"
            )


def copies_repeat(
    play: Callable[[int], int],
    rebuild: Callable[[int], None],
    seed: int,
    expected: int | None,
    *,
    varies: bool,
) -> bool:
    """Whether two new envs play one varied sequence of episodes under different seeds.

    Args:
        play: From a seed to the checksum of its episode.
        rebuild: Replaces the env with a new one.
        expected: The checksum that ``seed`` gave, if it is known.
        varies: Whether the env's episodes are known to differ from one another.
    """
    expected = play(seed) if expected is None else expected
    if all(play(seed) == expected for _ in range(_REPLAYS if varies else 1)):
        return False  # The seed decides the episode.
    sequences = []
    for first in (0, _TRIAL_EPISODES):
        rebuild(first)
        sequences.append([play(each) for each in range(first, first + _TRIAL_EPISODES)])
    changes = sum(one != other for one, other in itertools.pairwise(sequences[0]))
    return sequences[0] == sequences[1] and changes >= _LEAST_CHANGES
