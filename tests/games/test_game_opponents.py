"""with_opponents and frozen."""

import copy
import functools
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from pettingzoo.utils import parallel_to_aec
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.vec_env import VecNormalize

import fastenv
import fastenv.sb3
import toy_games as toys
from blast import Blast, Placeholder, Wanderer
from compare import assert_same, error_text
from fastenv import games
from fastenv.games import with_opponents
from placements import IN_MAIN, IN_WORKERS, in_main_and_workers
from toy_games import Shifts, blast, connect_four, first_legal, last_legal

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # It imports games in the old way.
    from pettingzoo.test import api_test, parallel_api_test, parallel_seed_test, seed_test

TEAMS = [[0, 2], [1, 3]]
WRAPPED = {
    "lists": blast,
    "built-in": lambda: with_opponents(blast(), "builtin", "random"),
    "team": lambda: with_opponents(blast(teams=True), Wanderer, [0, 2]),
    "padded": lambda: with_opponents(toys.adversary(), "random", "random"),
    "deaths": lambda: with_opponents(toys.zombies(), "random", ["archer_0", "knight_1"]),
    "turns": lambda: with_opponents(connect_four(), "random", "random"),
    "turns-team": lambda: with_opponents(toys.adversary("env"), "random", [1, 2]),
    "turns-deaths": lambda: with_opponents(toys.zombies("aec"), "random", [1, 2]),
}


# Its advice on style, which is about the games themselves.
@pytest.mark.filterwarnings(
    "ignore:(Observation|Agent's m..imum|Action mask numpy array is all zeros)"
)
@pytest.mark.parametrize("name", WRAPPED)
def test_pettingzoos_own_tests_pass(name):
    make = WRAPPED[name]
    if name.startswith("turns"):
        api_test(make(), 30)
        seed_test(make, 30)
    else:
        parallel_api_test(make(), 30)
        parallel_seed_test(make, 30)


def rollout(game_fn, count=3, steps=30, policy=None, **options):
    with fastenv.VectorEnv([game_fn] * count, **options) as envs:
        results = [envs.reset(seed=1)]
        for step in range(steps):
            actions = [policy(mask) for mask in envs.call("action_masks")] if policy else None
            results.append(envs.step(actions or [step % 5] * count))
    return results


@pytest.mark.parametrize("seat", [0, 1])
def test_a_turn_based_learner_sees_what_a_plain_loop_shows_its_seat(seat):
    game, expected = connect_four(), []
    game.reset(seed=0)
    for agent in game.agent_iter():
        observation, reward, terminated, _, _ = game.last()
        is_learner = agent == f"player_{seat}"
        if is_learner:
            expected.append((observation, float(reward), terminated))
        game.step(None if terminated else (first_legal if is_learner else last_legal)(observation))

    env = fastenv.adapt(with_opponents(connect_four(), last_legal, seat))
    found = [(env.reset(seed=0)[0], 0.0, False)]
    while not found[-1][2]:
        found.append(env.step(first_legal(found[-1][0]))[:3])
    assert_same(found, expected)
    assert found[-1][1] == (-1 if seat else 1)


def test_a_parallel_team_sees_what_a_plain_loop_shows_its_seats():
    def chase(observation):
        return int(observation.argmax()) % 5

    plain, wrapped = toys.adversary(), with_opponents(toys.adversary(), {"adversary_0": chase})
    assert wrapped.possible_agents == ["agent_0", "agent_1"]
    observations, _ = plain.reset(seed=3)
    wrapped.reset(seed=3)
    while plain.agents:
        own = {"agent_0": 1, "agent_1": 3}
        expected = plain.step({"adversary_0": chase(observations["adversary_0"]), **own})
        observations = expected[0]
        for found, whole in zip(wrapped.step(own)[:4], expected, strict=False):
            assert_same(found, {seat: whole[seat] for seat in own})
    assert not wrapped.agents


@in_main_and_workers
def test_seats_rotate_with_the_envs_index(where):
    results = rollout(lambda: with_opponents(blast(), "builtin", "rotate"), 6, 0, **where)
    assert list(results[0][1]["seat"]) == [f"player_{n % 4}" for n in range(6)]


