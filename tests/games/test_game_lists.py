"""from_lists, on a game with Pommerman's quirks."""

import copy
import functools
import pickle
import random
import threading

import numpy as np
import pytest
from gymnasium import spaces

import fastenv
from blast import Blast, Placeholder, RadioBlast, Sampler, Wanderer
from compare import assert_same
from fastenv import games
from fastenv.games import from_lists, with_opponents
from placements import IN_MAIN, IN_WORKERS
from toy_games import blast

TEAMS = [[0, 2], [1, 3]]


def test_the_stand_in_has_pommermans_quirks():
    env = Blast()
    for unloadable in (env, Wanderer()):
        pytest.raises(RecursionError, pickle.loads, pickle.dumps(unloadable))
    pytest.raises(RecursionError, copy.deepcopy, Wanderer())
    pytest.raises(TypeError, Wanderer().reset)
    env.set_training_agent(2)
    assert len(env.act(env.reset())) == 3
    pytest.raises(TypeError, RadioBlast.featurize, RadioBlast().reset()[0])


def own_loop(env, seat, seed):
    """What a seat that always plays 2 sees and is paid, until its result is known."""
    random.seed(seed)
    raw, steps, reward, done = env.reset(), [], 0, False
    while not (done or reward):
        env.set_training_agent(seat)
        actions = env.act(raw)
        env.set_training_agent(None)
        actions.insert(seat, 2)
        raw, rewards, done, info = env.step(actions)
        reward = rewards[seat]
        steps.append((env.featurize(raw[seat]), reward, bool(done or reward), info["result"]))
    return steps


@pytest.mark.parametrize("teams", [False, True])
def test_a_list_game_equals_its_own_loop(teams):
    agents = [Wanderer(), Placeholder(), Wanderer(), Wanderer()]
    adapted = fastenv.adapt(with_opponents(blast(agents=agents, teams=teams), "builtin", 1))
    late_results = set()
    for seed in range(20):
        expected = own_loop(Blast(teams=teams), 1, seed)
        adapted.reset(seed=seed)
        steps = [adapted.step(np.int64(2)) for _ in expected]
        assert_same([(*step[:3], step[4]["result"]) for step in steps], expected)
        if any("awaits_reward" in step[4] for step in steps):
            late_results.add(steps[-1][1])
    assert late_results == ({1, -1} if teams else set())


