"""Reading what ``step`` and ``reset`` return, under old conventions as well as today's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from fastenv._spaces.layout import is_array_space

StepResult = tuple[Any, Any, Any, Any, dict[str, Any]]


def read_info(info: Any, call: str) -> dict[str, Any]:
    if isinstance(info, dict):
        return info
    if _could_be_info(info):
        return dict(info or {})
    raise TypeError(f"{call}() returned the info {info!r:.80}; return a dict, {{}} if it is empty")


def read_step(result: Any) -> StepResult:
    """Five values as they are; four with ``done`` split by ``info["TimeLimit.truncated"]``."""
    if not isinstance(result, (tuple, list)) or len(result) not in (4, 5):
        raise TypeError(
            f"step() returned {result!r:.80}; "
            "return (observation, reward, terminated, truncated, info)"
        )
    info = read_info(result[-1], "step")
    if len(result) == 5:
        return result[0], result[1], read_flag(result[2]), read_flag(result[3]), info
    done = read_flag(result[2])
    truncated = done and bool(info.get("TimeLimit.truncated", False))
    return result[0], result[1], done and not truncated, truncated, info


def read_reset(
    result: Any, space: Any, returns_info: bool | None = None
) -> tuple[Any, dict[str, Any]]:
    """An observation and an info, from a pair of them or from a bare observation."""
    if result is None:
        raise TypeError("reset() returned None; return (observation, info)")
    has_two = isinstance(result, (tuple, list)) and len(result) == 2
    if returns_info is None:
        returns_info = has_two and _is_observation_and_info(result, space)
    if not returns_info:
        return result, {}
    if not has_two:
        raise TypeError(
            f"reset() returned {result!r:.80}, not (observation, info); "
            "leave out reset_returns_info=True"
        )
    return result[0], read_info(result[1], "reset")


def _is_observation_and_info(two: Any, space: Any) -> bool:
    first_fits, whole_fits = _has_form(two[0], space), _has_form(two, space)
    if not _could_be_info(two[1]):
        return first_fits and not whole_fits  # So that the error is about the info.
    if first_fits != whole_fits:
        return first_fits
    # Where the space fits neither, a tuple is taken at its word. A list may hold one dict a player.
    if not first_fits and isinstance(two, tuple):
        return True
    raise TypeError(
        f"reset() returned {two!r:.80}, which may be (observation, info) or one observation of two "
        f"parts, and observation_space fits {'both' if first_fits else 'neither'}; "
        "say which with fastenv.adapt(env, reset_returns_info=True) or False"
    )


def _has_form(value: Any, space: Any) -> bool:
    """Looser than ``contains``, as real envs stray from their bounds and dtypes."""
    if isinstance(space, spaces.Tuple):
        is_sequence = isinstance(value, (tuple, list)) or np.ndim(value) > 0
        return is_sequence and len(value) == len(space) and all(map(_has_form, value, space))
    if isinstance(space, spaces.Dict):
        return isinstance(value, Mapping) and all(
            key in value and _has_form(value[key], part) for key, part in space.items()
        )
    if isinstance(space, spaces.Sequence) and not space.stack:
        is_sequence = isinstance(value, (tuple, list))
        return is_sequence and all(_has_form(item, space.feature_space) for item in value)
    try:
        if is_array_space(space):
            array = np.asarray(value)
            return array.shape == space.shape and array.dtype.kind in "biuf"
        return bool(space.contains(value))
    except Exception:  # A space of the user's own may raise anything at a value of another form.
        return False


def _could_be_info(value: Any) -> bool:
    return value is None or isinstance(value, Mapping)


def read_flag(flag: Any) -> bool:
    # Any list or dict of flags is true, and would end every episode at its first step.
    if isinstance(flag, (list, tuple, dict)) or getattr(flag, "ndim", 0) > 0:
        if isinstance(flag, dict) or np.asarray(flag).size != 1:
            raise TypeError(f"step() returned {flag!r:.80} as a done flag; return one bool")
        return bool(np.asarray(flag).item())
    return bool(flag)