def test_teams_are_drawn_from_the_seed():
    def seats(seed):
        game = with_opponents(blast(teams=True), "builtin", "random", teams=TEAMS)
        resets = [game.reset(seed=seed), *(game.reset() for _ in range(19))]
        return [tuple(info["seat"] for info in infos.values()) for _, infos in resets]

    assert seats(0) == seats(0) != seats(1)
    assert set(seats(0)) == {("player_0", "player_2"), ("player_1", "player_3")}


class Counter:
    """Has state, a generator of its own, and a taste for the global ones."""

    def __init__(self):
        self.moves, self.generator = 0, np.random.default_rng(0)

    def act(self, observation):
        self.moves += 1
        assert self.moves == observation["step_count"] + 1
        return int(self.generator.integers(3) + random.randrange(2) + np.random.randint(2))


def uses_torch(observation):
    return int(torch.randint(5, ()))


def test_placement_does_not_change_what_opponents_do():
    def game():
        opponents = {1: Counter(), 2: "builtin", 3: [Counter, "random", Wanderer, uses_torch]}
        return with_opponents(blast(), opponents)

    before = random.getstate(), torch.get_rng_state().tolist()
    expected = rollout(game, workers=0)
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    for workers in (1, 3):
        assert_same(rollout(game, **IN_WORKERS | {"workers": workers}), expected)


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (np.random.default_rng(0), lambda generator: generator.integers(4)),
        (torch.Generator(), lambda generator: int(torch.randint(4, (), generator=generator))),
    ],
)
def test_an_agents_copy_keeps_the_live_game_and_gets_new_draws(generator, draw):
    game, drawn = Shifts((0, 2), (0, 2)), []

    def act(held, observation):
        assert held["game"] is game
        drawn.append(draw(held["generator"]))
        return 0

    agent = functools.partial(act, {"game": game, "generator": generator})
    env = fastenv.adapt(with_opponents(game, agent))
    for seed in [*range(12), *range(12)]:
        env.reset(seed=seed)
        env.step(0)
    assert drawn[:12] == drawn[12:]
    assert len(set(drawn)) > 2


def test_a_pool_is_drawn_by_weight():
    pool = [(first_legal, 3), (last_legal, 1), ("random", 0)]
    game = with_opponents(toys.tictactoe(), pool)
    game.reset(seed=0)
    drawn = []
    for _ in range(400):
        game.reset()
        drawn += game.infos["player_1"]["opponents"]
    assert set(drawn) == {"first_legal", "last_legal"}
    assert 270 < drawn.count("first_legal") < 330


def test_swaps_wait_for_the_next_episode():
    def second_column(observation):
        return 1

    env = fastenv.adapt(with_opponents(connect_four(), last_legal))
    env.reset(seed=0)
    env.set_opponents(second_column)
    assert env.step(0)[0]["observation"][-1, :, 1].tolist() == [0, 0, 0, 0, 0, 0, 1]
    assert env.reset()[1]["opponents"] == ("second_column",)
    assert env.step(0)[0]["observation"][-1, :, 1].tolist() == [0, 1, 0, 0, 0, 0, 0]

    env = fastenv.adapt(with_opponents(Shifts((0, 3), (0, 3)), "random"))
    env.reset(seed=0)
    env.set_game(lambda: Shifts((0, 3), (0, 3), bonus=10))
    assert env.step(1)[1] == 1
    env.reset()
    assert env.step(1)[1] == 11
    assert env.seed is not None  # So that the new game follows from the first seed too.
    with pytest.raises(ValueError, match="their seats must be the same"):
        env.set_game(lambda: Shifts((0, 3)))


