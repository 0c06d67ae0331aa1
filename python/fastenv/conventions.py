"""Reading what ``step`` and ``reset`` return, under old conventions as well as today's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

StepResult = tuple[Any, Any, Any, Any, dict[str, Any]]


def read_info(info: Any, call: str) -> dict[str, Any]:
    if isinstance(info, dict):
        return info
    if info is None or isinstance(info, Mapping):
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
        return result[0], result[1], result[2], result[3], info
    observation, reward, done, _ = result
    truncated = bool(done) and bool(info.get("TimeLimit.truncated", False))
    return observation, reward, bool(done) and not truncated, truncated, info


def read_reset(result: Any, space: Any) -> tuple[Any, dict[str, Any]]:
    is_pair = isinstance(result, (tuple, list)) and len(result) == 2
    if is_pair and (result[1] is None or isinstance(result[1], Mapping)):
        return result[0], read_info(result[1], "reset")
    return result, {}
