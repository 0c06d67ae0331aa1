"""SB3 models as agents that no longer learn. SB3 and torch are imported only to play one."""

from __future__ import annotations

import functools
import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from fastenv._adapters.pettingzoo import padding
from fastenv._agents import Model
from fastenv._snapshot.state.objects import inherits


@dataclass(frozen=True, repr=False)
class Frozen:
    """A policy as bytes, so that it is cheap to copy, to send and to put in a snapshot."""

    recipe: bytes
    name: str
    deterministic: bool

    def __repr__(self) -> str:
        return f"<frozen {self.name}>"


class FrozenInSeat:
    """Converts between a seat's spaces and the padded ones that the model may have learnt on."""

    def __init__(self, agent: Frozen, observation_space: Any, action_space: Any) -> None:
        policy, _ = _built(agent.recipe)
        self._agent = agent
        self._observation_space, self._action_space = observation_space, action_space
        self._pads_observations = _is_padded(observation_space, policy.observation_space)
        self._pads_actions = _is_padded(action_space, policy.action_space)

    def act(self, observation: Any, mask: Any) -> Any:
        import torch

        policy, normalizer = _built(self._agent.recipe)
        model = Model(policy, normalizer, deterministic=self._agent.deterministic)
        if self._pads_observations:
            learnt = policy.observation_space
            observation = padding.widen(observation, self._observation_space, learnt)
        if model.takes_masks:
            mask = padding.flat_mask(mask, self._action_space, policy.action_space)
        samples = not self._agent.deterministic
        with torch.random.fork_rng(devices=[], enabled=samples):
            if samples:
                torch.default_generator.manual_seed(np.random.randint(2**31))
            action = model.predict(observation, masks=mask)[0][()]
        return padding.narrow(action, self._action_space) if self._pads_actions else action


def frozen(model: Any, *, name: str | None = None, deterministic: bool = True) -> Frozen:
    """An agent that plays as an SB3 model does now, whatever the model learns later.

    Args:
        model: A model, whose ``VecNormalize`` is frozen with it, or the path of a saved one.
            Like any pickle, a saved model must be trusted.
        name: What results and errors call it.
        deterministic: Whether it takes its best action, or samples one.
    """
    normalizer = None
    if isinstance(model, (str, os.PathLike)):
        (policy_class, keywords, weights), default_name = _from_file(model), Path(model).stem
    elif is_model(model):
        policy_class, keywords = model.policy_class, _policy_keywords(vars(model))
        weights, default_name = model.policy.state_dict(), type(model).__name__
        normalizer = model.get_vec_normalize_env()
    else:
        raise TypeError(f"frozen got {model!r:.80}; give an SB3 model or the path of one")
    if hasattr(policy_class, "_process_sequence"):
        raise TypeError(
            "a recurrent policy needs its state carried from move to move; play it through an "
            "object of your own with act() and reset()"
        )
    arrays = {key: value.cpu().numpy() for key, value in weights.items()}
    recipe = cloudpickle.dumps((policy_class, keywords, arrays, normalizer))
    return Frozen(recipe, name or default_name, deterministic)


def is_model(value: object) -> bool:
    return inherits(value, "stable_baselines3", "BaseAlgorithm")


def _from_file(path: Any) -> tuple[Any, dict[str, Any], Any]:
    from stable_baselines3.common.save_util import load_from_zip_file

    model, parameters, _ = load_from_zip_file(path, device="cpu")
    if not model or "policy" not in parameters:
        raise ValueError(f"{path} holds no policy; give a file that model.save() wrote")
    return model["policy_class"], _policy_keywords(model), parameters["policy"]


def _policy_keywords(model: dict[str, Any]) -> dict[str, Any]:
    spaces = {name: model[name] for name in ("observation_space", "action_space")}
    return spaces | dict(model["policy_kwargs"]) | ({"use_sde": True} if model["use_sde"] else {})


@functools.lru_cache(maxsize=64)
def _built(recipe: bytes) -> tuple[Any, Any]:
    """A policy and any ``VecNormalize``. Cached, so the games of one process share them."""
    import torch

    policy_class, keywords, arrays, normalizer = pickle.loads(recipe)
    # Initialising the weights draws from torch, which must not change a game or a learner.
    with torch.random.fork_rng(devices=[]):
        policy = policy_class(lr_schedule=lambda _: 0.0, **keywords)
    policy.load_state_dict({key: torch.tensor(value) for key, value in arrays.items()})
    return policy, normalizer


def _is_padded(own: Any, learnt: Any) -> bool:
    """SB3 handles other differences, such as transposed images."""
    try:
        return bool(own != learnt and padding.widest([own, learnt]) == learnt)
    except padding.UnpaddableError:
        return False
