"""Checking seeds, and the formulas that derive them. Changing one changes users' seeded runs."""

from __future__ import annotations

import hashlib
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


class DrawnSeed(int):
    """A seed that was drawn at random for want of one, so a schedule's seed overrides it."""


def check_seed(seed: Any) -> int | None:
    if seed is None:
        return None
    try:
        number = operator.index(seed)
    except TypeError:
        raise TypeError(f"the seed {seed!r} is not valid; give a whole number or None") from None
    if number < 0:
        raise ValueError(f"the seed {number} is negative; give 0 or more")
    return number


def seeds_for(seed: Any, env_ids: Sequence[int]) -> list[int | None]:
    """One int gives env *i* ``seed + i``. A sequence gives one seed per env."""
    if not isinstance(seed, Iterable) or getattr(seed, "ndim", 1) == 0:
        first = check_seed(seed)
        return [None if first is None else first + env_id for env_id in env_ids]
    seeds = [check_seed(each) for each in seed]
    if len(seeds) != len(env_ids):
        raise ValueError(
            f"got {len(seeds)} seeds for {len(env_ids)} envs; give one each, or one int"
        )
    return seeds


def block_seeds(seed: Any, firsts: Sequence[int]) -> list[int | None]:
    """Each batched env takes one int: that of its first row, from which most count upwards."""
    if not isinstance(seed, Iterable) or getattr(seed, "ndim", 1) == 0:
        return seeds_for(seed, firsts[:-1])
    seeds = seeds_for(seed, range(firsts[-1]))
    for first, end in itertools.pairwise(firsts):
        if seeds[first:end] != seeds_for(seeds[first], range(end - first)):
            raise ValueError(
                "a batched env takes one seed, so its rows cannot each have their own; give one "
                f"int, or seeds that rise by 1 from row {first} to row {end - 1}"
            )
    return [seeds[first] for first in firsts[:-1]]


def mixed_seed(*parts: Any) -> int:
    """63 bits, for the global streams of envs in workers."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def derived_seed(base: int, env_id: int, number: int) -> int:
    """A seed of 31 bits, which old simulators take too."""
    return int(np.random.SeedSequence(base, spawn_key=(env_id, number)).generate_state(1)[0]) >> 1


def action_space_seed(reset_seed: int, depth: int) -> int:
    """For a rebuilt env's layer. The env gets ``reset_seed`` too, and must not draw alike."""
    return int(np.random.SeedSequence(reset_seed, spawn_key=(8, depth)).generate_state(1)[0])


def seating_generator(seed: int) -> np.random.Generator:
    """Draws a game's seats and opponents. The game gets ``seed`` too, and must not draw alike."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(7,)))


def player_seeds(match_seed: int, count: int) -> list[int]:
    """A seed for each seat's agent in one game of a tournament."""
    return list(map(int, np.random.SeedSequence(match_seed, spawn_key=(0,)).generate_state(count)))


def generator_seed(agent_seed: int, number: int) -> int:
    """The seed of one of the generators that an agent in a game holds."""
    return int(np.random.SeedSequence(agent_seed, spawn_key=(number,)).generate_state(1)[0])


def hashed(text: str, bits: int) -> int:
    """A dial-in client's first seed, from "SEED:IDENTITY", or its first id in PARL's protocol."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest(), "big") >> (256 - bits)
