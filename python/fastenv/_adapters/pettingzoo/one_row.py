"""The games that need only one row, as ordinary Gymnasium envs."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastenv._adapters.conventions import StepResult
from fastenv._adapters.pettingzoo.game_env import GameEnv, on_own_streams
from fastenv._adapters.pettingzoo.protocol import game_name, mask_in, retire

Info = dict[str, Any]


class OneRowAdapter(GameEnv):
    def __init__(self, game: Any) -> None:
        super().__init__(game)
        self._player = next(iter(self._seats.values()))
        self._mask: Any = None

    def action_masks(self) -> NDArray[np.bool_]:
        """The legal actions of the player to move."""
        return self._player.mask(self._mask)

    def _show(self, name: Any, observation: Any, info: Info) -> tuple[Any, Info]:
        self._player = seat = self._seat(name)
        self._mask = mask_in(observation, info)
        return seat.observation(observation), dict(seat.info(info))


class OneSeatAdapter(OneRowAdapter):
    """A ``ParallelEnv`` with one seat."""

    @on_own_streams
    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        observations, infos = self.env.reset(seed=seed, options=options)
        self._require_players()
        name = self._player.name
        return self._show(name, observations[name], infos.get(name, {}))

    @on_own_streams
    def step(self, action: Any) -> StepResult:
        self._require_players()
        name = self._player.name
        observations, rewards, terminations, truncations, infos = self.env.step({name: action})
        observation, info = self._show(name, observations[name], infos.get(name, {}))
        terminated, truncated = terminations[name], truncations[name]
        has_left = not (truncated or self.env.agents)  # Removed with no end flag.
        return observation, rewards[name], terminated or has_left, truncated, info


class AECAdapter(OneRowAdapter):
    """An ``AECEnv``. The row shows the player to move, and the reward due since its last move.

    When the game ends it shows the player who moved last. So that no other player's reward is
    lost, ``info["rewards"]`` has what each earned in the step, and ``info["returns"]`` what each
    has earned in the game. ``info["player"]`` is the shown player's place in those.
    """

    def __init__(self, game: Any) -> None:
        super().__init__(game)
        self._places = {name: place for place, name in enumerate(self._seats)}
        self._returns = np.zeros(len(self._seats))

    def _row_agents(self) -> tuple[Any, ...]:
        return (None,)

    @on_own_streams
    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        self.env.reset(seed=seed, options=options)
        self._returns = np.zeros(len(self._seats))
        self._require_players()
        observation, _, _, _, info = self._next_turn(self._returns)
        self._require_players()
        return observation, info

    @on_own_streams
    def step(self, action: Any) -> StepResult:
        self._require_players()
        self.env.step(self._player.action(action))
        rewards = np.zeros(len(self._seats))
        self._add_rewards(rewards)
        observation, reward, terminated, truncated, info = self._next_turn(rewards)
        self._returns += rewards
        info.update(rewards=rewards, returns=self._returns.copy())
        return observation, reward, terminated, truncated, info

    def _next_turn(self, rewards: NDArray[np.float64]) -> StepResult:
        """Retires finished players until one can move, or none is left."""
        game, mover = self.env, self._player.name
        turns = {}
        while game.agents:
            name = game.agent_selection
            turns[name] = _, _, terminated, truncated, _ = game.last()
            if not (terminated or truncated):
                break
            retire(game, name)
            self._add_rewards(rewards)
        else:
            if mover not in turns:
                raise RuntimeError(
                    f"{game_name(game)} removed {mover!r} without showing it the end; keep a "
                    "finished player in agents until it has taken its step(None)"
                )
            name = mover
        observation, reward, terminated, truncated, info = turns[name]
        observation, info = self._show(name, observation, info)
        info["player"] = self._places[name]
        return observation, reward, terminated, truncated, info

    def _add_rewards(self, rewards: NDArray[np.float64]) -> None:
        for name, reward in self.env.rewards.items():
            rewards[self._places[self._seat(name).name]] += np.asarray(reward).item()
