"""Values and spaces that the generated rollouts do not reach, against the references."""

import enum
from collections import OrderedDict, UserDict, deque, namedtuple
from contextlib import closing
from fractions import Fraction

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from compare import assert_same
from fastenv import VectorEnv
from fastenv.sb3 import VecEnv
from placements import in_main_and_slowly_in_workers, in_main_and_workers
from scripted import Script, ScriptedEnv, Tally, fixed
from word_space import Word

PAIR = spaces.Box(-9, 9, (2,))
Point = namedtuple("Point", ["x", "y"])


class Move(enum.IntEnum):
    LEFT = 1


def rollout(envs, actions=(0, 0, 0), seed=0):
    with closing(envs):
        results = [envs.reset(seed=seed)] + [envs.step(actions) for _ in range(4)]
        return results, envs.get_attr("actions"), envs.get_attr("resets")


def check(where, factory, **keywords):
    expected = rollout(SyncVectorEnv([factory] * 3, autoreset_mode="SameStep"), **keywords)
    envs = VectorEnv([factory] * 3, autoreset_mode="SameStep", **where)
    assert_same(rollout(envs, **keywords), expected)


@in_main_and_workers
def test_odd_observations(where):
    parts = {
        "named": (spaces.Tuple([PAIR, spaces.Discrete(2)]), Point(range(2), True)),
        "array": (spaces.Tuple([spaces.Discrete(9)] * 2), np.array([3, 4])),
        "mapping": (spaces.Dict(x=PAIR), UserDict(x=deque([1, 2.5]), extra=1)),
        "enum": (spaces.Discrete(2), Move.LEFT),
        "beyond": (PAIR, np.array([np.nan, -np.inf])),
        "broadcast": (PAIR, np.broadcast_to(np.float32(2), 2)),
        "unaligned": (PAIR, np.frombuffer(bytearray(range(9)), np.float32, offset=1)),
        "bits": (spaces.MultiBinary(2), [True, False]),
        "largest": (spaces.Box(0, 9, (), np.uint64), 2**64 - 1),
        "frames": (spaces.Box(0, 9, (2, 2)), [np.ones(2), np.zeros(2, np.float32)]),
    }
    space = spaces.Dict({key: part for key, (part, _) in parts.items()})
    observation = {key: value for key, (_, value) in parts.items()}
    check(where, fixed(observation_space=space, first=observation))


@in_main_and_workers
def test_odd_infos_rewards_and_flags(where):
    info = OrderedDict(
        enum=Move.LEFT,
        named=Point(1, 2),
        ordered=OrderedDict(b=1, a=np.float16(2)),
        mapping=UserDict(a=1),
        numpy_bool=np.True_,
        numpy_text=np.str_("a"),
        duration=np.timedelta64(3),
        objects=np.array([None, {}]),
        swapped=np.arange(2, dtype=">i4"),
        surrogate="\ud800",
        function=len,
        complex=1j,
    )
    check(where, fixed(info=info, reward=Fraction(1, 3), truncated=None))


@in_main_and_workers
def test_seeds_wider_than_64_bits(where):
    check(where, Tally, seed=2**70)


@in_main_and_slowly_in_workers
@pytest.mark.parametrize(
    ("space", "actions"),
    [
        (spaces.Discrete(5), range(3)),
        (spaces.Discrete(5), np.array([True, False, True])),
        (spaces.Discrete(5), np.array([1, Move.LEFT, 2.0], object)),
        (spaces.Discrete(5), np.arange(3, dtype=">i2")),
        (spaces.Discrete(5), torch.arange(3)),
        (PAIR, [np.ones(2), [1, 2], (0.5, np.float32(3))]),
        (spaces.Tuple([spaces.Discrete(5)] * 2), np.arange(6).reshape(2, 3)),
    ],
    ids=["range", "bools", "objects", "swapped", "tensor", "mixed", "columns"],
)
def test_odd_actions(where, space, actions):
    check(where, fixed(action_space=space), actions=actions)


@in_main_and_workers
def test_tensor_observations_under_sb3(where):
    def observations(envs):
        with closing(envs):
            return envs.reset(), envs.step(np.zeros(3, int))

    factories = [fixed(first=torch.arange(3.0))] * 3
    expected = observations(DummyVecEnv(factories))
    assert_same(observations(VecEnv(factories, **where)), expected)


@in_main_and_workers
def test_a_space_that_registers_its_own_batching(where):
    space = spaces.Dict(word=Word(9))
    factory = fixed(observation_space=space, action_space=space, first={"word": "hello"})
    check(where, factory, actions={"word": "one two three"})


@in_main_and_workers
@pytest.mark.parametrize(
    "view",
    [lambda batch: batch[1, ::2], memoryview, torch.from_numpy],
    ids=["slice", "memoryview", "tensor"],
)
def test_a_view_of_a_large_batch_outlives_the_batch_itself(where, view):
    def views(envs):
        with closing(envs):
            envs.reset(seed=0)
            batches = (envs.step([0, 0, 0])[0] for _ in range(40))
            kept = [view(batch) for step, batch in enumerate(batches) if step % 3 == 0]
        return [np.asarray(each) for each in kept]

    script = Script(spaces.Box(0, 255, (128, 128), np.uint8), spaces.Discrete(2))
    factories = [lambda: ScriptedEnv(script)] * 3
    assert_same(views(VectorEnv(factories, **where)), views(SyncVectorEnv(factories)))
