"""`fastenv.adapt`, and the adaptation that a batch does by itself."""

import copy
import pickle
import random
import subprocess
import sys
from functools import partial
from types import MappingProxyType

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import TimeLimit
from numpy.testing import assert_array_equal, assert_equal
from stable_baselines3.common.vec_env import DummyVecEnv

import fastenv
from fastenv._adapters.adapt import as_gymnasium_env
from fastenv._adapters.conventions import read_reset, read_step
from odd_envs import (
    BARE_SPACES,
    Bare,
    CarlaProtocol,
    OldStyle,
    OsimProtocol,
    Seedless,
    private_bare,
)

BOX = spaces.Box(0, 1, (2,))
BOX_AND_DICT = spaces.Tuple([BOX, spaces.Dict(fuel=spaces.Discrete(9))])
POINT = np.array([0.5, 7.0])  # Out of bounds and of another dtype, as real observations can be.


class Anything(gym.Space):
    def contains(self, value):
        return True


def global_state():
    return random.getstate(), np.random.get_state()


# Results


@pytest.mark.parametrize(
    ("result", "flags"),
    [
        ((0, 1, False, {}), (False, False)),
        ((0, 1, True, {}), (True, False)),
        ([0, 1, 1, None], (True, False)),
        ((0, 1, [False], {}), (False, False)),
        ((0, 1, True, {"TimeLimit.truncated": True}), (False, True)),
        ((0, 1, True, {"TimeLimit.truncated": False}), (True, False)),
        ((0, 1, False, {"TimeLimit.truncated": True}), (False, False)),
        ([0, 1, np.True_, np.True_, MappingProxyType({})], (True, True)),
    ],
)
def test_step_results_give_two_flags_and_a_dict(result, flags):
    *head, info = read_step(result)
    assert head == [0, 1, *flags]
    assert type(info) is dict


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "returned None"),
        ((0, 1, False), "terminated, truncated, info"),
        ((0, 1, False, False), "the info False"),
        ((0, 1, [False, False], {}), "return one bool"),
        ((0, 1, {"__all__": False}, {}), "return one bool"),
    ],
)
def test_bad_step_results_are_named(result, message):
    with pytest.raises(TypeError, match=message):
        read_step(result)


@pytest.mark.parametrize(
    ("observation", "space"),
    [
        (POINT, BOX),
        ((0.5, 0.25), BOX),
        ((3, 4), spaces.Tuple([spaces.Discrete(9)] * 2)),
        ((POINT, {"fuel": 3}), BOX_AND_DICT),
        ([{"fuel": 1}, {"fuel": 2}], spaces.Tuple([BOX_AND_DICT[1]] * 2)),
        (({"fuel": 1}, {"fuel": 2}), spaces.Sequence(BOX_AND_DICT[1])),
        ("go left", spaces.Text(9, charset="go left")),
    ],
)
def test_the_space_tells_a_bare_observation_from_a_pair(observation, space):
    for result, expected_info in [
        (observation, {}),
        ((observation, {"fuel": 3}), {"fuel": 3}),
        ([observation, None], {}),
    ]:
        found, info = read_reset(result, space)
        assert found is observation
        assert info == expected_info


@pytest.mark.parametrize(
    ("result", "space"), [(("a", {"b": 1}), Anything()), ([{"seat": 0}, {"seat": 1}], BOX)]
)
def test_an_ambiguous_reset_names_the_argument_that_settles_it(result, space):
    env = OldStyle()
    env.reset = lambda: result
    make = partial(fastenv.adapt, env, observation_space=space)
    with pytest.raises(TypeError, match="reset_returns_info="):
        make().reset()
    assert make(reset_returns_info=True).reset() == tuple(result)
    assert make(reset_returns_info=False).reset() == (result, {})


def test_bad_reset_results_are_named():
    with pytest.raises(TypeError, match="returned None"):
        read_reset(None, BOX)
    with pytest.raises(TypeError, match="the info 'ready'"):
        read_reset((POINT, "ready"), BOX)
    with pytest.raises(TypeError, match="leave out reset_returns_info"):
        read_reset(POINT, BOX, returns_info=True)


# Seeds and options


class Swallowing(OldStyle):
    def reset(self, **ignored):
        return super().reset()


class Forwarding:
    def __init__(self, env):
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, **keywords):
        return self.env.reset(**keywords)

    def step(self, action):
        return self.env.step(action)


class Blocking(gym.Wrapper):
    def reset(self):
        return self.env.reset()


class Demanding(Seedless):
    def reset(self, seed, options):
        gym.Env.reset(self, seed=seed)
        return super().reset()


