"""Anything with SB3's ``predict``. Neither SB3 nor torch is imported."""

from __future__ import annotations

import inspect
from typing import Any

from fastenv._common.signatures import has_parameter


class Model:
    """Calls ``predict`` with the keywords that it takes, on normalised observations.

    Args:
        predictor: An SB3 model or policy.
        normalizer: The ``VecNormalize`` that it was trained behind, if any.
    """

    def __init__(self, predictor: Any, normalizer: Any = None, *, deterministic: bool) -> None:
        self._predictor = predictor
        self._normalizer = normalizer
        self._deterministic = deterministic
        self.takes_masks = has_parameter(predictor.predict, "action_masks")

    def predict(
        self, observation: Any, state: Any = None, starts: Any = None, masks: Any = None
    ) -> tuple[Any, Any]:
        """Returns the actions and the next recurrent state, for one observation or a batch."""
        if self._normalizer is not None:
            observation = self._normalizer.normalize_obs(observation)
        keywords = {"action_masks": masks} if self.takes_masks else {}
        actions, state = self._predictor.predict(
            observation,
            state=state,
            episode_start=starts,
            deterministic=self._deterministic,
            **keywords,
        )
        return actions, state


def as_model(value: Any, *, deterministic: bool) -> Model | None:
    """Wraps a model or its bound ``predict``. Returns None for anything else."""
    if isinstance(value, Model):
        return value
    if inspect.ismethod(value) and value.__name__ == "predict":
        value = value.__self__
    if not has_parameter(getattr(value, "predict", None), "episode_start"):
        return None
    normalizer = getattr(value, "get_vec_normalize_env", lambda: None)()
    return Model(value, normalizer, deterministic=deterministic)
