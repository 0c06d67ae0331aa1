"""The options that all batch classes share. docs/reference.md explains each."""

from __future__ import annotations

import difflib
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, NamedTuple, TypedDict, cast

from gymnasium import Space

from fastenv._common.episode import Episode

Hook = Callable[[Episode], object]
Environ = Mapping[str, str]


class Cluster(ABC):
    """Other machines that hold the workers. Its methods are for fastenv alone."""

    _supports: ClassVar[Any]  # As its backend declares.

    @abstractmethod
    def _room(self) -> int:
        """How many workers fit."""

    @abstractmethod
    def _make_backend(self, *arguments: Any) -> Any:
        """Stands in for the engine's ``ProcessBackend``."""


class Options(TypedDict, total=False):
    """Keywords that every batch class accepts. None is the same as leaving one out."""

    workers: int | Literal["auto"] | None
    worker_env: Environ | Sequence[Environ] | Callable[[int], Environ] | None
    spare_fns: Sequence[Callable[[], Any]] | None
    cluster: Cluster | None
    fuse: bool | None

    on_episode_end: Hook | Sequence[Hook] | None
    record_episodes: bool | None
    max_episode_steps: int | None
    reset_schedule: Callable[[int, int], Mapping[str, Any] | None] | None
    transform_obs: Callable[[Any], Any] | None
    transform_reward: Callable[[Any], Any] | None
    observation_space: Space[Any] | None

    env_timeout: float | None
    on_failure: Literal["raise", "restart"] | None
    max_restarts: int | None
    restart_backoff: float | None
    recycle_after_episodes: int | None
    recycle_above_bytes: int | None


StartMethod = Literal["forkserver", "spawn", "fork"]


class Rule(NamedTuple):
    accepts: Callable[[Any], bool]
    wanted: str

    def check(self, name: str, value: object) -> None:
        """None passes, as it stands for the default."""
        if value is not None:
            self.require(name, value)

    def require(self, name: str, value: object) -> None:
        if not self.accepts(value):
            raise ValueError(f"{name}={value!r} is not valid: give {self.wanted}")


def whole_number(least: int) -> Rule:
    return Rule(
        lambda value: (
            isinstance(value, Integral)
            and not isinstance(value, bool)
            and least <= int(value) < 2**63
        ),
        f"a whole number, at least {least}",
    )


def one_of(*choices: str) -> Rule:
    return Rule(
        lambda value: isinstance(value, str) and value in choices,
        " or ".join(map(repr, choices)),
    )


def _is_seconds(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


def _is_list(value: object) -> bool:
    return isinstance(value, (list, tuple))


SECONDS = Rule(_is_seconds, "a number of seconds")
TIMEOUT = Rule(lambda value: _is_seconds(value) and value > 0, "seconds, above 0")
FLAG = Rule(lambda value: isinstance(value, bool), "True or False")
_START_METHOD = one_of("forkserver", "spawn", "fork")
_RULES = {
    "workers": Rule(
        lambda value: one_of("auto").accepts(value) or whole_number(0).accepts(value),
        '"auto", 0 (no worker processes) or a number of processes',
    ),
    "worker_env": Rule(
        lambda value: callable(value) or isinstance(value, Mapping) or _is_list(value),
        "a dict of environment variables, a list with one per worker, or a function of the worker",
    ),
    "spare_fns": Rule(
        lambda value: _is_list(value) and all(map(callable, value)),
        "a list of factories, one for each in env_fns",
    ),
    "cluster": Rule(lambda value: isinstance(value, Cluster), "a fastenv.remote.Ray(...)"),
    "fuse": FLAG,
    "on_episode_end": Rule(
        lambda value: all(map(callable, value if _is_list(value) else [value])),
        "a function of an Episode, or a list of them",
    ),
    "record_episodes": FLAG,
    "max_episode_steps": whole_number(1),
    "reset_schedule": Rule(callable, "a function of (env_id, episode)"),
    "transform_obs": Rule(callable, "a function of an observation"),
    "transform_reward": Rule(callable, "a function of a reward"),
    "observation_space": Rule(lambda value: isinstance(value, Space), "a Gymnasium space"),
    "env_timeout": TIMEOUT,
    "on_failure": one_of("raise", "restart"),
    "max_restarts": whole_number(1),
    "restart_backoff": SECONDS,
    "recycle_after_episodes": whole_number(1),
    "recycle_above_bytes": whole_number(1),
}
_NEVER_AWAITED = ("on_episode_end", "reset_schedule", "transform_obs", "transform_reward")


def _holds_async(value: Any) -> bool:
    return any(map(inspect.iscoroutinefunction, value if _is_list(value) else [value]))


def check_options(options: Mapping[str, Any], start_method: str | None) -> Options:
    """Returns the options that are not None, or raises for the first bad one."""
    for name, value in options.items():
        if name not in _RULES:
            close = difflib.get_close_matches(name, _RULES, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the options are {list(_RULES)}"
            raise TypeError(f"fastenv has no option {name!r}; {hint}")
        _RULES[name].check(name, value)
        if name in _NEVER_AWAITED and _holds_async(value):
            raise TypeError(
                f"{name}= is `async def`, and nothing would await it; give a plain function "
                "(only fastenv.aio awaits on_episode_end and reset_schedule)"
            )
    _START_METHOD.check("start_method (or context)", start_method)
    given = {name: value for name, value in options.items() if value is not None}
    if "observation_space" in given and "transform_obs" not in given:
        raise ValueError(
            "observation_space= describes what transform_obs= returns, and there is none; "
            "to correct an env's own space, use fastenv.adapt(env, observation_space=...)"
        )
    return cast("Options", given)