class WithRandomState(OldStyle):
    seed, gain = 5, 1.0

    def __init__(self):
        self.generator = self.np_random = np.random.RandomState()


@pytest.mark.parametrize(
    "make",
    [
        OldStyle,
        Seedless,
        Swallowing,
        Demanding,
        WithRandomState,
        lambda: Forwarding(OldStyle()),
        lambda: Forwarding(gym.make("CartPole-v1")),
        lambda: Blocking(gym.make("CartPole-v1")),
        lambda: TimeLimit(Seedless(), 5),
    ],
)
def test_a_seed_reaches_the_env(make):
    def play(seed):
        env = as_gymnasium_env(make())
        return np.array([env.reset(seed=seed)[0], env.step(0)[0], env.reset()[0]])

    assert_array_equal(play(0), play(0))
    assert (play(0) != play(1)).all()
    assert (play(0)[0] != play(0)[2]).all()


def test_a_seed_with_no_way_in_is_warned_of_once():
    env = fastenv.adapt(Bare(), **BARE_SPACES)
    env.reset()
    with pytest.warns(RuntimeWarning, match="seed cannot reach Bare.*own_global_rng=True"):
        env.reset(seed=0)
    env.reset(seed=1)


def test_options_arrive_or_are_refused():
    class WithOptions(OldStyle):
        def reset(self, options=None):
            return super().reset(), {"got": options}

    assert fastenv.adapt(WithOptions()).reset(options={"a": 1})[1] == {"got": {"a": 1}}
    fastenv.adapt(OldStyle()).reset(options={})
    with pytest.raises(TypeError, match="takes no options"):
        fastenv.adapt(OldStyle()).reset(options={"a": 1})


def test_a_type_error_inside_reset_is_the_envs_own():
    calls = []

    class Broken(OldStyle):
        def reset(self, seed=None):
            calls.append(seed)
            raise TypeError("helper() got an unexpected keyword argument 'seed'")

    with pytest.raises(TypeError, match="helper"):
        fastenv.adapt(Broken()).reset(seed=3)
    assert calls == [3]


# The rest of the protocol


def test_the_result_passes_gymnasiums_checker():
    with pytest.warns(UserWarning, match="`seed` function"):  # The env's own stays reachable.
        check_env(fastenv.adapt(OldStyle()), skip_render_check=True)


def test_gymnasium_can_make_an_adapted_env():
    spec = gym.envs.registration.EnvSpec(
        "Old-v0", lambda: fastenv.adapt(OldStyle()), max_episode_steps=1
    )
    env = gym.make(spec)
    env.reset(seed=0)
    assert env.step(0)[2:4] == (False, True)
    assert env.spec.id == "Old-v0"


def test_attributes_are_reached_through_wrappers_on_both_sides():
    inner = OldStyle()
    inner._hidden = 3
    env = TimeLimit(fastenv.adapt(Forwarding(inner)), 5)
    assert env.get_wrapper_attr("_hidden") == 3
    assert env.has_wrapper_attr("gain")
    assert not env.has_wrapper_attr("loss")
    with pytest.raises(AttributeError, match="loss"):
        env.get_wrapper_attr("loss")
    assert not env.set_wrapper_attr("loss", 1, force=False)
    assert env.set_wrapper_attr("gain", 4.0)
    env.reset()
    assert env.step(0)[1] == inner.gain == 4.0
    env.get_wrapper_attr("seed")(8)
    assert_array_equal(env.reset()[0], np.random.RandomState(8).rand(2))


def test_render_close_metadata_and_reward_space():
    inner = OldStyle()
    inner.reward_space = BOX
    env = fastenv.adapt(inner, render_mode="rgb_array")
    assert env.adapted is inner
    assert env.render_mode == "rgb_array"
    assert env.render().shape == (2, 2, 3)
    assert (env.metadata["render_modes"], env.metadata["render_fps"]) == (["rgb_array"], 7)
    assert TimeLimit(env, 1).get_wrapper_attr("reward_space") == BOX
    env.close()
    assert inner.closes == 1

    modern = fastenv.adapt(gym.make("FrozenLake-v1", render_mode="ansi"))
    modern.reset(seed=0)
    assert modern.render_mode == "ansi"
    assert "FHFH" in modern.render()
    with pytest.raises(ValueError, match="constructor"):
        fastenv.adapt(gym.make("FrozenLake-v1"), render_mode="ansi")

    inner.render = lambda **keywords: keywords
    assert fastenv.adapt(inner, render_mode="ansi").render() == {"mode": "ansi"}

    private_bare().close()
    with pytest.raises(NotImplementedError, match="Bare has no render"):
        private_bare().render()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_on_as_the_original_does(duplicate):
    env = private_bare()
    env.reset(seed=0)
    twin = duplicate(env)
    assert [env.step(1) for _ in range(3)] == [twin.step(1) for _ in range(3)]