def test_the_dead_of_a_free_for_all_are_paid_once_and_leave():
    game, saw_an_early_death = blast(), False
    for seed in range(5):
        game.reset(seed=seed)
        paid = {seat: [] for seat in game.agents}
        while game.agents:
            for seat, reward in game.step(dict.fromkeys(game.agents, 0))[1].items():
                paid[seat].append(reward)
        saw_an_early_death |= len({len(each) for each in paid.values()}) > 1
        assert all(not any(each[:-1]) and each[-1] for each in paid.values())
    assert saw_an_early_death


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"seats": 3}, "one item for each of 3 seats"),
        ({"is_alive": lambda observation, number: number < 2}, "'player_2' of Blast seems dead"),
        ({"featurize": 3}, "featurize=3"),
        ({"action_space": 6}, "action_space="),
    ],
)
def test_from_lists_refuses(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_lists(Blast(), **keywords).reset()


def play(envs, steps=25):
    return [envs.step([step % 5] * envs.num_envs)[:4] for step in range(steps)]


# Agents from outside the env


class Delegating(Placeholder):
    """Holds another agent, and overrides the hooks that the game calls."""

    def __init__(self):
        super().__init__()
        self.inner = Wanderer()

    def init_agent(self, agent_id, game_type):
        super().init_agent(agent_id, game_type)
        self.inner._character = self._character

    def reset(self, *arguments):
        self._character.reset(*arguments)

    def act(self, observation, action_space):
        assert observation["game_type"] == self.game_type
        return self.inner.act(observation, action_space)


def seated():
    return Blast()._agents[3]


@pytest.mark.parametrize("agent", [Wanderer, Wanderer(), seated(), Delegating, Delegating()])
def test_the_games_kind_of_agent_is_an_opponent_and_enters_a_tournament(agent):
    def game():
        return blast(agents=[Placeholder() for _ in range(4)])

    def run(opponent):
        with fastenv.VectorEnv(
            [lambda: with_opponents(game(), opponent, "rotate")] * 4, **IN_MAIN
        ) as envs:
            envs.reset(seed=0)
            played = play(envs)
        keywords = {"episodes": 4, "seed": 0, "workers": 0}
        return played, games.tournament(game, [opponent] * 3 + ["random"], **keywords)

    (played, results), (expected, expected_results) = run(agent), run(Wanderer)
    assert_same(played, expected)
    assert [m.returns for m in results.matches] == [m.returns for m in expected_results.matches]
    assert next(iter(results.standings)) in ("Wanderer", "Delegating")


def test_such_an_instance_reaches_a_worker_and_a_snapshot():
    with fastenv.VectorEnv([lambda: with_opponents(blast(), "random")], **IN_WORKERS) as envs:
        envs.call("set_opponents", Delegating())
        assert envs.reset(seed=0)[1]["opponents"][0] == ("Delegating",) * 3
        play(envs, 2)
        root, expected = envs.snapshot(), play(envs)
        envs.restore(root)
        assert_same(play(envs), expected)


# The env's own agents


MODE = object()


class Peeking(Wanderer):
    """Holds its env, a part of it, a constant, a generator, and a setting."""

    def __init__(self):
        super().__init__()
        self.mode, self.generator, self.stride, self.context = MODE, random.Random(), 1, {}

    def act(self, observation, action_space):
        assert self.mode is MODE
        assert self.scoreboard is self.context["env"].scoreboard
        assert self.context["env"]._step_count == observation["step_count"]
        move = super().act(observation, action_space) + self.generator.randrange(6)
        return move * self.stride % 6


def peeking_env():
    env = Blast([Peeking() for _ in range(4)])
    env.scoreboard = []
    for agent in env._agents:
        agent.context["env"], agent.scoreboard = env, env.scoreboard
    return env


class Unsaved:
    """Hides the JSON methods, so that a snapshot takes the env's attributes."""

    def __init__(self):
        self.env = Blast()
        for name in ("observation_space", "action_space", "featurize", "set_training_agent", "act"):
            setattr(self, name, getattr(self.env, name))

    def reset(self):
        return self.env.reset()

    def step(self, actions):
        return self.env.step(actions)


class Wrapper:
    """Forwards reads but not writes, as old gym's wrappers do."""

    def __init__(self):
        self.env = Blast()

    def __getattr__(self, name):
        return getattr(self.env, name)


ENVS = {
    "wrapped": Wrapper,
    "remembering": Blast,
    "sampling": lambda: Blast([Sampler() for _ in range(4)]),
    "peeking": peeking_env,
    "teams": functools.partial(Blast, teams=True),
    "no JSON": Unsaved,
}


def batch(env_fn, count=2, **where):
    def make():
        return with_opponents(from_lists(env_fn()), "builtin", "rotate")

    return fastenv.VectorEnv([make] * count, **(where or IN_MAIN))


@pytest.mark.parametrize("name", ENVS)
def test_builtin_agents_repeat_by_seed_and_by_snapshot(name):
    with batch(ENVS[name]) as first, batch(ENVS[name]) as second:
        first.reset(seed=0)
        from_seed = play(first, 23)
        root, from_root = first.snapshot(), play(first)
        second.reset()
        for envs in (first, second):
            envs.restore(root)
            assert_same(play(envs), from_root)
            envs.reset(seed=0)
            assert_same(play(envs, 23), from_seed)


def test_builtin_agents_repeat_from_a_snapshot_of_an_unseeded_game():
    with batch(ENVS["sampling"]) as envs:
        envs.reset()
        root, expected = envs.snapshot(), play(envs)
        envs.restore(root)
        assert_same(play(envs), expected)


def test_a_seed_keeps_a_setting_that_the_user_gave_a_builtin_agent():
    env = peeking_env()
    with batch(lambda: env, 1) as envs:
        envs.reset(seed=0)
        env._agents[1].stride = 5
        play(envs)
        envs.reset(seed=0)
    assert [(agent.stride, agent.recent) for agent in env._agents[1:3]] == [(5, [0]), (1, [0])]


def test_a_builtin_agent_that_cannot_be_copied_plays_but_is_refused_a_snapshot():
    env = Blast()
    env._agents[1].lock = lock = threading.Lock()
    with batch(lambda: env, 1) as envs:
        envs.reset(seed=0)
        play(envs, 2)
        assert env._agents[1].lock is lock
        pytest.raises(fastenv.SnapshotError, envs.snapshot).match("built-in agent of Blast")


def test_a_fork_keeps_its_seat_for_one_episode_and_then_rotates():
    with batch(Blast, 4) as envs:
        seats = list(envs.reset(seed=0)[1]["seat"])
        envs.restore(envs.snapshot(1), range(4))
        assert len({row.tobytes() for row in envs.step([1] * 4)[0]}) == 1
        assert list(envs.reset()[1]["seat"]) == seats == [f"player_{n}" for n in range(4)]


def test_two_learners_may_have_placeholders():
    def run(kind):
        agents = [kind(), Wanderer(), kind(), Wanderer()]
        game = with_opponents(blast(agents=agents, teams=True), "builtin", [0, 2])
        with fastenv.VectorEnv([lambda: game], **IN_MAIN) as envs:
            envs.reset(seed=0)
            return play(envs)

    assert_same(run(Placeholder), run(Sampler))


# Radio, and one against one


@pytest.mark.parametrize("space", [None, spaces.MultiDiscrete([6, 8, 8])], ids=["tuple", "for SB3"])
@pytest.mark.parametrize("opponent", ["builtin", Wanderer, Sampler, "random"])
def test_radio_messages_reach_the_teammate(opponent, space):
    def make():
        return with_opponents(from_lists(RadioBlast(), action_space=space), opponent, [0, 2])

    actions = np.array([[0, 1, 2], [0, 3, 4]])
    with fastenv.VectorEnv([make], **IN_MAIN) as envs:
        assert envs.single_observation_space.shape == (374,)
        for _ in range(2):
            assert not envs.reset(seed=0)[0][:, -2:].any()
            observations = envs.step(actions if space else tuple(actions.T))[0]
            assert observations[:, -2:].tolist() == [[3, 4], [1, 2]]


def test_a_bare_move_is_demonstrated_with_an_empty_message():
    keywords = {"episodes": 4, "seed": 0, "teams": TEAMS, "demonstrations": True, "workers": 0}
    results = games.tournament(lambda: from_lists(RadioBlast()), ["builtin", Wanderer], **keywords)
    moves, *words = results.demonstrations[0].actions
    assert moves.any()
    assert not np.any(words)


@pytest.mark.parametrize("seats", [None, 2])
def test_a_declared_size_that_is_wrong_is_corrected(seats):
    game = from_lists(Blast([Wanderer(), Wanderer()]), seats)
    assert game.reset()[0]["player_1"] in game.observation_space("player_1")
    assert blast().observation_space("player_0") == Blast().observation_space
