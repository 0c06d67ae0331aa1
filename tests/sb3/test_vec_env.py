"""What is particular to fastenv.sb3.VecEnv, against DummyVecEnv."""

import threading
from collections import OrderedDict
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv

from compare import assert_same
from fastenv.sb3 import VecEnv
from placements import IN_MAIN, in_main_and_slowly_in_workers, in_main_and_workers
from scripted import Script, ScriptedEnv, Tally, Thrifty, fixed, tallies

ACTIONS = np.array([1, 2, 3])


def wrapped_tallies():
    return [lambda name=name: gym.Wrapper(Tally(name)) for name in range(3)]


@in_main_and_workers
def test_attributes_equal_the_references(where):
    factories = tallies(render_mode="rgb_array")
    reference = DummyVecEnv(factories)
    with VecEnv(factories, **where) as envs:
        assert isinstance(envs, vec_env.VecEnv)
        assert envs.unwrapped is envs
        for name in ("num_envs", "observation_space", "action_space", "render_mode", "metadata"):
            assert getattr(envs, name) == getattr(reference, name), name
        assert envs.reset_infos == [{}, {}, {}]
        assert envs.metadata["render_fps"] == 7
        envs.metadata["render_fps"] = 30
        assert envs.get_attr("metadata")[0]["render_fps"] == 7
        assert_same(envs.get_images(), reference.get_images())
        assert_same(envs.render(), reference.render())


def test_start_method_is_the_second_parameter():
    with VecEnv(tallies(), "fork") as envs:
        assert envs.reset().tolist() == [[0, 1, 0], [1, 1, 0], [2, 1, 0]]
        assert envs.worker_pids
    assert not envs.worker_pids


def test_get_images_warns_without_a_render_mode():
    with VecEnv(tallies(), **IN_MAIN) as envs, pytest.warns(UserWarning, match="rgb_array"):
        assert envs.get_images() == [None] * 3


@in_main_and_workers
@pytest.mark.old_releases
def test_a_step_that_ends_episodes(where):
    factories = [
        partial(Tally, length=1),
        partial(Tally, length=1, truncates=True),
        fixed(terminated=True, truncated=True, observation=[0, 1, 1]),
        Tally,
    ]
    with VecEnv(factories, **where) as envs:
        envs.reset()
        before = list(envs.reset_infos)
        observations, rewards, dones, infos = envs.step(np.zeros(4, int))
    last = np.array([0, 1, 1], np.float32)
    assert observations.tolist() == [[0, 2, 0]] * 3 + [[0, 1, 1]]
    assert_same(rewards, np.full(4, 1.5, np.float32))
    assert_same(dones, np.array([True, True, True, False]))
    expected = [
        {"time": 1, "TimeLimit.truncated": False, "terminal_observation": last},
        {"time": 1, "TimeLimit.truncated": True, "terminal_observation": last},
        {"time": 1, "TimeLimit.truncated": False, "terminal_observation": [0, 1, 1]},
        {"time": 1, "TimeLimit.truncated": False},
    ]
    assert_same(infos, expected)
    assert envs.reset_infos == [{"began": 2}] * 3 + [{"began": 1}]
    assert before == [{"began": 1}] * 4


@in_main_and_workers
def test_a_read_only_final_observation_arrives_writable(where):
    space = spaces.Dict(x=spaces.Box(0, 255, (4,), np.uint8))
    observation = OrderedDict(x=np.frombuffer(bytes(4), np.uint8))
    factory = fixed(observation_space=space, observation=observation, length=1)
    with VecEnv([factory] * 3, **where) as envs:
        envs.reset()
        infos = envs.step(ACTIONS)[3]
    assert all(info["terminal_observation"]["x"].flags.writeable for info in infos)


@in_main_and_workers
def test_infos_are_distinct_dicts_even_if_the_envs_share_one(where):
    shared = {}
    with VecEnv([fixed(info=shared)] * 3, **where) as envs:
        envs.reset()
        infos = envs.step(ACTIONS)[3] + envs.step(ACTIONS)[3]
    assert len(set(map(id, infos))) == 6
    assert shared == {}


@in_main_and_workers
def test_an_env_that_reuses_its_values_still_gives_the_last_steps(where):
    with VecEnv([Thrifty] * 3, **where) as envs:
        envs.reset()
        envs.step(ACTIONS)
        infos = envs.step(ACTIONS)[3]
    assert [info["terminal_observation"].tolist() for info in infos] == [[0, 1, 2]] * 3
    assert [info["time"] for info in infos] == [2, 2, 2]
    assert envs.reset_infos == [{"time": 0}] * 3