# Private generators


def test_private_generators_give_the_streams_of_the_global_ones():
    random.seed(5)
    np.random.seed(5)
    plain = Bare()
    expected = [plain.reset(), plain.step(0)[0], plain.draw(), plain.reset()]

    env, other = private_bare(), private_bare()
    found = []
    for call in (
        lambda: env.reset(seed=5)[0],
        lambda: env.step(0)[0],
        env.get_wrapper_attr("draw"),
        lambda: env.reset()[0],
    ):
        other.reset(seed=6)
        plain.draw()
        before = global_state()
        found.append(call())
        assert_equal(global_state(), before)
    assert found == expected


def test_the_processs_generators_come_back_after_an_error():
    class Reseeding(Bare):
        def reset(self):
            random.seed(1)
            np.random.seed(1)
            raise KeyboardInterrupt

    before = global_state()
    with pytest.raises(KeyboardInterrupt):
        fastenv.adapt(Reseeding(), own_global_rng=True, **BARE_SPACES).reset()
    assert_equal(global_state(), before)


def test_unseeded_private_generators_differ():
    assert private_bare().reset() != private_bare().reset()


def test_private_generators_make_placement_irrelevant():
    def play(workers):
        with fastenv.VectorEnv([private_bare] * 4, workers=workers) as envs:
            return [envs.reset(seed=3)[0]] + [envs.step([1] * 4)[0] for _ in range(12)]

    in_main = play(0)
    for workers in (1, 3):
        assert_array_equal(play(workers), in_main)


# Detection and refusals


def test_a_well_behaved_env_is_left_alone():
    env = gym.make("CartPole-v1")
    inner = env.env
    assert as_gymnasium_env(env) is env
    assert env.env is inner
    assert not env.get_wrapper_attr("has_reset")


def test_a_wrapper_that_already_converts_its_env_is_left_alone():
    class Converting(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset()

    inner = Seedless()
    assert as_gymnasium_env(Converting(inner)).env is inner


class Async(OldStyle):
    async def step(self, action):
        return OldStyle.step(self, action)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: None, "the factory returned None, which is not an env"),
        (lambda: "CartPole-v1", "returned 'CartPole-v1', which is not an env.*gymnasium.make"),
        (lambda: OldStyle, r"the class OldStyle, which is not an env.*OldStyle\(\)"),
        (lambda: DummyVecEnv([lambda: gym.make("CartPole-v1")]), "a batch of them"),
        (Bare, r"adapt\(env, observation_space=\.\.\.\)"),
        (lambda: CarlaProtocol({"port": 1}), r"observation_space=.*env\.state_space"),
        (OsimProtocol, "'stage'.*reset_kwargs="),
    ],
)
def test_what_cannot_run_is_refused_with_the_fix(make, message):
    with pytest.raises(TypeError, match=message):
        fastenv.VectorEnv([make], workers=0)


def test_a_coroutine_from_a_plain_method_is_waited_for():
    env = OldStyle()
    env.reset()
    env.step = lambda action: Async.step(env, action)
    assert fastenv.adapt(env).step(1)[1:] == (1.0, True, False, {})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"observation_space": (2,)}, "observation_space= is not valid"),
        ({"action_space": 2}, "action_space= is not valid"),
        ({"reset_kwargs": ["level"]}, "reset_kwargs=.* give a dict"),
        ({"step_kwargs": {"level": 1}}, r"step\(\) cannot be called.*'level'"),
        ({"own_global_rng": 7}, "give True or False"),
        ({"reset_returns_info": "no"}, "give True or False"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(TypeError, match=message):
        fastenv.adapt(OldStyle(), **keywords)


def test_one_object_from_two_factories_is_refused():
    env = OldStyle()
    with pytest.raises(ValueError, match="same object"):
        fastenv.VectorEnv([lambda: env] * 2, workers=0)


def test_gym_is_not_imported_for_other_envs(tmp_path):
    (tmp_path / "gym.py").write_text("raise SystemExit('gym was imported')")
    script = (
        "import fastenv, gymnasium\n"
        "print(fastenv.adapt(gymnasium.make('FrozenLake-v1')).reset(seed=0)[0])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"0\n"