@pytest.mark.parametrize("kind", [lambda game: game, parallel_to_aec], ids=["parallel", "turns"])
def test_opponents_play_on_until_a_late_learner_joins(kind):
    env = fastenv.adapt(with_opponents(kind(Shifts((0, 9), (3, 5))), "random", 1))
    assert env.reset(seed=0)[0].tolist() == [4, 2]
    assert env.step(2)[1:3] == (2, False)
    assert env.step(3)[1:3] == (3, True)
    assert env.unwrapped.now == 5
    with pytest.raises(RuntimeError, match=r"shifts ended 1000 times .*'worker_1'"):
        with_opponents(kind(Shifts((0, 1), (3, 5))), "random", 1).reset()


class Locked(Wanderer):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


def raises(observation):
    raise KeyError("board")


@pytest.mark.parametrize(
    ("game", "opponents", "keywords", "words"),
    [
        (connect_four, "clever", {}, ["connect_four", "'player_1'", "'clever'", "unknown"]),
        (connect_four, 7, {}, ["connect_four", "'player_1'", "agent 7"]),
        (connect_four, "builtin", {}, ["connect_four", "'player_1'", "'builtin'"]),
        (connect_four, {"north": first_legal}, {}, ["connect_four", "'north'", "first_legal"]),
        (connect_four, "random", {"learners": 2}, ["connect_four", "no seat 2", "learners"]),
        (connect_four, {0: raises}, {"learners": 0}, ["connect_four", "'player_0'", "raises"]),
        (connect_four, {1: raises}, {"learners": "rotate"}, ["connect_four", "'player_0'"]),
        (connect_four, [], {}, ["connect_four", "'player_1'", "no agent"]),
        (connect_four, [(raises, -1)], {}, ["connect_four", "'player_1'", "raises", "-1"]),
        (connect_four, {0: raises, 1: raises}, {}, ["connect_four", "at least one seat"]),
        (connect_four, raises, {}, ["connect_four", "'player_1'", "'raises'", "board"]),
        (connect_four, lambda _: 7, {}, ["connect_four", "'player_1'", "<lambda>", "action 7"]),
        (connect_four, lambda _: None, {}, ["'player_1'", "action None"]),
        (toys.tictactoe, lambda _: 0, {}, ["tictactoe", "'player_2'", "<lambda>", "mask"]),
        (blast, {1: raises}, {"learners": 0}, ["Blast", "'player_2'", "no agent"]),
        (blast, Locked(), {}, ["Blast", "'player_1'", "Locked", "give its class"]),
        (blast, "random", {"teams": TEAMS}, ['"rotate"']),
        (blast, "random", {"teams": [[0], [1, 2]], "learners": "rotate"}, ["differ in size"]),
        (
            lambda: blast(agents=[Placeholder(), Placeholder()]),
            "builtin",
            {},
            ["Blast", "'player_1'"],
        ),
        (Blast, "random", {}, ["not a PettingZoo game", "from_lists"]),
    ],
)
def test_errors_name_the_game_the_seat_and_the_agent(game, opponents, keywords, words):
    with pytest.raises((ValueError, TypeError, KeyError, NotImplementedError)) as caught:
        rollout(lambda: with_opponents(game(), opponents, **keywords), 1, 1, **IN_MAIN)
    assert [word for word in words if word not in error_text(caught.value)] == []


@pytest.mark.parametrize(
    "game",
    [
        lambda: with_opponents(blast(), {1: "builtin", 2: Counter, 3: ["random", Counter()]}),
        lambda: with_opponents(toys.adversary(), "random", "random"),
    ],
    ids=["json", "mpe"],
)
def test_a_snapshot_carries_the_game_and_its_opponents_into_a_new_batch(game):
    with (
        fastenv.VectorEnv([game] * 2, workers=0) as first,
        fastenv.VectorEnv([game] * 3, **IN_WORKERS) as second,
    ):
        first.reset(seed=0)
        first.step([1, 1])
        second.reset()
        second.restore(first.snapshot(), [0, 1])
        for step in range(40):  # Past several resets, which must not start from the snapshot.
            expected, found = first.step([step % 5] * 2), second.step([step % 5] * 3)
            assert_same([each[:2] for each in found[:4]], list(expected[:4]))


# frozen


