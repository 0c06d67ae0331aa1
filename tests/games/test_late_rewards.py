"""A seat's return includes what its game pays it after its death."""

import functools
import random
import threading

import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from gymnasium.utils import EzPickle
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import VecMonitor

import fastenv
import fastenv.sb3
from fastenv import games
from placements import IN_MAIN
from toy_games import blast

SEEN, MOVES = spaces.Box(0, 9, (1,)), spaces.Discrete(2)
DEATHS = [1, 3, 9]  # The step at which each seat dies. The game lasts three.


class ListPayer:
    observation_space, action_space = SEEN, MOVES

    def __init__(self, payments, **metadata):
        self.payments, self.metadata = payments, metadata

    def reset(self):
        self.now = 0
        return [np.float32([0])] * 3

    def step(self, actions):
        self.now += 1
        rewards = [own[self.now - 1] for own in self.payments]
        return [np.float32([self.now])] * 3, rewards, self.now == 3, {}


def list_payer(payments, **metadata):
    env = ListPayer(payments, **metadata)
    return games.from_lists(env, is_alive=lambda seen, seat: seen[0] < DEATHS[seat])


class Payer(pettingzoo.ParallelEnv):
    """Terminates a seat at its death, but goes on listing it in the rewards."""

    possible_agents = ("a", "b", "c")

    def __init__(self, payments, **metadata):
        self.payments, self.metadata = payments, {"name": "payer", **metadata}

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return MOVES

    def reset(self, seed=None, options=None):
        self.now, self.agents = 0, list(self.possible_agents)
        return dict.fromkeys(self.agents, np.float32([0])), {seat: {} for seat in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.now += 1
        rewards = {s: own[self.now - 1] for s, own in zip("abc", self.payments, strict=True)}
        ends = {seat: self.now >= min(DEATHS["abc".index(seat)], 3) for seat in actions}
        self.agents = [seat for seat in actions if not ends[seat]]
        seen = dict.fromkeys(actions, np.float32([self.now]))
        return seen, rewards, ends, dict.fromkeys(actions, False), {seat: {} for seat in actions}


def episodes_of(game_fn, steps=3):
    """Each row's return and length, checked against the rewards that the row showed."""
    episodes = []
    with fastenv.VectorEnv([game_fn], on_episode_end=episodes.append, **IN_MAIN) as envs:
        envs.reset()
        totals = sum(envs.step([0] * envs.num_envs)[1] for _ in range(steps))
    episodes.sort(key=lambda each: each.env_id)
    assert [each.reward for each in episodes] == totals.tolist()
    return [(each.reward, each.length) for each in episodes]


def check_everywhere(game_fn, returns):
    assert episodes_of(game_fn) == [(each, 3) for each in returns]
    assert episodes_of(lambda: games.with_opponents(game_fn(), "random")) == [(returns[0], 3)]
    match = games.tournament(game_fn, ["random"] * 3, episodes=1, workers=0).matches[0]
    assert list(match.returns.values()) == returns
    assert list(match.moves.values()) == [1, 3, 3]
    assert next(iter(match.eliminations.values())) == 1


LATE = {
    "the team's result": [[0, 0, 1], [0, 0, -1], [0, 0, 1]],
    "a penalty, then the result": [[-1, 0, 4], [0, 0, -2], [0, 0, 4]],
    "a penalty, then a loss": [[-1, 0, -1], [0, 0, -2], [0, 0, 1]],
    "a share of each step's": [[2, 2, 2], [2, 2, 2], [2, 2, 2]],
    "a cost of each step": [[-1, -1, -1], [-1, -1, -1], [-1, -1, -1]],
}


@pytest.mark.parametrize("name", LATE)
@pytest.mark.parametrize(
    "kind", [list_payer, functools.partial(Payer, pays_after_death=True)], ids=["lists", "parallel"]
)
def test_a_return_is_what_the_game_paid(kind, name):
    check_everywhere(lambda: kind(LATE[name]), [sum(own) for own in LATE[name]])


def pommerman_payer(payments):
    class Listing(ListPayer):
        def views(self):
            return [{"alive": [10 + s for s, end in enumerate(DEATHS) if self.now < end]}] * 3

        def reset(self):
            super().reset()
            return self.views()

        def step(self, actions):
            result = super().step(actions)
            return self.views(), *result[1:]

    return games.from_lists(Listing(payments), featurize=lambda _: np.float32([0]))


def test_a_repeated_penalty_of_another_game_is_counted_if_declared_and_otherwise_refused():
    payments = [[-1, -1, -1], [0, 0, -1], [0, 0, 1]]
    check_everywhere(lambda: list_payer(payments, pays_after_death=True), [-3, -1, 1])
    assert episodes_of(lambda: list_payer(payments, pays_after_death=False))[0] == (-1, 1)
    with pytest.raises(ValueError, match=r"one penalty or two.*pays_after_death"):
        episodes_of(lambda: list_payer(payments))


def test_a_penalty_that_a_game_like_pommerman_repeats_counts_once():
    check_everywhere(lambda: pommerman_payer([[-5, -5, -5], [0, 0, -5], [0, 0, 1]]), [-5, -5, 1])
    # The last -1 is the result, since the seat that dies then gets both that and the penalty.
    check_everywhere(lambda: pommerman_payer([[-1, -1, -1], [0, 0, -2], [0, 0, 1]]), [-2, -2, 1])


@pytest.mark.parametrize("kind", [list_payer, Payer])
def test_a_game_may_declare_that_its_dead_are_finished(kind):
    game_fn = functools.partial(kind, LATE["the team's result"], pays_after_death=False)
    assert episodes_of(game_fn) == [(0, 1), (-1, 3), (1, 3)]
    match = games.tournament(game_fn, ["random"] * 3, episodes=1, workers=0).matches[0]
    assert list(match.returns.values()) == [0, -1, 1]


def test_an_undeclared_late_reward_is_counted_by_a_tournament_and_refused_by_a_batch():
    game_fn = functools.partial(Payer, LATE["the team's result"])
    match = games.tournament(game_fn, ["random"] * 3, episodes=1, workers=0).matches[0]
    assert list(match.returns.values()) == [1, -1, 1]
    for batch_fn in (game_fn, lambda: games.with_opponents(game_fn(), "random", [0, 2])):
        pytest.raises(ValueError, episodes_of, batch_fn).match("paid 1 to 'a'.*pays_after_death")
    assert episodes_of(lambda: Payer([[1, 0, 0], [0, 0, 2], [0, 0, 3]]))[0] == (1, 1)


@pytest.mark.parametrize("kind", [list_payer, functools.partial(Payer, pays_after_death=True)])
def test_a_snapshot_keeps_the_seats_that_await_a_reward(kind):
    with fastenv.sb3.VecEnv([lambda: kind([[-5, 0, 1], [0] * 3, [0] * 3])], **IN_MAIN) as envs:
        envs.reset()
        assert [info.get("awaits_reward") for info in envs.step([0] * 3)[3]] == [True, None, None]
        root = envs.snapshot()
        envs.reset()
        envs.restore(root)
        steps = [envs.step([0] * 3) for _ in range(2)]
    assert [(step[1][0], step[2][0]) for step in steps] == [(0, False), (1, True)]


def test_teammates_share_a_result_and_the_dead_neither_move_nor_survive_a_cut():
    keywords = {"episodes": 20, "seed": 0, "workers": 0, "teams": [[0, 2], [1, 3]]}
    play = functools.partial(games.tournament, lambda: blast(teams=True), ["random", "builtin"])
    results = play(demonstrations=True, **keywords)
    for match in results.matches:
        assert match.returns == {s: 1 if o == "win" else -1 for s, o in match.outcomes.items()}
        assert all(match.moves[seat] == step for seat, step in match.eliminations.items())
    shown = [(each, results.matches[each.match]) for each in results.demonstrations]
    assert any(len(each.actions) < match.length for each, match in shown)
    assert all(len(e.actions) == m.moves[e.seat] and e.rewards[-1] == 1 for e, m in shown)

    game_fn = functools.partial(list_payer, LATE["the team's result"])
    cut = games.tournament(game_fn, ["random"] * 3, episodes=1, max_steps=2, workers=0).matches[0]
    assert list(cut.outcomes.values()) == ["loss", "tie", "tie"]


class RebuiltPayer(Payer, EzPickle):
    def __init__(self, payments):
        EzPickle.__init__(self, payments)
        Payer.__init__(self, payments)


@pytest.mark.parametrize("kind", [Payer, RebuiltPayer])
def test_an_undeclared_reward_after_the_last_learners_death_is_refused(kind):
    with pytest.raises(ValueError, match=r"paid 1 to 'a'.*pays_after_death"):
        episodes_of(lambda: games.with_opponents(kind(LATE["the team's result"]), "random"), 1)


class Drawer(Payer):
    """Pays the living what it draws from the global generators."""

    def step(self, actions):
        seen, _, *rest = super().step(actions)
        return seen, {seat: random.random() + np.random.rand() for seat in actions}, *rest


def test_looking_for_late_rewards_changes_no_episode():
    def rewards(**metadata):
        game = games.with_opponents(Drawer([[0] * 3] * 3, **metadata), lambda _: 0)
        with fastenv.VectorEnv([lambda: game], **IN_MAIN) as envs:
            envs.reset(seed=0)
            return [(envs.step([0])[1][0], game.now) for _ in range(6)]

    assert rewards() == rewards(pays_after_death=False)


def test_a_game_that_cannot_be_copied_must_declare():
    def game_fn(**metadata):
        game = Payer([[2, 0, 0]] * 3, **metadata)
        game.lock = threading.Lock()
        return games.with_opponents(game, "random")

    pytest.raises(ValueError, episodes_of, game_fn, 1).match("a copy of it.*pays_after_death")
    assert episodes_of(lambda: game_fn(pays_after_death=False), 1) == [(2, 1)]


def test_a_game_in_the_script_draws_from_its_own_streams_as_in_a_worker():
    def rewards(workers):
        with fastenv.VectorEnv([lambda: Drawer([[0] * 3] * 3)] * 2, workers=workers) as envs:
            envs.reset(seed=0)
            return [envs.step([0] * 6)[1].tolist() for _ in range(6)]

    before = random.getstate()
    assert rewards(0) == rewards(1)
    assert random.getstate() == before


def test_sb3_does_not_learn_from_idle_rows():
    def learn(**metadata):
        with fastenv.sb3.VecEnv([lambda: Drawer([[0] * 3] * 3, **metadata)], workers=0) as envs:
            return A2C("MlpPolicy", VecMonitor(envs), n_steps=6).learn(18)

    pytest.raises(ValueError, learn).match("idle steps.*pays_after_death")
    assert [each["l"] for each in learn(pays_after_death=True).ep_info_buffer] == [3] * 6
