"""Which envs have a kernel, and what a kernel must refuse."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from fastenv._common.options import Rule, whole_number

ADVICE = 'leave out vectorization_mode="native" to step Python envs'

_FLAG = Rule(lambda value: isinstance(value, (bool, np.bool_)), "True or False")
# Larger ones would throw the state out of the range in which the kernels are exact.
_NUMBER = Rule(
    lambda value: isinstance(value, Real) and math.fabs(value) <= 1e6, "a number, within 1e6 of 0"
)


class Model(NamedTuple):
    name: str
    keyword: str | None = None  # The env's one keyword, which is the kernel's setting.
    default: float = 0.0
    rule: Rule = _NUMBER


_PACKAGE = "gymnasium.envs.classic_control"
_MODELS = {
    f"{_PACKAGE}.cartpole:CartPoleEnv": Model("CartPole", "sutton_barto_reward", False, _FLAG),
    f"{_PACKAGE}.pendulum:PendulumEnv": Model("Pendulum", "g", 10.0),
    f"{_PACKAGE}.acrobot:AcrobotEnv": Model("Acrobot"),
    f"{_PACKAGE}.mountain_car:MountainCarEnv": Model("MountainCar", "goal_velocity"),
    f"{_PACKAGE}.continuous_mountain_car:Continuous_MountainCarEnv": Model(
        "MountainCarContinuous", "goal_velocity"
    ),
}


@dataclass(frozen=True)
class NativeFactory:
    """A batch of one such factory runs on its kernel. Called, it makes the Python env."""

    make_env: Callable[[], gym.Env[Any, Any]]
    model: str
    setting: float

    def __call__(self) -> gym.Env[Any, Any]:
        return self.make_env()


def refusal(what: str) -> str:
    return f"a native kernel cannot honour {what}; remove it, or {ADVICE}"


def native_factory(
    make_env: Callable[[], gym.Env[Any, Any]],
    spec: EnvSpec,
    keywords: Mapping[str, Any],
    wrappers: Sequence[Any],
) -> NativeFactory:
    """Raises unless a kernel does just what ``make_env``, made of the other arguments, would."""
    model = _model_of(spec)
    names = [wrapper.name for wrapper in spec.additional_wrappers]
    names += [getattr(wrapper, "__name__", f"{wrapper!r:.120}") for wrapper in wrappers]
    if names:
        raise ValueError(
            f"a native kernel cannot apply the wrapper {names[0]}; "
            f"wrap the whole batch in a vector wrapper, or {ADVICE}"
        )
    for name, value in keywords.items():
        if name == model.keyword:
            model.rule.require(name, value)
        elif name == "max_episode_steps":
            if value != -1:  # Gymnasium's way to ask for no limit.
                whole_number(1).check(name, value)
        elif name != "disable_env_checker" and (name != "render_mode" or value is not None):
            raise ValueError(refusal(f"the keyword {name}={value!r:.80} of {spec.id}"))
    setting = keywords.get(model.keyword or "", model.default)
    return NativeFactory(make_env, model.name, float(setting))


def _model_of(spec: EnvSpec) -> Model:
    entry = spec.entry_point
    if isinstance(entry, type):
        entry = f"{entry.__module__}:{entry.__qualname__}"
    if isinstance(entry, str) and entry in _MODELS:
        return _MODELS[entry]
    names = ", ".join(model.name for model in _MODELS.values())
    raise ValueError(
        f"{spec.id} has no native kernel: its entry point, {entry!r:.120}, is not Gymnasium's "
        f"own for any of {names}; {ADVICE}"
    )
