"""Keeping SB3's algorithms from learning on the rows of seats that are out of play."""

from __future__ import annotations

import inspect

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv


def refuse_learning(envs: VecEnv) -> None:
    """Raises if a model is training on ``envs``. A loop of the user's own can read ``alive``."""
    frame = inspect.currentframe()
    while frame is not None:
        model = frame.f_locals.get("self") if frame.f_code.co_name == "learn" else None
        if isinstance(model, BaseAlgorithm) and model.env and model.env.unwrapped is envs:
            raise ValueError(
                "a seat is out of play while its game goes on, and SB3 would learn from its idle "
                "steps as the start of its next episode; set the game's "
                "metadata['pays_after_death'] to True to keep each dead seat's episode running "
                "until the game ends, or train one seat with fastenv.games.with_opponents"
            )
        frame = frame.f_back
