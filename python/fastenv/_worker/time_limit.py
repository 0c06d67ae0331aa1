"""Showing an env's wrappers that ``max_episode_steps`` truncates a step, as a TimeLimit would."""

from __future__ import annotations

import dis
import functools
import inspect
from typing import Any

import gymnasium as gym

from fastenv._adapters.asyncio import resolved, then
from fastenv._common.signatures import wrappers_of

# They report an episode only if they see it end.
_RECORDERS = {"Monitor", "RecordEpisodeStatistics"}
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


def last_step(env: Any, action: Any) -> Any:
    """Steps ``env``, with ``truncated`` set beneath its wrappers."""
    inner = _limited_layer(env)
    if inner is None:
        return env.step(action)
    own_step, step = vars(inner).get("step"), inner.step
    vars(inner)["step"] = lambda *args, **kwargs: then(_truncated, step(*args, **kwargs))
    try:
        return resolved(env.step(action))
    finally:
        del vars(inner)["step"]
        if own_step is not None:
            vars(inner)["step"] = own_step


def _limited_layer(env: Any) -> Any:
    """The deepest layer whose truncation leaves the step whole, or the one beneath a recorder.

    A wrapper that may repeat actions stops at a truncation, so it is told of one only if that is
    the way to reach a recorder beneath it.
    """
    inner, is_repeated = None, False
    for wrapper in wrappers_of(env):
        cls: type = type(wrapper)
        is_recorder = any(base.__name__ in _RECORDERS for base in cls.__mro__)
        is_repeated = is_repeated or (not is_recorder and _may_repeat(cls))
        if is_recorder or not is_repeated:
            inner = wrapper.env
    return inner if hasattr(inner, "__dict__") else None


@functools.cache
def _may_repeat(wrapper_class: type) -> bool:
    bases = [base for base in wrapper_class.__mro__ if base is not gym.Env]
    steps = [inspect.unwrap(vars(base)["step"]) for base in bases if "step" in vars(base)]
    return not all(map(_steps_once, steps))


def _steps_once(method: Any) -> bool:
    """Whether its code names ``.step`` once, and outside any loop."""
    code = list(dis.get_instructions(method)) if hasattr(method, "__code__") else []
    calls = [each.offset for each in code if each.opname in _LOADS and each.argval == "step"]
    return len(calls) == 1 and not any(
        each.opcode in (*dis.hasjrel, *dis.hasjabs)
        and each.argval <= calls[0] <= each.offset
        and "NO_INTERRUPT" not in each.opname  # An await, or the end of an except block.
        for each in code
    )


def _truncated(result: Any) -> Any:
    is_modern = isinstance(result, tuple) and len(result) == 5
    return (*result[:3], True, result[4]) if is_modern else result
