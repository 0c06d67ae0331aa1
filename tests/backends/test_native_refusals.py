"""What a native kernel cannot honour is refused by name."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import fastenv
from compare import assert_same


class HeavyPole(CartPoleEnv):
    pass


def native(env_id="CartPole-v1", options=None, **keywords):
    return fastenv.make_vec(env_id, 3, "native", options, **keywords)


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"env_id": "FrozenLake-v1"}, "FrozenLake-v1 has no native kernel"),
        ({"env_id": "phys2d/CartPole-v1"}, "phys2d/CartPole-v1 has no native kernel"),
        ({"wrappers": [gym.wrappers.FlattenObservation]}, "wrapper FlattenObservation"),
        ({"render_mode": "rgb_array"}, "render_mode='rgb_array'"),
        ({"g": 3}, "keyword g=3 of CartPole-v1"),
        ({"env_id": "Pendulum-v1", "g": np.nan}, "g=nan"),
        ({"sutton_barto_reward": "no"}, "sutton_barto_reward='no'"),
        ({"max_episode_steps": 0}, "max_episode_steps=0"),
        ({"options": {"workers": 2}}, "workers=2"),
        ({"options": {"context": "fork"}}, "start_method='fork'"),
        ({"options": {"transform_obs": abs}}, "transform_obs"),
        ({"options": {"transform_reward": abs}}, "transform_reward"),
        ({"options": {"on_failure": "restart"}}, "on_failure='restart'"),
        ({"options": {"env_timeout": 1}}, "env_timeout"),
        ({"options": {"recycle_after_episodes": 1}}, "recycle_after_episodes"),
        ({"options": {"observation_mode": (gym.spaces.Discrete(2),) * 2}}, "observation_mode"),
    ],
)
def test_at_creation(keywords, named):
    with pytest.raises(ValueError, match=named):
        native(**keywords)


def test_an_id_counts_by_its_entry_point(monkeypatch):
    spec = gym.spec("CartPole-v1")
    monkeypatch.setitem(gym.registry, spec.id, dataclasses.replace(spec, entry_point=HeavyPole))
    with pytest.raises(ValueError, match=r"CartPole-v1 has no native kernel.*HeavyPole"):
        native()
    with native(dataclasses.replace(spec, id="Mine-v0", entry_point=CartPoleEnv)) as envs:
        assert envs.reset()[0].shape == (3, 4)


def test_the_wrappers_of_a_spec():
    spec = gym.wrappers.ClipAction(gym.make("Pendulum-v1")).spec
    with pytest.raises(ValueError, match="wrapper ClipAction"):
        native(spec)


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("FASTENV_INSTRUCTION_SET", "mmx")
    with pytest.raises(ValueError, match=r"FASTENV_INSTRUCTION_SET='mmx'.*portable"):
        native()


@pytest.mark.parametrize(
    ("env_id", "actions", "error", "named"),
    [
        ("CartPole-v1", np.array([0, 1, 2]), ValueError, "env 2 is 2; .* from 0 to 1"),
        ("Acrobot-v1", [0, -1, 2], ValueError, "env 1 is -1; .* from 0 to 2"),
        ("MountainCar-v0", np.array([0, 2**32, 1]), ValueError, "env 1 is 4294967296"),
        ("MountainCar-v0", np.uint64([0, 2**63, 1]), ValueError, "env 1"),
        ("CartPole-v1", np.zeros(3), TypeError, "dtype float64.*integers"),
        ("CartPole-v1", np.zeros(3, bool), TypeError, "dtype bool"),
        ("CartPole-v1", [0, None, 1], TypeError, "dtype object"),
        ("CartPole-v1", np.zeros(4, int), ValueError, "4 entries"),
        ("Pendulum-v1", np.zeros(3), ValueError, r"needs shape \(1,\)"),
        ("Pendulum-v1", np.zeros((3, 1), complex), TypeError, "dtype complex128"),
        ("Pendulum-v1", np.float32([[0], [0], [np.nan]]), ValueError, "env 2 is nan"),
        ("MountainCarContinuous-v0", [[0], [-np.inf], [0]], ValueError, "env 1 is -inf"),
    ],
)
def test_a_bad_action_steps_no_env(env_id, actions, error, named):
    with native(env_id) as envs:
        good = np.ones_like(envs.action_space.sample())
        envs.reset(seed=0)
        expected = envs.step(good)
        envs.reset(seed=0)
        with pytest.raises(error, match=named):
            envs.step(actions)
        assert envs.total_steps == 3
        assert_same(envs.step(good), expected)


@pytest.mark.parametrize(
    ("misuse", "error", "named"),
    [
        (lambda envs: envs.reset(options={"low": -1}), ValueError, "reset options {'low': -1}"),
        (lambda envs: envs.render(), ValueError, "cannot render"),
        (lambda envs: envs.get_attr("gravity"), AttributeError, "'gravity'"),
        (lambda envs: envs.set_attr("gravity", 1), AttributeError, "'gravity'"),
        (lambda envs: envs.set_attr("state", np.zeros(3)), ValueError, "give 4 numbers"),
        (lambda envs: envs.set_attr("state", np.full(4, np.nan)), ValueError, "give 4 numbers"),
        (lambda envs: envs.set_attr("np_random", 3), ValueError, "PCG64"),
    ],
)
def test_calls(misuse, error, named):
    with native() as envs:
        expected = envs.reset(seed=0)
        with pytest.raises(error, match=named):
            misuse(envs)
        assert_same(envs.reset(seed=0), expected)


def test_stepping_out_of_turn():
    actions = np.zeros(3, int)
    with native(options={"autoreset_mode": "Disabled"}, max_episode_steps=1) as envs:
        with pytest.raises(gym.error.ResetNeeded, match="not been reset"):
            envs.step(actions)
        envs.reset()
        envs.step(actions)
        with pytest.raises(gym.error.ResetNeeded, match="envs 0-2 finished"):
            envs.step(actions)
    with pytest.raises(gym.error.ClosedEnvironmentError):
        envs.step(actions)


@pytest.mark.parametrize(
    ("source", "target", "named"),
    [
        (("MountainCar-v0", "native"), ("MountainCarContinuous-v0", "native"), "of the kernel"),
        (("MountainCar-v0", "sync"), ("MountainCar-v0", "native"), "not of native envs"),
        (("MountainCar-v0", "native"), ("MountainCar-v0", "sync"), "not the saved state"),
    ],
)
def test_a_snapshot_of_other_envs(source, target, named):
    with (
        fastenv.make_vec(source[0], 2, source[1]) as envs,
        fastenv.make_vec(target[0], 2, target[1]) as others,
    ):
        envs.reset(seed=0)
        with pytest.raises(fastenv.SnapshotError, match=named):
            others.restore(envs.snapshot())
