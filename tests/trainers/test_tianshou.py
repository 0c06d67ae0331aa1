"""fastenv.tianshou.VectorEnv against Tianshou's own classes."""

import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from pettingzoo.classic.rps import rps
from pettingzoo.classic.tictactoe import tictactoe
from project.test_public_names import names_in
from tianshou.algorithm.algorithm_base import Policy
from tianshou.data import AsyncCollector, Batch, Collector, VectorReplayBuffer
from tianshou.env import (
    BaseVectorEnv,
    ContinuousToDiscrete,
    DummyVectorEnv,
    PettingZooEnv,
    SubprocVectorEnv,
    VectorEnvNormObs,
)

from compare import assert_same
from fastenv.tianshou import VectorEnv
from rigs import Clock, clocks, eventually, logged
from scripted import Script, ScriptedEnv, Tally, tallies

pytestmark = pytest.mark.filterwarnings("ignore:Using async setting", "ignore:n_step=")
PLACES = pytest.mark.parametrize("workers", [0, 2])
RECORD = Path(__file__).parents[1] / "data/public-names-tianshou.txt"

BOX = spaces.Box(-1, 1, (2, 3))
NESTED = spaces.Dict(
    obs=BOX, mask=spaces.MultiBinary(3), more=spaces.Dict(pair=spaces.Tuple([BOX, BOX]))
)
# What columns of infos could not give back: mixed types, gaps, and names like those of masks.
INFOS = {
    "n": [1, 2.5, None, "text", np.float32(3)],
    "_n": [True, 7],
    "array": [np.zeros(2), np.ones(3, int)],
    "inner": {"a": [0, 1]},
}


class Plain(ScriptedEnv):
    """A batch gives a Dict observation as a plain dict, in its space's order."""

    def _dressed(self, space, value):
        return value


def test_the_surface_is_the_one_on_record():
    assert list(names_in("fastenv.tianshou")) == RECORD.read_text().splitlines()


@PLACES
@pytest.mark.parametrize("observed", [BOX, spaces.Discrete(4), NESTED], ids=["box", "int", "dict"])
@pytest.mark.parametrize("acted", [spaces.Discrete(3), spaces.Dict(a=BOX)], ids=["int", "dict"])
@pytest.mark.parametrize("seed", [0, 1])
def test_any_calls_give_what_dummy_gives(workers, observed, acted, seed):
    env_fns = [partial(Plain, Script(observed, acted, infos=INFOS))] * 5
    theirs, rng = DummyVectorEnv(env_fns), np.random.default_rng(seed)
    with VectorEnv(env_fns, workers=workers) as ours:

        def both(name, *args, **kwargs):
            found, expected = (getattr(each, name)(*args, **kwargs) for each in (ours, theirs))
            assert_same(found, expected)
            return found

        both("seed", seed)
        both("reset")
        for _ in range(30):
            ids = rng.permutation(5)[: rng.integers(1, 6)].tolist()
            actions = [ours.action_space[each].sample() for each in ids]
            assert_same(actions, [theirs.action_space[each].sample() for each in ids])
            _, _, terminated, truncated, _ = both("step", actions, ids)
            if (over := np.array(ids)[terminated | truncated]).size:
                both("reset", over)
            if rng.random() < 0.2:
                both("reset", ids[0], seed=5, options={"level": 1})
                both("set_env_attr", "level", int(rng.integers(9)), ids)
                both("get_env_attr", "level")
        for own, other in zip(ours.get_env_attr("log"), theirs.get_env_attr("log"), strict=True):
            assert repr(own) == repr(other)


@PLACES
def test_actions_may_be_a_tensor_or_a_batch(workers):
    for space, actions in [
        (BOX, torch.ones(2, 2, 3)),
        (spaces.Dict(a=BOX), Batch(a=np.ones((2, 2, 3)))),
    ]:
        env_fns = [partial(ScriptedEnv, Script(BOX, space))] * 2
        theirs = DummyVectorEnv(env_fns)
        with VectorEnv(env_fns, workers=workers) as ours:
            for envs in (ours, theirs):
                envs.reset(seed=0)
                envs.step(actions)
            assert repr(ours.get_env_attr("log")) == repr(theirs.get_env_attr("log"))


class Seeded(Tally):
    def seed(self, seed):
        self.name = seed
        return [seed, "own"]


@PLACES
def test_an_env_with_a_seed_method_is_not_reset_by_seed(workers):
    env_fns = [Seeded, Tally, Seeded]
    theirs = DummyVectorEnv(env_fns)
    with VectorEnv(env_fns, workers=workers) as ours:
        assert ours.seed([4, 5, 6]) == theirs.seed([4, 5, 6]) == [[4, "own"], [5], [6, "own"]]
        assert_same(ours.reset(), theirs.reset())


class Shadow(gym.Wrapper):
    length = "the wrapper's"


