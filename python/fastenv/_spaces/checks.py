"""Checking that a batch's envs have the same spaces."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, Literal

from gymnasium import Space, spaces

from fastenv._common.errors import SpaceMismatchError
from fastenv._spaces.layout import Path, children_of, is_array_space, spell

# "equal": as Gymnasium requires. "bounds": observations' Box bounds may differ, as SB3 allows.
# "shapes": only structure, shapes and dtypes count.
Strictness = Literal["equal", "bounds", "shapes"]


def check_spaces(
    name: str, own: Sequence[Space[Any]], expected: Space[Any], strictness: Strictness, count: int
) -> None:
    """``own`` has the spaces of ``count`` envs, and then those of any spares."""
    warned = False
    for number, space in enumerate(own):
        owner = f"env {number}" if number < count else f"the spare of env {number - count}"
        for path, found, wanted in differences(space, expected):
            problem = f"{spell(name, path)} of {owner} is {found}, but the batch's is {wanted}"
            alike = are_alike(found, wanted)
            if alike and strictness == "bounds" and isinstance(found, spaces.Box):
                if not warned:
                    warnings.warn(f"{problem}; SB3 will use env 0's bounds", stacklevel=2)
                warned = True
            elif not (alike and strictness == "shapes"):
                advice = "give every env the same space, with a wrapper if need be"
                if alike and strictness == "equal" and name == "observation_space":
                    advice += ', or pass observation_mode="different"'
                raise SpaceMismatchError(f"{problem}; {advice}")


def differences(
    found: Space[Any], wanted: Space[Any], path: Path = ()
) -> list[tuple[Path, Space[Any], Space[Any]]]:
    """The parts of two spaces that are not equal, each with the keys that lead to it."""
    if found is wanted:
        return []
    own, others = children_of(found), children_of(wanted)
    if own is not None and others is not None and own.keys() == others.keys():
        return [
            difference
            for key, child in own.items()
            for difference in differences(child, others[key], (*path, key))
        ]
    # Copies of a space that compares by identity are never equal.
    compares = type(found).__eq__ is not object.__eq__
    same = found == wanted if compares else are_alike(found, wanted)
    return [] if same else [(path, found, wanted)]


def are_alike(found: Space[Any], wanted: Space[Any]) -> bool:
    """Whether two leaves are of one kind, shape and dtype. Their bounds may differ."""
    if children_of(found) is not None or children_of(wanted) is not None:
        return False
    same_kind = type(found).__name__ == type(wanted).__name__ or (
        is_array_space(found) and isinstance(found, type(wanted))
    )
    return same_kind and found.shape == wanted.shape and found.dtype == wanted.dtype
