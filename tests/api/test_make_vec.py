"""fastenv.make_vec, against gymnasium.make_vec."""

import inspect
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec, VectorizeMode
from gymnasium.wrappers import ClipReward, TimeAwareObservation, TransformReward

import fastenv
from compare import assert_same
from placements import IN_WORKERS, in_main_and_workers
from scripted import Tally

# Their order matters.
WRAPPERS = [partial(TransformReward, func=np.negative), partial(ClipReward, max_reward=4.0)]


def rollout(envs):
    with closing(envs):
        envs.action_space.seed(0)
        return [envs.reset(seed=1)] + [envs.step(envs.action_space.sample()) for _ in range(12)]


def test_the_signature_is_gymnasiums():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert parameters(fastenv.make_vec) == parameters(gym.make_vec)


@in_main_and_workers
def test_keywords_and_wrappers_reach_each_env(where):
    keywords = {"num_envs": 3, "wrappers": WRAPPERS, "g": 3.0, "max_episode_steps": 5}
    mode = {"autoreset_mode": "SameStep"}
    envs = fastenv.make_vec("Pendulum-v1", vector_kwargs=mode | where, **keywords)
    reference = gym.make_vec(
        "Pendulum-v1", vectorization_mode="sync", vector_kwargs=mode, **keywords
    )
    assert_same(rollout(envs), rollout(reference))


def test_the_defaults_give_one_env_in_a_worker():
    envs = fastenv.make_vec("CartPole-v1")
    assert type(envs) is fastenv.VectorEnv
    assert len(envs.worker_pids) == 1
    assert_same(rollout(envs), rollout(gym.make_vec("CartPole-v1", vectorization_mode="sync")))


@pytest.mark.parametrize(
    ("mode", "workers"),
    [("sync", 0), (VectorizeMode.SYNC, 0), ("async", 3), (VectorizeMode.ASYNC, 3)],
)
def test_the_mode_sets_the_workers(mode, workers):
    with fastenv.make_vec("CartPole-v1", 3, mode, {"context": "fork"}) as envs:
        assert len(envs.worker_pids) == workers
        assert hasattr(envs, "envs") == (workers == 0)


def test_the_spec_is_gymnasiums():
    arguments = ("Pendulum-v1", 2, "sync", {"copy": False}, WRAPPERS)
    with fastenv.make_vec(*arguments, g=3.0) as envs:
        assert envs.spec == gym.make_vec(*arguments, g=3.0).spec
        assert repr(envs) == "VectorEnv(Pendulum-v1, num_envs=2)"
    assert gym.spec("Pendulum-v1").kwargs == {}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (fastenv.make_vec, fastenv.make_vec),
        (gym.make_vec, fastenv.make_vec),
        (fastenv.make_vec, gym.make_vec),
    ],
    ids=["own", "from-gymnasium", "to-gymnasium"],
)
def test_a_batch_is_made_again_from_its_spec(first, second):
    envs = first("Pendulum-v1", 3, "sync", {"autoreset_mode": "SameStep"}, WRAPPERS, g=3.0)
    assert_same(rollout(second(envs.spec)), rollout(envs))


def test_the_spec_of_an_envs_own_vector_implementation_makes_it_again():
    own = gym.make_vec("CartPole-v1", 3, max_episode_steps=7)
    assert_same(rollout(fastenv.make_vec(own.spec)), rollout(own))


def test_a_spec_keeps_the_options():
    with fastenv.make_vec("CartPole-v1", 3, vector_kwargs=IN_WORKERS) as envs:
        spec = envs.spec
    with fastenv.make_vec(spec) as envs:
        assert (envs.num_envs, len(envs.worker_pids)) == (3, 2)


@in_main_and_workers
def test_the_spec_of_a_wrapped_env(where):
    spec = TimeAwareObservation(gym.make("CartPole-v1", max_episode_steps=4)).spec
    envs = fastenv.make_vec(spec, 3, vector_kwargs=where)
    assert_same(rollout(envs), rollout(gym.make_vec(spec, 3, "sync")))


@pytest.mark.parametrize("env_id", ["Tally-v0", "scripted:Tally-v0"])
def test_an_id_registered_in_the_main_process(env_id, monkeypatch):
    spec = EnvSpec("Tally-v0", Tally, kwargs={"name": 4}, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    envs = fastenv.make_vec(env_id, 2, length=2)
    assert_same(rollout(envs), rollout(gym.make_vec(env_id, 2, "sync", length=2)))


@pytest.mark.parametrize(
    ("arguments", "error_type", "pattern"),
    [
        (("Missing-v0",), gym.error.NameNotFound, "Missing"),
        ((Tally,), TypeError, "EnvSpec"),
        (("CartPole-v1", 0), ValueError, "num_envs=0"),
        (("CartPole-v1", 2.0), ValueError, r"num_envs=2\.0"),
        (("CartPole-v1", None), ValueError, "num_envs=None"),
        (("CartPole-v1", 2, "threads"), ValueError, "threads.*sync"),
        (("CartPole-v1", 2, "sync", {"workers": 2}), ValueError, "only one"),
    ],
)
def test_bad_arguments(arguments, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        fastenv.make_vec(*arguments)
