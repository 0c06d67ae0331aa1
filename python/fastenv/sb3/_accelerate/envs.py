"""Steps a stack of vector wrappers, and does other work while the envs run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from numpy.typing import NDArray
from stable_baselines3.common import vec_env

from fastenv._api.base import poller_of
from fastenv.sb3._accelerate.recognition import Checks, Unrecognised
from fastenv.sb3._accelerate.wrappers import LeanStep, Step, plan_wrapper
from fastenv.sb3._vec_env import VecEnv

T = TypeVar("T")

_OUR_STEP = VecEnv.step
_SENDERS = (VecEnv.step_async, vec_env.SubprocVecEnv.step_async)


class Stepper:
    """The outer wrappers that are recognised take lean steps. The rest take their own."""

    def __init__(self, envs: Any, checks: Checks) -> None:
        self._outer = self._inner = envs
        self._lean: list[tuple[Any, LeanStep]] = []  # Innermost first.
        self._is_split = self._overlaps = False
        with checks.part("the envs"):
            if checks.method(envs, "step") is not _OUR_STEP:
                checks.require(envs, "VecEnv.step")
            self._is_split = True
            while (lean := plan_wrapper(self._inner, checks)) is not None:
                checks.watch(self._inner, "venv")
                self._lean.insert(0, (self._inner, lean))
                self._inner = self._inner.venv
            self._overlaps = _only_sends(envs, checks)

    def step(self, actions: NDArray[Any], work: Callable[[], T]) -> tuple[Step, T]:
        """``work`` is done before the step, or during it where nothing can tell the difference."""
        if self._overlaps:
            try:
                self._outer.step_async(actions)
                result = work()
                step = self._inner.step_wait()
            except KeyboardInterrupt:
                if isinstance(base := self._outer.unwrapped, VecEnv):
                    # It may have come between the two halves of the step.
                    poller_of(base).note_interruption()
                raise
        else:
            result = work()
            if not self._is_split:
                return self._outer.step(actions), result
            self._outer.step_async(actions)
            step = self._inner.step_wait()
        for wrapper, lean in self._lean:
            step = lean(wrapper, *step)
        return step, result


def _only_sends(envs: Any, checks: Checks) -> bool:
    """Whether ``step_async`` starts the envs and leaves the last observations as they are."""
    while isinstance(envs, vec_env.VecEnvWrapper):
        try:
            checks.require(envs, "VecEnvWrapper.step_async")
        except Unrecognised:
            return False
        envs = envs.venv
    return checks.method(envs, "step_async") in _SENDERS
