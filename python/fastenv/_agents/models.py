"""Anything with SB3's ``predict``. Neither SB3 nor torch is imported."""

from __future__ import annotations

import inspect
from typing import Any


def names(function: Any, keyword: str) -> bool:
    """Whether a function has a parameter of this name."""
    try:
        return keyword in inspect.signature(function).parameters
    except (TypeError, ValueError):  # A compiled function may not tell.
        return False


def refuse_async(functions: dict[str, Any]) -> None:
    for name, function in functions.items():
        if inspect.iscoroutinefunction(function):
            raise TypeError(
                f"{name} is `async def`, and run_episodes awaits only envs; "
                "give a plain function, or drive the envs through fastenv.aio.Pool"
            )


class Model:
    def __init__(self, model: Any, *, deterministic: bool) -> None:
        self._predict = model.predict
        self._deterministic = deterministic
        self._normalizer = getattr(model, "get_vec_normalize_env", lambda: None)()
        self.takes_masks = names(model.predict, "action_masks")

    def predict(self, observation: Any, state: Any, starts: Any, masks: Any) -> tuple[Any, Any]:
        if self._normalizer is not None:
            observation = self._normalizer.normalize_obs(observation)
        keywords = {"action_masks": masks} if self.takes_masks else {}
        actions, state = self._predict(
            observation,
            state=state,
            episode_start=starts,
            deterministic=self._deterministic,
            **keywords,
        )
        return actions, state


def as_model(value: Any, *, deterministic: bool) -> Model | None:
    """Takes a model or its bound ``predict``, and gives None for anything else."""
    if getattr(value, "__name__", None) == "predict":
        value = getattr(value, "__self__", None)
    predict = getattr(value, "predict", None)
    if callable(predict) and names(predict, "episode_start"):
        return Model(value, deterministic=deterministic)
    return None