@PLACES
def test_attributes_are_those_beneath_the_wrappers(workers):
    env_fns = [lambda make=make: Shadow(make()) for make in tallies(render_mode="rgb_array")]
    theirs = DummyVectorEnv(env_fns)
    with VectorEnv(env_fns, workers=workers) as ours:
        assert isinstance(ours, BaseVectorEnv)
        assert len(ours) == ours.env_num == 3
        for envs in (ours, theirs):
            envs.set_env_attr("length", 1, [2, 0])
            envs.set_env_attr("new", [1, 2, 3])
            envs.reset()
        assert ours.get_env_attr("length") == theirs.get_env_attr("length") == [1, 3, 1]
        assert ours.get_env_attr("new", 1) == theirs.get_env_attr("new", 1) == [[1, 2, 3]]
        assert callable(ours.get_env_attr("add", 0)[0])
        assert_same(ours.step([0, 0, 0]), theirs.step([0, 0, 0]))
        assert_same(ours.render(), theirs.render())
        for name in ("metadata", "spec", "action_space", "observation_space"):
            assert getattr(ours, name) == getattr(theirs, name)
        pytest.raises(AttributeError, ours.get_env_attr, "nothing")


def test_the_spaces_are_the_wrappers_as_in_subproc():
    def make():
        env = gym.wrappers.FrameStackObservation(gym.make("Pendulum-v1"), 2)
        return ContinuousToDiscrete(env, 5)

    theirs = SubprocVectorEnv([make], context="fork")
    with VectorEnv([make]) as ours:
        assert ours.action_space == theirs.action_space == [spaces.MultiDiscrete([5])]
        assert ours.observation_space == theirs.observation_space
    theirs.close()


class Lean(Policy):
    """Depends on the observation alone, so that the order of the envs cannot matter."""

    def forward(self, batch, state=None, **_):
        # AsyncCollector fails on a policy that has no state.
        return Batch(act=(batch.obs[:, 2] > 0).astype(int), state=np.zeros((len(batch), 1)))


def collected(kind, envs, *rounds):
    """Each env's transitions."""
    buffer = VectorReplayBuffer(4000 * len(envs), len(envs))
    collector = kind(Lean(action_space=spaces.Discrete(2)), envs, buffer)
    envs.seed(3)
    collector.reset()
    returns = [collector.collect(**each).returns for each in rounds]
    collector.reset(reset_buffer=False)
    collector.close()
    return returns, [own[: len(own)] for own in buffer.buffers]


def cartpoles():
    return [lambda: gym.wrappers.TimeAwareObservation(gym.make("CartPole-v1"))] * 4


@PLACES
@pytest.mark.parametrize("wrap", [lambda envs: envs, VectorEnvNormObs], ids=["bare", "normalised"])
def test_a_collector_fills_the_same_buffer(workers, wrap):
    rounds = {"n_step": 200, "random": True}, {"n_episode": 7}, {"n_step": 400}
    found = collected(Collector, wrap(VectorEnv(cartpoles(), workers=workers)), *rounds)
    expected = collected(Collector, wrap(DummyVectorEnv(cartpoles())), *rounds)
    assert_same(found[0], expected[0])
    for own, other in zip(found[1], expected[1], strict=True):
        assert_same(own.to_dict(), other.to_dict())


class Slow(gym.Wrapper):
    def step(self, action):
        time.sleep(0.003)
        return super().step(action)


@pytest.mark.parametrize("pace", [{"wait_num": 2}, {"timeout": 0.001}], ids=str)
def test_an_async_collector_gets_each_envs_own_transitions_at_its_own_pace(pace):
    env_fns = cartpoles()
    env_fns[0] = lambda: Slow(cartpoles()[0]())
    rounds = {"n_step": 500}, {"n_episode": 5}
    _, found = collected(AsyncCollector, VectorEnv(env_fns, workers=4, **pace), *rounds)
    _, expected = collected(Collector, DummyVectorEnv(cartpoles()), {"n_step": 4 * 900})
    assert 0 < len(found[0]) < max(map(len, found))
    for own, other in zip(found, expected, strict=True):
        for key in ("obs", "obs_next", "rew", "terminated"):
            assert_same(own[key], other[key][: len(own)])


def gated(gate):
    """Env 0's first step lasts until the file exists."""
    return clocks(3, {0: (lambda: eventually(gate.exists), "step", 1)})


def ids_in(result):
    return sorted(info["env_id"] for info in result[-1])


def test_a_step_that_arrives_during_a_reset_is_kept(tmp_path):
    with VectorEnv(gated(tmp_path / "gate"), wait_num=2, workers=3) as envs:
        envs.reset()
        assert ids_in(envs.step([1, 0, 0])) == [1, 2]
        assert (envs.waiting_id, envs.ready_id) == ([0], [1, 2])
        with pytest.raises(ValueError, match="last step of env 0 has not been returned"):
            envs.step([0], [0])
        (tmp_path / "gate").touch()
        assert envs.get_env_attr("t", 0) == [1]
        assert envs.reset([2])[0][:, 0, 0].tolist() == [2]
        _, rewards, _, _, infos = envs.step(None)
        assert (rewards.tolist(), infos.tolist()) == ([1.25], [{"t": 1, "env_id": 0}])
        with pytest.raises(ValueError, match="no env is stepping"):
            envs.step(None)


