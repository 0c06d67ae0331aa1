"""The agent protocol: one observation in, one action out."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from fastenv._agents.model import as_model
from fastenv._common.signatures import has_parameter, mismatch


def method_of(agent: Any, name: str) -> Callable[..., Any] | None:
    """The agent's method of this name, or None.

    A name that ``__getattr__`` forwards counts only if it leads to another agent, as a wrapper's
    does. Pommerman's agents forward to their game character, whose ``reset`` refills its bombs.
    """
    found = getattr(agent, name, None)
    if not callable(found):
        return None
    owner = getattr(found, "__self__", None)
    is_of_an_agent = _defines(owner, "act") or (callable(owner) and not isinstance(owner, type))
    return found if _defines(agent, name) or is_of_an_agent else None


def _defines(value: Any, name: str) -> bool:
    return inspect.getattr_static(value, name, None) is not None


def is_agent(value: Any) -> bool:
    """Whether it is a function, or an object with ``act``."""
    return callable(value) or callable(getattr(value, "act", None))


class Agent:
    """Calls a function, an object with ``act``, or an SB3 model in one way.

    The function or ``act`` gets the observation. It also gets ``info`` if it has a parameter of
    that name, and the action space if it needs one more argument. An object's ``reset`` gets
    ``seed`` if it has a parameter of that name.

    Attributes:
        takes_masks: Whether ``act`` needs a mask, as MaskablePPO does.
    """

    def __init__(self, agent: Any, action_space: Space[Any], *, deterministic: bool = True) -> None:
        self._model = as_model(agent, deterministic=deterministic)
        if self._model is None and not is_agent(agent):
            raise TypeError(
                f"{agent!r:.80} is not an agent; give a function of an observation, an object "
                "with act(), or an SB3 model"
            )
        self._act = getattr(agent, "act", agent)
        self._reset = method_of(agent, "reset")
        for name, function in (("the agent", self._act), ("the agent's reset", self._reset)):
            if inspect.iscoroutinefunction(function):
                raise TypeError(
                    f"{name} is `async def`, and nothing would await it; give a plain function, "
                    "or drive the envs through fastenv.aio.Pool"
                )
        self._takes_info = has_parameter(self._act, "info")
        takes_space = mismatch(self._act, 1, {"info": None} if self._takes_info else {}) is not None
        self._more_arguments = (action_space,) if takes_space else ()
        self.takes_masks = self._model is not None and self._model.takes_masks
        self._state: Any = None  # A recurrent model's.
        self._is_first_step = True

    def reset(self, seed: int) -> None:
        """Begins an episode."""
        self._state, self._is_first_step = None, True
        if self._reset is not None:
            self._reset(**({"seed": seed} if has_parameter(self._reset, "seed") else {}))

    def act(self, observation: Any, info: Mapping[str, Any], mask: Any = None) -> Any:
        """Returns the action for one observation. Only a model uses the flat ``mask``."""
        if self._model is None:
            if self._takes_info:
                return self._act(observation, *self._more_arguments, info=info)
            return self._act(observation, *self._more_arguments)
        starts, self._is_first_step = np.array([self._is_first_step]), False
        action, self._state = self._model.predict(observation, self._state, starts, mask)
        return action[()] if isinstance(action, np.ndarray) else action
