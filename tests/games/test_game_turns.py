"""Turn-based games as one row, and the padding of seats."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from pettingzoo.utils import parallel_to_aec
from stable_baselines3.common.monitor import Monitor

import fastenv
import toy_games as toys
from compare import assert_same
from fastenv._adapters.pettingzoo import padding
from placements import in_main_and_workers
from toy_games import Shifts, connect_four


class PlainTurns(gym.Env):
    """PettingZoo's usual loop, a move at a time."""

    def __init__(self):
        self.game = connect_four()
        self.observation_space = self.game.observation_space("player_0")
        self.action_space = self.game.action_space("player_0")

    def reset(self, seed=None, options=None):
        self.game.reset(seed=seed)
        return self.game.last()[0], {"player": 0}

    def step(self, action):
        mover = self.game.agent_selection
        self.game.step(action)
        rewards = np.float64(list(self.game.rewards.values()))
        for agent in self.game.agent_iter():
            *shown, _ = self.game.last()
            if agent == mover or not shown[2]:
                break
            self.game.step(None)
        return *shown, {"player": int(agent[-1]), "rewards": rewards, "returns": rewards}


@in_main_and_workers
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.old_releases
def test_connect_four_equals_a_plain_loop(mode, where):
    generator, ends = np.random.default_rng(0), 0
    plain = gym.vector.SyncVectorEnv([PlainTurns] * 3, autoreset_mode=mode)
    with fastenv.VectorEnv([connect_four] * 3, autoreset_mode=mode, **where) as envs:
        assert_same(result := envs.reset(seed=0), plain.reset(seed=0))
        for _ in range(60):
            masks = np.stack(envs.call("action_masks"))
            assert_same(masks, result[0]["action_mask"].astype(bool))
            actions = (generator.random(masks.shape) * masks).argmax(axis=1)
            assert_same(result := envs.step(actions), plain.step(actions))
            ends += result[2].sum()
            if mode == "Disabled" and result[2].any():
                mask = result[2]
                result = envs.reset(options={"reset_mask": mask})
                assert_same(result, plain.reset(options={"reset_mask": mask}))
    assert ends >= 3


def test_no_players_reward_is_lost():
    env = fastenv.adapt(parallel_to_aec(Shifts((0, 1), (0, 3), (0, 2))))
    _, info = env.reset()
    turns, earned = [], 0
    for action in [3, 1, 2, 2, 3, 1]:
        mover = info["player"]
        _, reward, terminated, _, info = env.step(action)
        turns.append((mover, info["player"], reward, terminated))
        earned += info["rewards"]
    assert turns == [
        (0, 1, 0, False),
        (1, 2, 0, False),
        (2, 1, 1, False),
        (1, 2, 2, False),
        (2, 1, 2, False),
        (1, 1, 1, True),
    ]
    assert earned.tolist() == info["returns"].tolist() == [3, 4, 5]
    pytest.raises(RuntimeError, env.step, 0).match("shifts has no agent in play")


@pytest.mark.filterwarnings("ignore:.*(infinity|alternative render modes)")
def test_an_adapted_game_is_a_gymnasium_env():
    check_env(fastenv.adapt(toys.adversary("env")))
    with fastenv.VectorEnv([lambda: Monitor(fastenv.adapt(connect_four()))], workers=0) as envs:
        envs.reset()
        envs.set_attr("board", [[0] * 39 + [1, 1, 1]])
        assert envs.step([3])[4]["episode"]["r"] == 1
    pytest.raises(TypeError, fastenv.adapt, toys.spread()).match("several seats")
    pytest.raises(TypeError, fastenv.adapt, connect_four(), own_global_rng=True).match("keywords")


def test_one_game_for_two_envs_is_refused():
    game = connect_four()
    pytest.raises(ValueError, fastenv.VectorEnv, [lambda: game] * 2, workers=0).match("same object")


def test_a_game_that_keeps_its_dead_raises_rather_than_hangs():
    game = connect_four()
    game.unwrapped._was_dead_step = lambda action: None
    env = fastenv.adapt(game)
    env.reset()
    for column in [0, 1] * 3:
        env.step(column)
    pytest.raises(RuntimeError, env.step, 0).match("still lists 'player_1'")


@pytest.mark.slow
def test_pettingzoo_is_imported_only_for_games():
    code = """
import sys, fastenv
fastenv.make_vec("CartPole-v1", 1, "sync").close()
assert "pettingzoo" not in sys.modules
sys.modules["pettingzoo"] = None
import fastenv.games
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stderr.endswith("run: pip install pettingzoo\n")


UNEQUAL = [
    [spaces.Box(1, 2, (2, 3)), spaces.Box(-1, 5, (3, 1), np.float64)],
    [spaces.Discrete(3, start=2), spaces.Discrete(4, start=-1)],
    [spaces.MultiDiscrete([2, 5]), spaces.MultiDiscrete([4, 2, 3], start=[1, 0, 1])],
    [spaces.MultiBinary(2), spaces.MultiBinary(4)],
    [
        spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(3, 4, (1,))),
        spaces.Dict(a=spaces.Discrete(3), c=spaces.Text(3)),
    ],
    [spaces.Tuple([spaces.Box(0, 1, (size,)), spaces.Discrete(2)]) for size in (1, 2)],
]


@pytest.mark.parametrize("own", UNEQUAL, ids=lambda own: type(own[0]).__name__)
def test_padding_stays_in_its_spaces_and_loses_nothing(own):
    wide = padding.widest(own)
    wide.seed(0)
    assert padding.blank(wide) in wide
    for space in own:
        space.seed(0)
        for _ in range(20):
            value = space.sample()
            padded = padding.widen(value, space, wide)
            assert padded in wide
            assert_same(padding.narrow(padded, space), value)
            assert padding.narrow(wide.sample(), space) in space


def test_padded_masks_rule_out_what_a_seat_lacks():
    def mask(given, own):
        return padding.flat_mask(given, own[0], padding.widest(own)).astype(int).tolist()

    assert mask(None, UNEQUAL[1]) == [0, 0, 0, 1, 1, 1]
    given = np.int8([0, 1]), np.int8([1, 0, 0, 0, 1])
    assert mask(given, UNEQUAL[2]) == [0, 1, 0, 0, 0, 1, 0, 0, 0, 1, 1, 0, 0, 0]
    pytest.raises(ValueError, mask, [1], UNEQUAL[1]).match(r"needs \(3,\)")
    pytest.raises(TypeError, mask, None, UNEQUAL[0]).match("need discrete actions")


def test_seats_that_cannot_be_padded_are_refused():
    game = Shifts((0, 1), (0, 1))
    game.observation_space = {"worker_0": UNEQUAL[0][0], "worker_1": UNEQUAL[1][0]}.get
    with pytest.raises(ValueError, match=r"shifts cannot be padded.*with_opponents"):
        fastenv.VectorEnv([lambda: game], workers=0)