@pytest.mark.parametrize("has_arrived", [False, True])
def test_a_reset_drops_the_envs_own_step(tmp_path, has_arrived):
    with VectorEnv(gated(tmp_path / "gate"), wait_num=2, workers=3) as envs:
        envs.reset()
        envs.step([0, 0, 0])
        (tmp_path / "gate").touch()
        if has_arrived:
            envs.get_env_attr("t", 0)
            envs.reset(1)
        assert envs.reset(0, seed=9)[1].tolist() == [{"seed": 9, "options": None}]
        assert envs.waiting_id == []


@PLACES
def test_after_an_env_raises_no_old_step_is_given_as_a_new_one(workers):
    with VectorEnv(clocks(3), workers=workers) as envs:
        envs.reset()
        pytest.raises(ZeroDivisionError, envs.step, [0, 7, 0])
        envs.reset(1)
        assert ids_in(envs.step([0], 1)) == [1]
        with pytest.raises(ResetNeeded, match=r"reset\(\[0, 2\]\)"):
            envs.step([0, 0, 0])
        envs.reset([0, 2])
        assert [info["t"] for info in envs.step([0, 0, 0])[-1]] == [1, 2, 1]


def test_when_an_env_raises_the_other_async_envs_go_on(tmp_path):
    with VectorEnv(gated(tmp_path / "gate"), wait_num=1, workers=3) as envs:
        envs.reset()
        pytest.raises(ZeroDivisionError, envs.step, [0, 7], [0, 1])
        assert envs.waiting_id == [0]
        pytest.raises(ResetNeeded, envs.step, [0], [1])
        (tmp_path / "gate").touch()
        assert ids_in(envs.step(None)) == [0]


def test_a_dead_worker_is_replaced_and_keeps_what_was_set():
    ended = []
    options = {"on_failure": "restart", "on_episode_end": ended.append, "record_episodes": True}
    with VectorEnv(clocks(2), workers=2, **options) as envs:
        envs.set_env_attr("gain", 2.0)
        envs.reset()
        envs.step([0, 0])
        _, _, _, truncated, infos = envs.step([8, 0])
        assert truncated.tolist() == [True, False]
        assert infos[0]["episode"]["r"] == ended[0].reward == 2.0
        assert "episode" not in infos[1]
        envs.reset(0)
        assert envs.step([0, 0])[1].tolist() == [2.0, 6.0]


def test_bad_calls_are_refused_and_change_nothing(tmp_path):
    with VectorEnv(clocks(2, length=1, log=tmp_path / "log")) as envs:
        pytest.raises(ResetNeeded, envs.step, [0, 0])
        envs.reset()
        for error, message, arguments in [
            (ValueError, "one action for each", ([0],)),
            (ValueError, "repeats env 1", ([0, 0], [1, 1])),
            (ValueError, "no env is chosen", ([], [])),
            (ValueError, "needs wait_num", (None,)),
            (IndexError, "there is no env 2", ([0], 2)),
        ]:
            with pytest.raises(error, match=message):
                envs.step(*arguments)
        pytest.raises(ValueError, envs.seed, [1])
        pytest.raises(ValueError, envs.reset, seed=-1)
        envs.step([0, 0])
        pytest.raises(ResetNeeded, envs.step, [0, 0])
    envs.close()
    assert envs.is_closed
    assert len(logged(tmp_path / "log", "step")) == len(logged(tmp_path / "log", "close")) == 2
    pytest.raises(ClosedEnvironmentError, envs.step, [0, 0])
    pytest.raises(ClosedEnvironmentError, envs.reset)


@pytest.mark.parametrize(
    ("make", "keywords", "error", "message"),
    [
        (Clock, {"wait_num": 3}, ValueError, "at most 2"),
        (Clock, {"wait_num": 0}, ValueError, "wait_num=0"),
        (Clock, {"timeout": -1}, ValueError, "timeout=-1"),
        (lambda: gym.make("Blackjack-v1"), {}, TypeError, "no Tuple observations"),
        (lambda: gym.make_vec("CartPole-v1", 1), {}, ValueError, "one factory for each env"),
        (rps.parallel_env, {}, TypeError, "one env from each"),
        (lambda: PettingZooEnv(tictactoe.env()), {}, TypeError, "PettingZooEnv gives"),
    ],
)
def test_what_cannot_work_is_refused(make, keywords, error, message):
    with pytest.raises(error, match=message):
        VectorEnv([make] * 2, **keywords)


class Masked(gym.Env):
    observation_space = spaces.Dict(obs=BOX)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {"obs": BOX.sample(), "mask": [True, False]}, {}


@PLACES
def test_a_mask_that_the_space_lacks_is_not_dropped(workers):
    with VectorEnv([Masked] * 2, workers=workers) as envs:
        with pytest.raises(ValueError, match=r"observation\['mask'\] is not in observation_space"):
            envs.reset()
        pytest.raises(ResetNeeded, envs.step, [0, 0])
