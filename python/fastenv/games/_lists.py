"""A game with Pommerman's protocol as a PettingZoo ``ParallelEnv``."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from pettingzoo import ParallelEnv

from fastenv._adapters import old_spaces
from fastenv._adapters.pettingzoo.late_rewards import METADATA_KEY, pays_after_death
from fastenv._adapters.pettingzoo.padding import blank
from fastenv._adapters.pettingzoo.protocol import AWAITS_REWARD
from fastenv._common.global_streams import GlobalStreams
from fastenv._common.options import whole_number
from fastenv._common.signatures import Takes, has_env_methods, takes
from fastenv.games import _pommerman
from fastenv.games._builtin import BuiltinAgents

Info = dict[str, Any]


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

    The env gets its own ``random``, ``np.random`` and torch streams, seeded by ``reset``. If
    it has ``act``, its agents can play as "builtin"; if it has ``get_json_info`` and
    ``set_json_info``, snapshots use them.

    A dead seat stays in play until the game ends, so that it gets any later reward. It ends at its
    death in Pommerman's free-for-all, or if ``env.metadata["pays_after_death"]`` is False.
    A death's penalty that is paid again counts each time if that key is True. Otherwise it counts
    once in a game with an "alive" list, and is an error in any other.

    For "builtin", the env's ``act`` runs the agents of all seats but one, which counts in their
    time. Those whose seats others play may be placeholders. A seeded reset returns them to their
    first state, apart from torch modules and attributes that you assigned. Snapshots hold them.

    Pommerman's agents are also opponents, as classes or instances. They get ``init_agent`` and see
    their seat's character, but get no ``episode_end`` or ``shutdown``. Pommerman's wrong sizes and
    its radio ``featurize`` are corrected, a bare move sends an empty message, and a tie gives an
    empty ``info["winners"]``. Its ``-v1`` games cannot write their JSON, so have no snapshots.

    Args:
        env: Its ``reset()`` returns a list of observations. Its ``step`` takes a list of actions,
            and returns a list of observations, a list of rewards, one done and one info.
        seats: How many there are. Unless it is given, the env is reset once to count them.
            Pommerman is reset once in any case, to measure its observations.
        featurize: Makes what a learner sees of one raw observation. By default, the env's own
            ``featurize`` if it has one.
        observation_space, action_space: Of one seat, after ``featurize``. By default the env's,
            with a ``Box`` resized if it does not fit what ``featurize`` returns.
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
        env, seats, featurize, observation_space, action_space, is_alive
    )


def _space(env: Any, name: str, given: Any) -> Space[Any]:
    try:
        return old_spaces.converted(getattr(env, name, None) if given is None else given)
    except TypeError as error:
        raise TypeError(
            f"{type(env).__name__} needs from_lists(env, {name}=...) for one seat: {error}"
        ) from None


class ListGame(ParallelEnv):  # type: ignore[misc]
    """What ``from_lists`` returns. Its attributes are stored in snapshots."""

    def __init__(
        self,
        env: Any,
        seats: int | None,
        featurize: Callable[[Any], Any] | None,
        observation_space: Any,
        action_space: Any,
        is_alive: Callable[[Any, int], bool] | None,
    ) -> None:
        self.env = env
        self._featurize = featurize or getattr(env, "featurize", None)
        self._is_alive = is_alive or _pommerman.is_listed_alive
        self._generators = GlobalStreams()
        self._builtin = BuiltinAgents(env)
        self._takes_mode = takes(env, "render", "mode") is not Takes.NO
        self.render_mode = "rgb_array" if self._takes_mode else getattr(env, "render_mode", None)
        self.metadata: Info = {"name": type(env).__name__, "render_modes": [self.render_mode]}
        self.metadata[METADATA_KEY] = False  # It keeps in play any seat that may yet be paid.
        seen = _space(env, "observation_space", observation_space)
        actions = _space(env, "action_space", action_space)
        if hasattr(env, "set_training_agent"):
            env.set_training_agent(None)  # Its death would end the game for everyone.
        if seats is None or _pommerman.game_type(env) is not None:
            raw = self._listed("reset", self._call(env.reset), seats)
            seats = len(raw)
            if self._featurize is not None and observation_space is None:
                seen = self._fitted(seen, raw[0], is_envs_featurize=featurize is None)
        self.possible_agents = [f"player_{number}" for number in range(seats)]
        self.agents: list[str] = []
        self._numbers = {seat: number for number, seat in enumerate(self.possible_agents)}
        self._spaces = {seat: copy.deepcopy((seen, actions)) for seat in self._numbers}
        self._idle_action = blank(actions)
        self._raw: Sequence[Any] = []
        # The dead seats still in play, each with the penalty that the env is repeating to it.
        self._dead: dict[str, Any] = {}

    @staticmethod
    def upgrade_stored(attributes: Info) -> Info:
        metadata = {**attributes.get("metadata", {}), METADATA_KEY: False}
        return {"_builtin": BuiltinAgents(None), "_dead": {}} | attributes | {"metadata": metadata}

    def _fitted(self, space: Space[Any], raw: Any, *, is_envs_featurize: bool) -> Space[Any]:
        """Pommerman declares the wrong size for its radio and one-against-one games."""
        try:
            features = self._call(self._features, raw)
        except TypeError:
            if not (is_envs_featurize and isinstance(raw, Mapping) and "message" in raw):
                raise
            self._featurize = _pommerman.RadioFeatures(self.env)
            features = self._call(self._features, raw)
        is_array = isinstance(space, spaces.Box) and isinstance(features, np.ndarray)
        if is_array and features.shape != space.shape:
            return spaces.Box(-np.inf, np.inf, features.shape, np.float32)
        return space

    def observation_space(self, agent: str) -> Space[Any]:
        return self._spaces[agent][0]

    def action_space(self, agent: str) -> Space[Any]:
        return self._spaces[agent][1]

    def reset(self, seed: int | None = None, options: Info | None = None) -> tuple[Info, Info]:
        if seed is not None:
            self._generators.seed(int(seed))
            self._call(self._seed, int(seed))
        self._raw = self._listed("reset", self._call(self.env.reset), len(self._numbers))
        self.agents, self._dead = list(self.possible_agents), {}
        for seat, number in self._numbers.items():
            if not self._is_alive(self._raw[number], number):
                raise ValueError(
                    f"seat {seat!r} of {self} seems dead at the start; say how to tell with "
                    "from_lists(env, is_alive=lambda observation, number: ...)"
                )
        return self._observations(self.agents), {seat: {} for seat in self.agents}

    def _seed(self, seed: int) -> None:
        self._builtin.seed(self.env, seed)
        _pommerman.clear_radio(self.env)
        if callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)

    def step(self, actions: Mapping[str, Any]) -> tuple[Info, Info, Info, Info, Info]:
        seats, numbers = self.agents, self._numbers
        acting = [seat for seat in seats if seat not in self._dead]
        listed = [self._plain(actions[s] if s in acting else self._idle_action) for s in numbers]
        raw, paid, done, info = self._call(self.env.step, listed)
        self._raw = self._listed("step", raw, len(listed))
        paid = self._listed("step", paid, len(listed))
        if done and "result" in info:
            info = {"winners": [], **info}  # Rewards alone cannot tell a tie.
        is_cut = bool(done and info.get("TimeLimit.truncated"))
        alive = [seat for seat in seats if self._is_alive(raw[numbers[seat]], numbers[seat])]
        rewards = self._settle({seat: paid[numbers[seat]] for seat in seats}, alive)
        self.agents = [] if done else [s for s in seats if s in alive or s in self._dead]
        waiting = {seat: {AWAITS_REWARD: True} for seat in self.agents if seat in self._dead}
        return (
            self._observations(seats),
            rewards,
            {seat: seat not in self.agents and not (is_cut and seat in alive) for seat in seats},
            {seat: is_cut and seat in alive for seat in seats},
            {seat: {**info, **waiting.get(seat, {})} for seat in seats},
        )

    def _settle(self, paid: Info, alive: list[str]) -> Info:
        """Updates the dead seats, and returns the rewards with each death's penalty counted once.

        Pommerman repeats it on every later step, as a sign that the seat is out. A negative reward
        is not that penalty if a living seat gets it too, if a seat that dies now gets another, or
        if the env declares that it pays after death.
        """
        rewards, dead = dict(paid), {}
        dying = [seat for seat in paid if seat not in alive and seat not in self._dead]
        for seat, reward in paid.items():
            if seat in dying and self._may_pay_later(seat, reward):
                is_penalty = reward < 0 and all(paid[other] != reward for other in alive)
                dead[seat] = reward if is_penalty and not pays_after_death(self.env) else None
            elif seat in self._dead and seat not in alive:
                is_repeat = all(paid[other] == self._dead[seat] for other in [seat, *dying])
                if is_repeat and not _pommerman.lists_the_living(self.raw_observation(seat)):
                    raise ValueError(
                        f"{self} paid {reward} to {seat!r} at its death and again after it, which "
                        "may be one penalty or two; in the env's metadata, set "
                        f"{METADATA_KEY!r} to True to count every reward, or to False to end a "
                        "seat at its death"
                    )
                dead[seat], rewards[seat] = (reward, 0) if is_repeat else (None, reward)
        self._dead = dead
        return rewards

    def _may_pay_later(self, seat: str, reward: Any) -> bool:
        if (declared := pays_after_death(self.env)) is not None:
            return declared
        return not _pommerman.has_lost(self.raw_observation(seat), reward)

    def _plain(self, action: Any) -> Any:
        """With Python's own types, which Pommerman tests for."""
        is_tuple = type(getattr(self.env, "action_space", None)).__name__ == "Tuple"
        if is_tuple and isinstance(action, (tuple, np.ndarray)):
            return tuple(part.item() if isinstance(part, np.generic) else part for part in action)
        return action.item() if isinstance(action, np.generic) else action

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        with self._builtin.tracking(self.env):
            return self._generators.run(function, *args)

    def _listed(self, call: str, values: Any, count: int | None) -> Sequence[Any]:
        if not isinstance(values, (list, tuple, np.ndarray)) or count not in (None, len(values)):
            raise TypeError(
                f"{self}.{call}() gave {values!r:.80}, where from_lists needs a list with one item "
                f"for each of {count or 'the'} seats"
            )
        return values  # type: ignore[return-value]

    def _features(self, raw: Any) -> Any:
        return raw if self._featurize is None else self._featurize(raw)

    def _observations(self, seats: list[str]) -> Info:
        features = self._generators.run(list, map(self._features, map(self.raw_observation, seats)))
        return dict(zip(seats, features, strict=True))

    # For the agents that play it

    def raw_observation(self, seat: str) -> Any:
        """What the env last gave the seat, before ``featurize``."""
        return self._raw[self._numbers[seat]]

    def whole_action(self, seat: str, action: Any) -> Any:
        """A bare move, which a radio game accepts, as an action with an empty message."""
        space = self.action_space(seat)
        if isinstance(action, Integral) and isinstance(space, (spaces.Tuple, spaces.MultiDiscrete)):
            return action, *self._idle_action[1:]
        return action

    def prepare_agent(self, seat: str, agent: Any, *, is_new: bool) -> None:
        """Lets a Pommerman agent from outside the env see its seat's character as its own."""
        if is_new:
            _pommerman.initialize_agent(self.env, self._numbers[seat], agent)
        _pommerman.update_character(self.env, self._numbers[seat], agent)

    @property
    def builtin_actions(self) -> Callable[[Sequence[str]], Info]:
        """Gives what the env's own agents would do in some seats. Absent if it has none."""
        if not callable(getattr(self.env, "act", None)):
            raise AttributeError("builtin_actions")
        return self._builtin_actions

    def _builtin_actions(self, seats: Sequence[str]) -> Info:
        wanted = [self._numbers[seat] for seat in seats]
        others = [self._numbers[s] for s in self.agents if s not in seats and s not in self._dead]
        # The env can leave out one seat's agent, which saves its time.
        spared = others[0] if others and hasattr(self.env, "set_training_agent") else None
        actors = [number for number in self._numbers.values() if number != spared]
        actions = self._call(self._builtin.act, self.env, self._raw, wanted, spared)
        by_number = dict(zip(actors, self._listed("act", actions, len(actors)), strict=True))
        return {seat: by_number[self._numbers[seat]] for seat in seats}

    def render(self) -> Any:
        return self.env.render(mode=self.render_mode) if self._takes_mode else self.env.render()

    def close(self) -> None:
        if close := getattr(self.env, "close", None):
            close()


class JsonListGame(ListGame):
    """For an env that cannot be unpickled: snapshots take its JSON."""

    def get_snapshot_state(self) -> Info:
        return {
            "json": self._call(self.env.get_json_info) if len(self._raw) else None,
            "raw": self._raw,
            "agents": self.agents,
            "dead": self._dead,
            "generators": self._generators,
            "builtin": self._builtin.get_state(self.env),
        }

    def set_snapshot_state(self, state: Info) -> None:
        env = self.env
        inner = getattr(env.set_json_info, "__self__", env)  # A gym wrapper forwards only reads.
        if state["json"] is not None:
            if not len(self._raw):
                self._call(env.reset)
            # If it stayed, every later reset would begin from this state.
            start, inner._init_game_state = getattr(inner, "_init_game_state", None), state["json"]
            try:
                self._call(env.set_json_info)
            finally:
                inner._init_game_state = start
        # Format 1 has neither "builtin" nor "dead".
        if "builtin" in state:
            self._builtin.set_state(env, state["builtin"])
        self._raw, self.agents, self._dead = state["raw"], state["agents"], state.get("dead", {})
        self._generators = state["generators"]
