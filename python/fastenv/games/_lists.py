"""A game with Pommerman's protocol as a PettingZoo ``ParallelEnv``."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from pettingzoo import ParallelEnv

from fastenv._adapters import old_spaces
from fastenv._adapters.pettingzoo.padding import blank
from fastenv._common.options import whole_number
from fastenv._common.private_generators import PrivateGenerators
from fastenv._common.signatures import Takes, has_env_methods, takes

Info = dict[str, Any]

_FIRST_ID = 10  # Pommerman's id for the agent in seat 0.


def from_lists(
    env: Any,
    seats: int | None = None,
    *,
    featurize: Callable[[Any], Any] | None = None,
    observation_space: Any = None,
    action_space: Any = None,
    is_alive: Callable[[Any, int], bool] | None = None,
) -> Any:
    """Returns a ``ParallelEnv`` with the seats "player_0", "player_1" and so on.

    The env gets its own state of ``random`` and ``np.random``, which ``reset(seed=)`` seeds. If
    it has ``act``, its agents can play as "builtin"; if it has ``get_json_info`` and
    ``set_json_info``, snapshots use them.

    Args:
        env: Its ``reset()`` returns a list of observations. Its ``step`` takes a list of actions,
            and returns a list of observations, a list of rewards, one done and one info.
        seats: How many there are. By default the env is reset once to count them.
        featurize: Makes what a learner sees of one raw observation. By default, the env's own
            ``featurize`` if it has one.
        observation_space, action_space: Of one seat, after ``featurize``. By default the env's.
        is_alive: A function of a seat's raw observation and its number. By default, whether the
            observation's "alive" list holds ``10 + number``; without that list, always.
    """
    if not has_env_methods(env) or isinstance(env, type):
        raise TypeError(f"from_lists got {env!r:.80}; give an object with reset() and step()")
    whole_number(1).check("seats", seats)
    for name, function in (("featurize", featurize), ("is_alive", is_alive)):
        if function is not None and not callable(function):
            raise TypeError(f"{name}={function!r:.80} is not valid: give a function")
    has_json = hasattr(env, "get_json_info") and hasattr(env, "set_json_info")
    return (JsonListGame if has_json else ListGame)(
        env,
        seats,
        featurize or getattr(env, "featurize", None),
        _space(env, "observation_space", observation_space),
        _space(env, "action_space", action_space),
        is_alive or _is_listed_alive,
    )


def _is_listed_alive(observation: Any, number: int) -> bool:
    is_listed = isinstance(observation, Mapping) and "alive" in observation
    return not is_listed or _FIRST_ID + number in observation["alive"]


def _space(env: Any, name: str, given: Any) -> Space[Any]:
    try:
        return old_spaces.converted(getattr(env, name, None) if given is None else given)
    except TypeError as error:
        raise TypeError(
            f"{type(env).__name__} needs from_lists(env, {name}=...) for one seat: {error}"
        ) from None


class ListGame(ParallelEnv):  # type: ignore[misc]
    def __init__(
        self,
        env: Any,
        seats: int | None,
        featurize: Callable[[Any], Any] | None,
        observation_space: Space[Any],
        action_space: Space[Any],
        is_alive: Callable[[Any, int], bool],
    ) -> None:
        self.env = env
        self._featurize, self._is_alive = featurize, is_alive
        self._generators = PrivateGenerators()
        self._takes_mode = takes(env, "render", "mode") is not Takes.NO
        self.render_mode = "rgb_array" if self._takes_mode else getattr(env, "render_mode", None)
        self.metadata = {"name": type(env).__name__, "render_modes": [self.render_mode]}
        if hasattr(env, "set_training_agent"):
            env.set_training_agent(None)  # Its death would end the game for everyone.
        count = seats or len(self._listed("reset", self._generators.run(env.reset), None))
        self.possible_agents = [f"player_{number}" for number in range(count)]
        self.agents: list[str] = []
        self._numbers = {seat: number for number, seat in enumerate(self.possible_agents)}
        self._spaces = {s: copy.deepcopy((observation_space, action_space)) for s in self._numbers}
        self._idle_action = blank(action_space)
        self._raw: Sequence[Any] = []

    def observation_space(self, agent: str) -> Space[Any]:
        return self._spaces[agent][0]

    def action_space(self, agent: str) -> Space[Any]:
        return self._spaces[agent][1]

    def reset(self, seed: int | None = None, options: Info | None = None) -> tuple[Info, Info]:
        if seed is not None:
            self._generators.seed(int(seed))
            if callable(getattr(self.env, "seed", None)):
                self._generators.run(self.env.seed, int(seed))
        self._raw = self._listed("reset", self._generators.run(self.env.reset), len(self._numbers))
        self.agents = list(self.possible_agents)
        for seat, number in self._numbers.items():
            if not self._is_alive(self._raw[number], number):
                raise ValueError(
                    f"seat {seat!r} of {self} seems dead at the start; say how to tell with "
                    "from_lists(env, is_alive=lambda observation, number: ...)"
                )
        return self._observations(self.agents), {seat: {} for seat in self.agents}

    def step(self, actions: Mapping[str, Any]) -> tuple[Info, Info, Info, Info, Info]:
        acted = self.agents
        listed = [actions[seat] if seat in acted else self._idle_action for seat in self._numbers]
        plain = [each.item() if isinstance(each, np.generic) else each for each in listed]
        raw, rewards, done, info = self._generators.run(self.env.step, plain)
        self._raw = self._listed("step", raw, len(listed))
        rewards = self._listed("step", rewards, len(listed))
        if done and "result" in info:
            info = {"winners": [], **info}  # Rewards alone cannot tell a tie.
        is_cut = bool(done and info.get("TimeLimit.truncated"))
        is_alive = {s: self._is_alive(raw[self._numbers[s]], self._numbers[s]) for s in acted}
        self.agents = [] if done else [seat for seat in acted if is_alive[seat]]
        return (
            self._observations(acted),
            {seat: rewards[self._numbers[seat]] for seat in acted},
            {seat: not is_alive[seat] or bool(done and not is_cut) for seat in acted},
            {seat: bool(is_alive[seat] and is_cut) for seat in acted},
            {seat: dict(info) for seat in acted},
        )

    def _listed(self, call: str, values: Any, count: int | None) -> Sequence[Any]:
        if not isinstance(values, (list, tuple, np.ndarray)) or count not in (None, len(values)):
            raise TypeError(
                f"{self}.{call}() gave {values!r:.80}, where from_lists needs a list with one item "
                f"for each of {count or 'the'} seats"
            )
        return values  # type: ignore[return-value]

    def _observations(self, seats: list[str]) -> Info:
        def featurized() -> Info:
            featurize = self._featurize or (lambda observation: observation)
            return {seat: featurize(self.raw_observation(seat)) for seat in seats}

        observations: Info = self._generators.run(featurized)
        return observations

    def raw_observation(self, seat: str) -> Any:
        """What the env last gave the seat, before ``featurize``."""
        return self._raw[self._numbers[seat]]

    @property
    def builtin_actions(self) -> Callable[[Sequence[str]], Info]:
        """Gives what the env's own agents would do in some seats. Absent if it has none."""
        if not callable(getattr(self.env, "act", None)):
            raise AttributeError("builtin_actions")
        return self._builtin_actions

    def _builtin_actions(self, seats: Sequence[str]) -> Info:
        env, actors = self.env, list(self._numbers)
        others = [seat for seat in self.agents if seat not in seats]
        # The env can spare one seat's agent, which saves its time and lets it be a placeholder.
        if spares := bool(others) and hasattr(env, "set_training_agent"):
            env.set_training_agent(self._numbers[others[0]])
            actors.remove(others[0])
        try:
            actions = self._listed("act", self._generators.run(env.act, self._raw), len(actors))
        finally:
            if spares:
                env.set_training_agent(None)
        return {seat: actions[actors.index(seat)] for seat in seats}

    def render(self) -> Any:
        return self.env.render(mode=self.render_mode) if self._takes_mode else self.env.render()

    def close(self) -> None:
        if close := getattr(self.env, "close", None):
            close()


class JsonListGame(ListGame):
    """The env cannot be unpickled, so snapshots take its JSON."""

    def get_snapshot_state(self) -> Info:
        return {
            "json": self.env.get_json_info() if len(self._raw) else None,
            "raw": self._raw,
            "agents": self.agents,
            "generators": self._generators,
        }

    def set_snapshot_state(self, state: Info) -> None:
        env = self.env
        if state["json"] is not None:
            if not len(self._raw):
                self._generators.run(env.reset)
            # If it stayed, every later reset would begin from this state.
            start, env._init_game_state = getattr(env, "_init_game_state", None), state["json"]
            try:
                self._generators.run(env.set_json_info)
            finally:
                env._init_game_state = start
        self._raw, self.agents = state["raw"], state["agents"]
        self._generators = state["generators"]
