"""Native kernels against Gymnasium's envs, and against the same engine on Python envs."""

import os
import warnings

import gymnasium as gym
import numpy as np
import psutil
import pytest

import fastenv
from compare import assert_same, spoil
from fastenv import _core
from fastenv._backends.placement import usable_cpus

# The states that each env can reach, and a little more.
STATE_BOUNDS = {
    "CartPole-v1": ([-2.5, -4, -0.25, -4], [2.5, 4, 0.25, 4]),
    "Pendulum-v1": ([-90, -8], [90, 8]),
    "Acrobot-v1": ([-np.pi, -np.pi, -4 * np.pi, -9 * np.pi], [np.pi, np.pi, 4 * np.pi, 9 * np.pi]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
}
IDS = list(STATE_BOUNDS)
KEYWORDS = [
    *((env_id, {}) for env_id in IDS),
    ("CartPole-v1", {"sutton_barto_reward": True}),
    ("Pendulum-v1", {"g": 3.7}),
    ("MountainCar-v0", {"goal_velocity": 0.03}),
    ("MountainCarContinuous-v0", {"goal_velocity": 0.03}),
]


def native(env_id, count, keywords=None, **options):
    return fastenv.make_vec(env_id, count, "native", options, **keywords or {})


def assert_close(found, expected):
    """As ``assert_same``, but floats may differ by 1e-6, and episodes in their duration."""
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        for key in expected.keys() - {"t"}:
            assert_close(found[key], expected[key])
    elif isinstance(expected, (list, tuple)) or getattr(expected, "dtype", None) == np.dtype("O"):
        for own, other in zip(found, expected, strict=True):
            if own is not None or other is not None:
                assert_close(own, other)
    elif isinstance(expected, (np.ndarray, float)) and np.asarray(expected).dtype.kind == "f":
        found, expected = np.asarray(found), np.asarray(expected)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert np.abs(found - expected).max() <= 1e-6
    else:
        assert_same(found, expected)


def draw_actions(space, count, rng):
    if isinstance(space, gym.spaces.Discrete):
        return rng.integers(space.n, size=count)
    return rng.uniform(1.5 * space.low, 1.5 * space.high, (count, 1)).astype(np.float32)


def rollout(envs, steps, seed=0):
    rng = np.random.default_rng(seed)
    space = envs.single_action_space
    return [envs.step(draw_actions(space, envs.num_envs, rng)) for _ in range(steps)]


@pytest.mark.parametrize(("env_id", "keywords"), KEYWORDS)
def test_every_path_steps_as_gymnasium_does_from_the_same_state(env_id, keywords, monkeypatch):
    count, rng = 1501, np.random.default_rng(0)
    env = gym.make(env_id, **keywords).unwrapped
    low, high = STATE_BOUNDS[env_id]
    states = rng.uniform(low, high, (count, len(low)))
    states[:100] = np.where(rng.random((100, len(low))) < 0.5, low, high)
    if "Continuous" in env_id:
        states = states.astype(np.float32)
    actions = draw_actions(env.action_space, count, rng)
    expected = []
    for state, action in zip(states, actions, strict=True):
        env.state, env.steps_beyond_terminated = state.copy(), None
        expected.append(env.step(action)[:4])
    observations, rewards, terminated, truncated = map(np.array, zip(*expected, strict=True))
    assert terminated.any() == (env_id != "Pendulum-v1")

    found = {}
    for name in _core.instruction_sets():
        monkeypatch.setenv("FASTENV_INSTRUCTION_SET", name)
        with native(env_id, count, keywords) as envs:
            envs.reset(seed=0)
            envs.set_attr("state", list(states))
            found[name] = [envs.step(actions), rollout(envs, 30), np.array(envs.get_attr("state"))]
        assert_close(found[name][0], (observations, rewards, terminated, truncated, {}))
    for own in found.values():
        assert_same(own, found["portable"])


@pytest.mark.parametrize("env_id", IDS)
def test_a_seed_gives_gymnasiums_start_states_exactly(env_id):
    seeds = [0, 1, 2**32, 2**200 + 5]
    with native(env_id, 4, max_episode_steps=1) as envs:
        envs.reset(seed=seeds)
        peers = [gym.make(env_id).unwrapped for _ in seeds]
        for episode in range(20):
            for peer, seed, state in zip(peers, seeds, envs.get_attr("state"), strict=True):
                peer.reset(seed=None if episode else seed)
                assert state.tolist() == peer.state.tolist()
            rollout(envs, 2) if episode % 3 else envs.reset()
        assert envs.np_random_seed == tuple(seeds)


def test_unseeded_envs_differ_and_generators_can_be_carried_over():
    with native("CartPole-v1", 8) as envs, native("CartPole-v1", 8) as others:
        assert len(np.unique([envs.reset()[0], others.reset()[0]])) > 60
        others.set_attr("np_random", envs.np_random)
        assert_same(others.reset(), envs.reset())
        assert_same(others.reset(seed=envs.np_random_seed), envs.reset(seed=envs.np_random_seed))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("env_id", IDS)
def test_rollouts_match_sync_vector_env(env_id, mode):
    peer = gym.make_vec(env_id, 3, "sync", {"autoreset_mode": mode}, max_episode_steps=25)
    with native(env_id, 3, {"max_episode_steps": 25}, autoreset_mode=mode) as envs:
        assert envs.observation_space == peer.observation_space
        assert envs.action_space == peer.action_space
        assert_close(envs.reset(seed=5), peer.reset(seed=5))
        assert_close(rollout(envs, 80), rollout(peer, 80))


@pytest.mark.parametrize(
    ("keywords", "options", "length"),
    [
        ({}, {}, 200),
        ({}, {"max_episode_steps": 300}, 200),
        ({"max_episode_steps": 250}, {}, 250),
        ({"max_episode_steps": -1}, {"max_episode_steps": 300}, 300),
    ],
)
def test_the_shorter_time_limit_holds(keywords, options, length):
    with native("Pendulum-v1", 2, keywords, **options) as envs:
        envs.reset(seed=0)
        assert [step[3].all() for step in rollout(envs, length)].index(True) == length - 1


def schedule(env_id, episode):
    return {"seed": 100 * env_id + episode} if episode % 2 else None


def eventful_run(vectorization_mode, **options):
    seen, rng = [], np.random.default_rng(0)
    options |= {
        "on_episode_end": lambda end: seen.append(
            (end.env_id, end.number, end.reward, end.length, end.terminated, end.truncated)
        ),
        "record_episodes": True,
        "max_episode_steps": 18,
    }
    with fastenv.make_vec("CartPole-v1", 70, vectorization_mode, options) as envs:
        seen.append(envs.reset(seed=3))
        for step in range(70):
            must_reset = options["autoreset_mode"] == "Disabled" and "skip_finished" not in options
            if step % 23 == 22 or (must_reset and envs.finished.any()):
                mask = envs.finished | (rng.random(70) < 0.05)
                seen.append(envs.reset(options={"reset_mask": mask}))
            if step == 20:
                snapshot = envs.snapshot()
            if step == 40:
                seen.append(envs.restore(snapshot))
            if step == 50:
                seen.append(envs.restore(envs.snapshot([4]), indices=[0, 69]))
            actions = rng.integers(2, size=70)
            actions[envs.finished] = -1  # Ignored.
            envs.step_async(actions.tolist() if step % 2 else actions)
            seen.append(envs.step_wait())
            seen.append((envs.episode_returns, envs.episode_lengths, envs.episode_counts))
            seen.append((envs.finished, envs.total_steps))
    return seen


@pytest.mark.parametrize("scheduled", [{}, {"reset_schedule": schedule}], ids=["", "scheduled"])
@pytest.mark.parametrize(
    "options",
    [
        {"autoreset_mode": "NextStep"},
        {"autoreset_mode": "SameStep"},
        {"autoreset_mode": "Disabled"},
        {"autoreset_mode": "Disabled", "skip_finished": True},
    ],
    ids=["next", "same", "disabled", "skipping"],
)
def test_the_engine_treats_a_kernel_as_it_does_python_envs(options, scheduled):
    options = options | scheduled
    assert_close(eventful_run("native", **options), eventful_run("sync", **options))


@pytest.mark.parametrize("env_id", IDS)
def test_a_saved_snapshot_continues_exactly_in_another_batch(env_id, tmp_path):
    with (
        native(env_id, 5, max_episode_steps=9) as envs,
        native(env_id, 5, max_episode_steps=9) as other,
    ):
        envs.reset()
        last = rollout(envs, 13)[-1]
        envs.snapshot().save(tmp_path / "saved")
        assert_same(other.restore(tmp_path / "saved"), last[0])
        assert_same(rollout(other, 30), rollout(envs, 30))


def test_large_results_belong_to_the_user():
    with native("CartPole-v1", 2100) as envs, native("CartPole-v1", 2100) as other:
        envs.reset(seed=0)
        other.reset(seed=0)
        for step, kept in enumerate([rollout(envs, 1, seed) for seed in range(15)]):
            fresh = rollout(other, 1, step)
            assert_same(kept, fresh)
            spoil(fresh)


@pytest.mark.parametrize(
    ("env_id", "dtype"), [("Acrobot-v1", "i1"), ("Acrobot-v1", ">u4"), ("Pendulum-v1", "f8")]
)
def test_actions_may_have_any_fitting_dtype_and_stride(env_id, dtype):
    with native(env_id, 4) as envs:
        actions = np.array([0, 2, 1, 0], envs.action_space.dtype).reshape(envs.action_space.shape)
        envs.reset(seed=0)
        expected = envs.step(actions)
        envs.reset(seed=0)
        assert_same(envs.step(actions.astype(dtype).repeat(2, axis=0)[::2]), expected)


def test_threads_change_nothing_survive_a_fork_and_end_with_the_batch():
    def thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    with native("Acrobot-v1", 2049, max_concurrency=1) as alone:
        before = thread_ids()
        alone.reset(seed=0)
        expected = rollout(alone, 3), rollout(alone, 3)
        assert thread_ids() <= before
    with native("Acrobot-v1", 2049) as envs:
        envs.reset(seed=0)
        assert_same(rollout(envs, 3), expected[0])
        assert len(thread_ids() - before) == min(usable_cpus(), 2) - 1
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multi-threaded.*", DeprecationWarning)
            child = os.fork()
        if child == 0:
            status = 1
            try:
                assert_same(rollout(envs, 3), expected[1])
                envs.close()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert_same(rollout(envs, 3), expected[1])
    assert thread_ids() <= before


def test_gymnasiums_vector_wrappers_and_calls_work():
    def wrapped(envs):
        envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
        return gym.wrappers.vector.NormalizeReward(gym.wrappers.vector.ClipAction(envs))

    peer = wrapped(gym.make_vec("Pendulum-v1", 2, "sync", max_episode_steps=5))
    with native("Pendulum-v1", 2, {"max_episode_steps": 5}) as envs:
        own = wrapped(envs)
        assert_close(own.reset(seed=0), peer.reset(seed=0))
        for _ in range(12):
            actions = np.float32([[3], [-0.5]])
            assert_close(own.step(actions), peer.step(actions))
        for name in ("spec", "render_mode", "action_space"):
            assert envs.get_attr(name) == peer.unwrapped.get_attr(name)
        with fastenv.make_vec(envs.spec) as again:
            assert_same(again.reset(seed=0), envs.reset(seed=0))
            assert again.spec.kwargs["vectorization_mode"] == "native"


@pytest.mark.parametrize("mode", ["native", "sync", "async", None])
def test_the_sb3_class_matches_monitored_dummy_vec_env(mode):
    from stable_baselines3.common.env_util import make_vec_env

    from fastenv import sb3

    peer = make_vec_env("CartPole-v1", 3, env_kwargs={"max_episode_steps": 15})
    options = {"record_episodes": True} | ({"start_method": "fork"} if mode != "native" else {})
    rng = np.random.default_rng(0)
    with sb3.make_vec("CartPole-v1", 3, mode, options, max_episode_steps=15) as envs:
        assert len(envs.worker_pids) == {"async": 3, None: min(usable_cpus(), 3)}.get(mode, 0)
        assert envs.seed(4) == peer.seed(4)
        assert_close(envs.reset(), peer.reset())
        for _ in range(50):
            actions = rng.integers(2, size=3)
            *own, own_infos = envs.step(actions)
            *other, other_infos = peer.step(actions)
            assert_close(own, other)
            for info, expected in zip(own_infos, other_infos, strict=True):
                assert_close(dict(sorted(info.items())), dict(sorted(expected.items())))
        assert envs.get_attr("render_mode") == [None] * 3
        assert envs.env_is_wrapped(gym.wrappers.TimeLimit) == [True] * 3
        assert envs.env_is_wrapped(gym.wrappers.ClipAction) == [False] * 3
        assert envs.has_attr("spec")
        assert not envs.has_attr("action_masks")
        assert_close(envs.env_method("reset", seed=1), peer.env_method("reset", seed=1))
        assert not envs.episode_lengths.any()


@pytest.mark.slow
def test_ppo_learns_cartpole():
    import torch
    from stable_baselines3 import PPO

    from fastenv import sb3

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with sb3.make_vec("CartPole-v1", 32, "native", {"record_episodes": True}) as envs:
            settings = {"n_steps": 32, "batch_size": 256, "n_epochs": 4, "learning_rate": 2e-3}
            model = PPO("MlpPolicy", envs, seed=0, device="cpu", **settings).learn(16_000)
    finally:
        torch.set_num_threads(threads)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 60  # 22 at random.