@in_main_and_workers
@pytest.mark.parametrize("reward", [2, np.int64(2), np.array([2]), np.array([2.0])], ids=repr)
def test_rewards_are_float32_scalars(where, reward):
    with VecEnv([fixed(reward=reward)] * 3, **where) as envs:
        envs.reset()
        assert_same(envs.step(ACTIONS)[1], np.full(3, 2, np.float32))


@in_main_and_workers
def test_seeds_and_options_apply_once_at_the_next_explicit_reset(where):
    with VecEnv(tallies(length=1), **where) as envs:
        envs.reset()
        assert list(envs.seed(np.int64(5))) == [5, 6, 7]
        envs.set_options([{"level": 1}, {}, {"level": 3}])
        envs.step(ACTIONS)
        envs.reset()
        envs.reset()
        resets = envs.get_attr("resets")
    given = [
        {"seed": 5, "options": {"level": 1}},
        {"seed": 6},
        {"seed": 7, "options": {"level": 3}},
    ]
    assert_same(resets, [[{"seed": None}, {}, each, {"seed": None}] for each in given])


@in_main_and_workers
def test_seed_none_draws_the_references_seeds(where):
    def seeds_given(envs):
        with closing(envs):
            np.random.seed(1)
            drawn = list(envs.seed(None))
            envs.reset()
            return drawn, envs.get_attr("resets"), np.random.random()

    assert_same(seeds_given(VecEnv(tallies(), **where)), seeds_given(DummyVecEnv(tallies())))


@in_main_and_workers
def test_get_attr_does_not_call_and_set_attr_stays_outermost(where):
    with VecEnv(wrapped_tallies(), **where) as envs:
        assert [method(10) for method in envs.get_attr("add")] == [10, 11, 12]
        envs.set_attr("name", [7, 8, 9])
        assert envs.get_attr("name") == [[7, 8, 9]] * 3
        assert envs.env_method("add", 0) == [0, 1, 2]
    with VecEnv(wrapped_tallies(), **where) as envs:
        envs.set_wrapper_attr("name", 7, indices=1)
        assert envs.env_method("add", 0) == [0, 7, 2]


def locked():
    env = Tally()
    env.lock = threading.Lock()
    return env


@in_main_and_workers
def test_has_attr_does_not_pickle_the_value(where):
    with VecEnv([locked] * 3, **where) as envs:
        assert envs.has_attr("lock") is True
        assert envs.has_attr("missing") is False
        envs.set_attr("rare", 1, indices=[0, 1])
        assert envs.has_attr("rare") is False


@in_main_and_workers
def test_indices_keep_their_order(where):
    cases = [([2, 0, 1, 0], [2, 0, 1, 0]), (-1, [2]), ([-1, -3], [2, 0]), ([], [])]
    cases += [(np.int64(0), [0]), (np.array([2, 1]), [2, 1]), (range(1, 3), [1, 2])]
    with VecEnv(tallies(), **where) as envs:
        for indices, names in cases:
            assert envs.get_attr("name", indices) == names
            assert envs.env_method("add", 1, second=2, indices=indices) == [n + 3 for n in names]


@in_main_and_workers
def test_env_method_carries_a_large_minibatch(where):
    minibatch = np.random.default_rng(0).random((4096, 128))
    with VecEnv(tallies(), **where) as envs:
        assert_same(envs.env_method("add", minibatch, indices=[0]), [minibatch])


@in_main_and_workers
def test_env_is_wrapped(where):
    factories = [lambda: gym.Wrapper(Monitor(Tally())), Tally, lambda: Monitor(Tally())]
    with VecEnv(factories, **where) as envs:
        assert envs.env_is_wrapped(Monitor) == [True, False, True]
        assert envs.env_is_wrapped(Monitor, [1, 0]) == [False, True]
        assert envs.env_is_wrapped(Tally) == DummyVecEnv(factories).env_is_wrapped(Tally)


@in_main_and_workers
def test_reset_discards_a_pending_step(where):
    with VecEnv(tallies(), **where) as envs:
        envs.reset()
        envs.step_async(ACTIONS)
        assert envs.reset().tolist() == [[0, 2, 0], [1, 2, 0], [2, 2, 0]]
        assert envs.step(ACTIONS)[0].tolist() == [[0, 2, 1], [1, 2, 1], [2, 2, 1]]


@in_main_and_workers
def test_the_ledger(where):
    with VecEnv([partial(Tally, length=length) for length in (1, 3, 9)], **where) as envs:
        envs.reset()
        for _ in range(5):
            envs.step(ACTIONS)
        assert_same(envs.episode_returns, np.array([0.0, 3.0, 7.5]))
        assert_same(envs.episode_lengths, np.array([0, 2, 5]))
        assert_same(envs.episode_counts, np.array([5, 1, 0]))
        assert envs.total_steps == 15
        envs.env_method("reset", indices=2)
        assert envs.episode_lengths.tolist() == [0, 2, 0]


