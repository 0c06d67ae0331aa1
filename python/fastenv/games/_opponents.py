"""``with_opponents``: wrappers that show the learners' seats and play the others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pettingzoo import AECEnv, ParallelEnv

from fastenv._adapters.pettingzoo.late_rewards import (
    DECLARING_ADVICE,
    LostRewardError,
    refuse_lost_rewards,
)
from fastenv._adapters.pettingzoo.protocol import (
    game_name,
    in_play,
    is_turn_based,
    mask_in,
    retire,
    seats_of,
)
from fastenv._common.errors import summary_of
from fastenv._common.global_streams import GlobalStreams
from fastenv.games import _play_out
from fastenv.games._lineup import check_game, seat_named, team_of, teams_of
from fastenv.games._players import name_of
from fastenv.games._seating import DRAWN, ROTATE, Info, WithOpponents


def with_opponents(
    game: Any,
    opponents: Any,
    learners: Any = None,
    *,
    teams: Sequence[Sequence[Any]] | None = None,
) -> Any:
    """Returns a game of the same kind in which only the learners' seats are left.

    Call it inside the factory, so that the opponents are built and run in the worker. The result
    has ``set_opponents`` and ``set_game``, which take effect when the next episode begins.
    A new game needs the same seats and spaces, and gets the attributes that are set afterwards.

    A function gets the raw observation, the action space if it needs a second argument, and
    ``info`` if it names that; so does ``act``. An object with ``act`` is copied for each seat and
    episode, its generators are reseeded, and any ``reset`` is called, with ``seed`` if it takes
    one. A class, or a ``functools.partial`` of one, is built instead, and only generators that are
    its direct attributes are reseeded. An episode ends when the game is over for all learners, and
    is played again if none of them moved.

    Args:
        game: A PettingZoo ``ParallelEnv`` or ``AECEnv``.
        opponents: An agent for all the other seats, or a dict with one for each. An agent is
            "random", "builtin", a function of an observation, an object with ``act`` or its
            class, or an SB3 model or its path. In place of an agent, a list of agents or of
            ``(agent, weight)`` is a pool, from which each seat draws for each episode.
        learners: A seat or a list of seats, by name or number; "rotate", for the seat that the
            env's index picks; or "random", for one drawn each episode. By default, the seats
            that a dict of opponents leaves, or else the first.
        teams: Lists of seats. "rotate" and "random" then give the learners one whole team. They
            name the learners "learner_0" and so on, and pad their spaces.
    """
    check_game(game, "with_opponents got")
    seats = seats_of(game)
    wrapper = AECWithOpponents if is_turn_based(game) else ParallelWithOpponents
    if isinstance(learners, str) and learners in (ROTATE, DRAWN) and learners not in seats:
        choices = teams_of(game, teams)
        if len({len(team) for team in choices}) > 1:
            raise ValueError(
                f"the learners of {game_name(game)} cannot move between the teams {choices}, "
                "which differ in size; list only teams of one size"
            )
        return wrapper(game, opponents, choices, learners)
    if teams is not None:
        raise ValueError('teams= needs learners="rotate" or "random"; or list the learners\' seats')
    if learners is None and isinstance(opponents, Mapping):
        taken = [seat_named(game, k, f"the agent {name_of(v)!r}") for k, v in opponents.items()]
        learners = [seat for seat in seats if seat not in taken]
    team = team_of(game, seats[0] if learners is None else learners, "the learners")
    return wrapper(game, opponents, [team], None)


class ParallelWithOpponents(WithOpponents, ParallelEnv):  # type: ignore[misc]
    def _begin(self, seed: int | None, options: Info | None) -> None:
        self._observations, self._infos = self.env.reset(seed=seed, options=options)
        self._note_present(self.env.agents)
        self._wait_for_a_learner()

    def reset(self, seed: int | None = None, options: Info | None = None) -> tuple[Info, Info]:
        self._start_episode(seed, options)
        observations, infos = {}, {}
        for learner in self.agents:
            observations[learner], infos[learner] = self._view(learner, is_boundary=True)
        return observations, infos

    def step(self, actions: Mapping[Any, Any]) -> tuple[Info, Info, Info, Info, Info]:
        acted = self.agents
        seats = {learner: self._seats[learner] for learner in acted}
        own = {seat.name: seat.action(actions[learner]) for learner, seat in seats.items()}
        results: tuple[Info, Info, Info, Info, Info] = {}, {}, {}, {}, {}
        self._report(acted, self._play(own), results)
        if outcome := self._wait_for_a_learner():
            self._report([], outcome, results)
        if self._present and not self.agents:
            self._refuse_later_rewards()
        return results

    def _refuse_later_rewards(self) -> None:
        """Raises if the rest of the game, which no learner sees, would pay a dead seat."""
        if self._is_endless or not _play_out.may_pay_undeclared(self.env):
            return
        models = [player.model for player in self._players.values()]
        try:
            rest = _play_out.copy_in_play(self, [self._pools, *models])
            self._is_endless = not GlobalStreams(0).run(ParallelWithOpponents._play_to_end, rest)
        except LostRewardError:
            raise
        except Exception as error:
            raise ValueError(
                f"{game_name(self)} goes on after its last learner's death, and a copy of it could "
                f"not be played to see if it pays the dead ({summary_of(error):.200}); "
                f"{DECLARING_ADVICE}"
            ) from error

    def _play_to_end(self) -> bool:
        """Returns whether the game ended, or a learner came back, within the limit."""
        for _ in range(_play_out.MAX_STEPS):
            self._play({})
            if self.agents or not self._present:
                return True
        return False

    def _play(self, actions: Info) -> tuple[Info, Info, Info]:
        actions |= self._opponents_moves(self._present, self._observations, self._infos)
        ordered = {seat: actions[seat] for seat in self._present}
        self._observations, rewards, terminations, truncations, self._infos = self.env.step(ordered)
        self._note_present(in_play(self.env, self._observations, terminations, truncations))
        refuse_lost_rewards(self.env, rewards, ordered, self._present)
        return rewards, terminations, truncations

    def _wait_for_a_learner(self) -> tuple[Info, Info, Info] | None:
        outcome = None
        while self._awaits_a_learner():
            outcome = self._play({})
        return outcome

    def _report(
        self, acted: list[Any], outcome: tuple[Info, Info, Info], results: tuple[Info, ...]
    ) -> None:
        rewards, terminations, truncations = outcome
        for learner in dict.fromkeys([*acted, *self.agents]):
            seat = self._seats[learner].name
            ends = terminations.get(seat, False), truncations.get(seat, False)
            observation, info = self._view(learner, is_boundary=any(ends))
            values = observation, rewards.get(seat, 0.0), *ends, info
            for result, value in zip(results, values, strict=True):
                result[learner] = value

    def _view(self, learner: Any, *, is_boundary: bool) -> tuple[Any, Info]:
        seat = self._seats[learner]
        observation, info = self._observations[seat.name], self._infos.get(seat.name, {})
        info = self._learners_info(seat, mask_in(observation, info), info, is_boundary)
        return seat.observation(observation), info


class AECWithOpponents(WithOpponents, AECEnv):  # type: ignore[misc]
    def _begin(self, seed: int | None, options: Info | None) -> None:
        self.env.reset(seed=seed, options=options)
        self._earned = dict.fromkeys(self._seats, 0.0)
        self._play_opponents()
        if self.agents and self._has_finished(self.env.agent_selection):
            self.agents = []

    def reset(self, seed: int | None = None, options: Info | None = None) -> None:
        self._start_episode(seed, options)
        # What was earned before a learner's first move comes with that move's reward.
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict(self.rewards)
        self._describe_turn(is_first=True)

    def step(self, action: Any) -> None:
        learner = self.agent_selection
        seat = self._seats[learner]
        if not self._has_finished(seat.name):
            self._play(seat.name, seat.action(action))
        elif action is None:
            self._play(seat.name, None)
        else:
            raise ValueError(f"{learner!r} has finished {game_name(self)}, so its action is None")
        self._play_opponents()
        self.rewards = {each: self._earned[each] for each in self.agents}
        self._earned.update(dict.fromkeys(self.agents, 0.0))
        due = self._cumulative_rewards | {learner: 0.0}
        self._cumulative_rewards = {k: due.get(k, 0.0) + v for k, v in self.rewards.items()}
        self._describe_turn(is_first=False)

    def observe(self, agent: Any) -> Any:
        seat = self._seats[agent]
        return seat.observation(self.env.observe(seat.name))

    def _has_finished(self, seat: Any) -> bool:
        return bool(self.env.terminations[seat] or self.env.truncations[seat])

    def _play(self, seat: Any, action: Any) -> None:
        if self._has_finished(seat):
            retire(self.env, seat)
        else:
            self.env.step(action)
        rewards = self.env.rewards
        for learner, own in self._seats.items():
            self._earned[learner] += rewards.get(own.name, 0.0)

    def _play_opponents(self) -> None:
        """Plays until it is a learner's turn, or the game is over for all of them."""
        game = self.env
        self._note_present(game.agents)
        while self.agents or self._awaits_a_learner():
            seat = game.agent_selection
            if seat not in self._players:
                return
            action = None
            if not self._has_finished(seat):
                observation, _, _, _, info = game.last()
                action = self._opponents_moves([seat], {seat: observation}, {seat: info})[seat]
            self._play(seat, action)
            self._note_present(game.agents)

    def _describe_turn(self, *, is_first: bool) -> None:
        game = self.env
        self.terminations, self.truncations, self.infos = {}, {}, {}
        for learner in self.agents:
            seat = self._seats[learner]
            self.terminations[learner] = game.terminations[seat.name]
            self.truncations[learner] = game.truncations[seat.name]
            info, is_boundary = game.infos[seat.name], is_first or self._has_finished(seat.name)
            self.infos[learner] = self._learners_info(seat, mask_in(None, info), info, is_boundary)
            if seat.name == game.agent_selection:
                self.agent_selection = learner
