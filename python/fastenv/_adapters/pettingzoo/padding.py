"""Pads spaces of different sizes to one, and converts values to and from it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

_ARRAYS = (spaces.Box, spaces.MultiBinary, spaces.MultiDiscrete)


class UnpaddableError(ValueError):
    """The spaces differ by more than their sizes."""


def widest(own: Sequence[Any]) -> Space[Any]:
    """The smallest space that holds the padded values of all of ``own``."""
    first = own[0]
    if all(space == first for space in own[1:]):
        return first  # type: ignore[no-any-return]
    if any(type(space) is not type(first) for space in own):
        raise UnpaddableError
    if isinstance(first, spaces.Discrete):
        start = min(space.start for space in own)
        return spaces.Discrete(max(space.start + space.n for space in own) - start, start=start)
    if isinstance(first, spaces.Dict):
        keys = dict.fromkeys(key for space in own for key in space)
        return spaces.Dict([(k, widest([s[k] for s in own if k in s.spaces])) for k in keys])
    if isinstance(first, spaces.Tuple) and len({len(space) for space in own}) == 1:
        return spaces.Tuple([widest(parts) for parts in zip(*own, strict=True)])
    if isinstance(first, _ARRAYS) and len({len(space.shape) for space in own}) == 1:
        return _widest_array(own)
    raise UnpaddableError


def _widest_array(own: Sequence[Any]) -> Space[Any]:
    shape = tuple(max(sizes) for sizes in zip(*(space.shape for space in own), strict=True))
    if isinstance(own[0], spaces.MultiBinary):
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    dtype: Any = np.result_type(*(space.dtype for space in own))
    lows, highs = zip(*map(_bounds, own), strict=True)
    low = np.min([_padded(each, shape, dtype) for each in lows], axis=0)
    high = np.max([_padded(each, shape, dtype) for each in highs], axis=0)
    if isinstance(own[0], spaces.Box):
        return spaces.Box(low, high, shape, dtype)
    return spaces.MultiDiscrete(high - low + 1, dtype, start=low)


def _bounds(space: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, np.int8), np.ones(space.shape, np.int8)
    return space.start, space.start + space.nvec - 1


def _corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def _padded(array: NDArray[Any], shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    padded = np.zeros(shape, dtype)
    padded[_corner(array.shape)] = array
    return padded


def widen(value: Any, own: Any, wide: Any) -> Any:
    """An observation of ``own`` as one of ``wide``: zeros follow it on every axis."""
    if isinstance(own, spaces.Dict):
        return {
            key: widen(value[key], own[key], part) if key in own.spaces else blank(part)
            for key, part in wide.items()
        }
    if isinstance(own, spaces.Tuple):
        return tuple(widen(*each) for each in zip(value, own, wide, strict=True))
    if not isinstance(own, _ARRAYS):
        return value
    array = np.asarray(value)
    if array.shape != own.shape:
        raise ValueError(f"an observation has shape {array.shape}, but its space is {own}")
    # A dtype that the space cannot hold is kept, so that the batch reports it.
    fits = np.can_cast(array.dtype, wide.dtype, "same_kind")
    return _padded(array, wide.shape, wide.dtype if fits else array.dtype)


def narrow(action: Any, own: Any) -> Any:
    """An action of a wider space as one of ``own``. A choice that it lacks becomes its first."""
    if isinstance(own, spaces.Dict):
        return {key: narrow(action[key], part) for key, part in own.items()}
    if isinstance(own, spaces.Tuple):
        return tuple(narrow(*each) for each in zip(action, own, strict=True))
    if isinstance(own, spaces.Discrete):
        return action if own.start <= action < own.start + own.n else own.start
    if not isinstance(own, _ARRAYS):
        return action
    part, (low, high) = np.asarray(action)[_corner(own.shape)], _bounds(own)
    if isinstance(own, spaces.Box):
        return np.clip(part, low, high).astype(own.dtype)
    return np.where((low <= part) & (part <= high), part, low).astype(own.dtype)


def blank(space: Any) -> Any:
    """The value of a space that is nearest to all zeros."""
    if isinstance(space, spaces.Dict):
        return {key: blank(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(blank, space))
    if isinstance(space, spaces.Discrete):
        return np.clip(0, space.start, space.start + space.n - 1)
    if isinstance(space, _ARRAYS):
        return np.clip(np.zeros(space.shape, space.dtype), *_bounds(space))
    space = copy.deepcopy(space)
    space.seed(0)
    return space.sample()


def flat_mask(mask: Any, own: Any, wide: Any) -> NDArray[np.bool_]:
    """Which actions of ``wide`` are legal, as MaskablePPO lays them out. None allows ``own``'s."""
    choices, wide_choices = _choices(own), _choices(wide)
    size = sum(count for _, count in choices)
    if mask is None:
        flat = np.ones(size, np.bool_)
    else:
        is_nested = isinstance(mask, tuple) and not isinstance(own, spaces.Discrete)
        flat = np.array(np.concatenate(mask) if is_nested else mask, np.bool_)
    if flat.shape != (size,):
        raise ValueError(f"an action mask has shape {flat.shape}, but {own} needs ({size},)")
    if choices == wide_choices:
        return flat
    parts = [np.zeros(count, np.bool_) for _, count in wide_choices]
    for part, (wide_start, _), (start, count) in zip(parts, wide_choices, choices, strict=False):
        part[start - wide_start :][:count], flat = flat[:count], flat[count:]
    for part in parts[len(choices) :]:
        part[0] = True  # A part that is thrown away still needs one choice.
    return np.concatenate(parts)


def has_choices(space: Space[Any]) -> bool:
    if isinstance(space, (spaces.MultiDiscrete, spaces.MultiBinary)):
        return len(space.shape) == 1
    return isinstance(space, spaces.Discrete)


def _choices(space: Any) -> list[tuple[int, int]]:
    """The first value and the number of values of each part of an action."""
    if not has_choices(space):
        raise TypeError(f"action masks need discrete actions, and this game's are {space}")
    if isinstance(space, spaces.Discrete):
        return [(int(space.start), int(space.n))]
    return [(int(low), int(high - low + 1)) for low, high in zip(*_bounds(space), strict=True)]