@in_main_and_workers
def test_spaces_that_dummy_vec_env_refuses_batch_as_in_gymnasium(where):
    inner = spaces.Tuple([spaces.Text(5), spaces.Dict(x=spaces.Box(0, 1, (2,)))])
    factories = [partial(ScriptedEnv, Script(spaces.Dict(inner=inner), spaces.Discrete(5)))] * 3
    reference = SyncVectorEnv(factories, autoreset_mode="SameStep")
    with VecEnv(factories, **where) as envs:
        envs.seed(0)
        found = [envs.reset()] + [envs.step(ACTIONS)[0] for _ in range(8)]
    expected = [reference.reset(seed=0)[0]] + [reference.step(ACTIONS)[0] for _ in range(8)]
    for own, other in zip(found, expected, strict=True):
        assert_same(own["inner"][0], other["inner"][0])
        assert_same(own["inner"][1]["x"], other["inner"][1]["x"])


# Under SB3's own tools


def both(where, env_id="CartPole-v1", **keywords):
    """Builds fastenv's batch, then DummyVecEnv."""
    make = partial(make_vec_env, env_id, n_envs=3, seed=4, **keywords)
    return make(vec_env_cls=VecEnv, vec_env_kwargs=where), make()


def rollout(envs, steps=50):
    with closing(envs):
        envs.action_space.seed(0)
        results = [envs.reset()]
        for _ in range(steps):
            results.append(envs.step(np.array([envs.action_space.sample() for _ in range(3)])))
            for info in results[-1][3]:
                if "episode" in info:
                    assert info["episode"].pop("t") >= 0
    assert any(dones.any() for _, _, dones, _ in results[1:])
    return results


def stacked_and_normalised(envs):
    return vec_env.VecNormalize(vec_env.VecFrameStack(vec_env.VecCheckNan(envs), 3))


def transposed_and_stacked(envs):
    return vec_env.VecFrameStack(vec_env.VecTransposeImage(envs), 4)


IMAGE = spaces.Box(0, 255, (64, 64, 3), np.uint8)
PARTS = spaces.Dict(image=IMAGE, speed=spaces.Box(0, 1, (2,)))


class Pictures(ScriptedEnv):
    def __init__(self, space=IMAGE):
        super().__init__(Script(space, spaces.Discrete(2)))


@in_main_and_slowly_in_workers
@pytest.mark.parametrize(
    ("env_id", "wrap"),
    [
        ("CartPole-v1", vec_env.VecNormalize),
        ("CartPole-v1", partial(vec_env.VecFrameStack, n_stack=4)),
        ("CartPole-v1", vec_env.VecMonitor),
        ("CartPole-v1", stacked_and_normalised),
        (Pictures, transposed_and_stacked),
        (partial(Pictures, PARTS), transposed_and_stacked),
        (partial(Pictures, PARTS), partial(vec_env.VecExtractDictObs, key="speed")),
    ],
    ids=["normalise", "stack", "monitor", "several", "images", "dict", "extract"],
)
@pytest.mark.filterwarnings("ignore:The environment is already wrapped with a `Monitor`")
def test_a_wrapped_rollout_equals_the_references(where, env_id, wrap):
    found, expected = (rollout(wrap(envs)) for envs in both(where, env_id))
    assert_same(found, expected)


@in_main_and_workers
def test_monitor_files_are_complete_after_close(where, tmp_path):
    envs = make_vec_env(Tally, 3, monitor_dir=tmp_path, vec_env_cls=VecEnv, vec_env_kwargs=where)
    rollout(envs, steps=7)
    assert load_results(str(tmp_path))[["r", "l"]].to_numpy().tolist() == [[4.5, 3]] * 6


@in_main_and_workers
def test_vec_normalize_is_saved_and_loaded(where, tmp_path):
    envs, _ = both(where)
    normalised = vec_env.VecNormalize(envs)
    rollout(normalised)
    normalised.save(tmp_path / "statistics.pkl")
    loaded = vec_env.VecNormalize.load(tmp_path / "statistics.pkl", both(where)[0])
    assert_same(loaded.obs_rms.mean, normalised.obs_rms.mean)
    rollout(loaded)


@in_main_and_workers
@pytest.mark.slow
def test_vec_video_recorder_writes_the_references_film(where, tmp_path):
    def film(envs, name):
        folder = tmp_path / name
        rollout(vec_env.VecVideoRecorder(envs, str(folder), lambda step: step == 0, 6), steps=9)
        (path,) = folder.glob("*.mp4")
        return path.read_bytes()

    envs, reference = both(where, Tally, env_kwargs={"render_mode": "rgb_array"})
    assert film(envs, "own") == film(reference, "theirs")