def moves_against(agent, game=toys.tictactoe, seed=0):
    """What an agent sees and does in the first seat."""
    results = games.tournament(
        game,
        {"it": agent, "other": "random"},
        episodes=4,
        seed=seed,
        winners=lambda returns, infos: [0],
        demonstrations="it",
        workers=0,
    )
    return results.demonstrations


@pytest.mark.slow
def test_a_frozen_model_plays_as_the_model_did(tmp_path):
    envs = fastenv.sb3.VecEnv([lambda: with_opponents(toys.tictactoe(), "random")], workers=0)
    model = MaskablePPO("MultiInputPolicy", envs, seed=0)
    model.save(tmp_path / "first")
    policy, agent = copy.deepcopy(model.policy), games.frozen(model)
    for given in (model.predict, policy):
        assert_same(moves_against(given)[0].actions, moves_against(agent)[0].actions)
    for given in (model, tmp_path / "first.zip", str(tmp_path / "first"), agent):
        shown = moves_against(given)[0]
        masks = shown.observations["action_mask"]
        expected, _ = policy.predict(shown.observations, deterministic=True, action_masks=masks)
        assert shown.actions.tolist() == expected.tolist()
        with torch.no_grad():
            model.policy.action_net.weight.neg_()

    sampling = games.frozen(model, deterministic=False)
    before = torch.get_rng_state()
    game = functools.partial(with_opponents, toys.tictactoe(), sampling, 1)
    runs = [rollout(game, 1, 12, np.argmax, workers=0) for _ in range(2)]
    assert_same(*runs)
    assert len({step[0]["observation"].tobytes() for step in runs[0]}) > 6
    assert torch.equal(torch.get_rng_state(), before)

    envs.env_method("set_opponents", [(agent, 2), sampling])
    envs.reset()
    snapshot, replays = envs.snapshot(), []
    for _ in range(2):
        envs.restore(snapshot)
        replays.append([envs.step(np.argmax(envs.env_method("action_masks"), 1)) for _ in range(9)])
    assert_same(*replays)
    assert {step[3][0].get("opponents") for step in replays[0]} == {None, ("MaskablePPO",)}
    envs.close()


class Scale(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 6)
        self.features_dim = 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "keywords"),
    [
        (DQN, {"buffer_size": 9}),
        (SAC, {"buffer_size": 9}),
        (PPO, {"use_sde": True}),
        (
            PPO,
            {
                "policy_kwargs": {
                    "features_extractor_class": Scale,
                    "share_features_extractor": False,
                }
            },
        ),
    ],
)
def test_a_model_keeps_its_padding_and_normalisation(algorithm, keywords):
    game = functools.partial(toys.speaker_listener, continuous_actions=algorithm is not DQN)
    learner = fastenv.sb3.VecEnv([lambda: with_opponents(game(), "random", "random")], workers=0)
    envs = VecNormalize(learner)
    envs.obs_rms.mean += 2
    model = algorithm("MlpPolicy", envs, seed=0, **keywords)
    shown = moves_against(model, game)[0]
    padded = np.pad(shown.observations, [(0, 0), (0, 8)])
    expected, _ = model.predict(envs.normalize_obs(padded), deterministic=True)
    own = np.where(expected < 3, expected, 0) if algorithm is DQN else expected[:, :3]
    np.testing.assert_allclose(shown.actions, own, atol=1e-6)
    envs.close()


@pytest.mark.slow
def test_sending_a_model_in_training_points_to_frozen():
    with fastenv.sb3.VecEnv([lambda: with_opponents(connect_four(), "random")], workers=1) as envs:
        model = MaskablePPO("MultiInputPolicy", envs)
        pytest.raises(TypeError, envs.env_method, "set_opponents", model).match("games.frozen")
        envs.env_method("set_opponents", games.frozen(model))


def test_frozen_refuses():
    pytest.raises(TypeError, games.frozen, first_legal).match("give an SB3 model")
    pytest.raises(TypeError, games.frozen, RecurrentPPO("MlpLstmPolicy", "CartPole-v1")).match(
        "recurrent"
    )
