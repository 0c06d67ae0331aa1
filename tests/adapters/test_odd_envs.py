"""Real packages and odd protocols, through both classes, against a plain loop."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from stable_baselines3.common.env_util import make_vec_env

import fastenv
import fastenv.sb3
from odd_envs import OldStyle, Seedless, adapted_carla, adapted_osim

SEED = 11

pytestmark = pytest.mark.filterwarnings(
    # Box2D's bindings, which crash if this is raised as an error.
    "ignore:builtin type .* has no __module__ attribute:DeprecationWarning",
)


def plain_loop(env, seed, actions):
    """The first observation, then (observation, reward, terminated, truncated, final) a step."""
    rows = [copy.deepcopy(env.reset(seed=seed)[0])]
    for action in actions:
        observation, reward, terminated, truncated, _ = copy.deepcopy(env.step(action))
        final = None
        if terminated or truncated:
            final, observation = observation, copy.deepcopy(env.reset()[0])
        rows.append((observation, reward, terminated, truncated, final))
    env.close()
    return rows


def row_of(batch, env_id):
    if isinstance(batch, dict):
        return {key: row_of(part, env_id) for key, part in batch.items()}
    return batch[env_id]


def step_on_either_class(envs, actions):
    if isinstance(envs, fastenv.VectorEnv):
        *result, infos = envs.step(actions)
        return *result, infos.get("final_obs", [None] * envs.num_envs)
    observations, rewards, dones, infos = envs.step(actions)
    truncated = np.array([info["TimeLimit.truncated"] for info in infos])
    finals = [info.get("terminal_observation") for info in infos]
    return observations, rewards, dones & ~truncated, truncated, finals


def check_against_plain_loop(factories, steps):
    """Returns each env's plain rollout, which both classes have matched."""
    references = [make() for make in factories]
    space = copy.deepcopy(references[0].action_space)
    space.seed(0)
    actions = np.array([[space.sample() for _ in factories] for _ in range(steps)])
    rollouts = [plain_loop(env, SEED + i, actions[:, i]) for i, env in enumerate(references)]
    assert any(row[4] is not None for rows in rollouts for row in rows[1:]), "no episode ended"
    with (
        fastenv.VectorEnv(factories, workers=2, autoreset_mode="SameStep") as vector_env,
        fastenv.sb3.VecEnv(factories, workers=0) as sb3_vec_env,
    ):
        sb3_vec_env.seed(SEED)
        for envs, first in [
            (vector_env, vector_env.reset(seed=SEED)[0]),
            (sb3_vec_env, sb3_vec_env.reset()),
        ]:
            for env_id, rows in enumerate(rollouts):
                assert_equal(row_of(first, env_id), rows[0])
            for step, row in enumerate(actions, 1):
                result = step_on_either_class(envs, row)
                for env_id, rows in enumerate(rollouts):
                    observation, reward, terminated, truncated, final = rows[step]
                    if envs is sb3_vec_env:
                        reward, truncated = np.float32(reward), truncated and not terminated
                    found = [row_of(column, env_id) for column in result]
                    assert_equal(found, [observation, reward, terminated, truncated, final])
    return rollouts


def make_treasure_hunt():
    import mo_gymnasium

    return mo_gymnasium.make("deep-sea-treasure-v0")


@pytest.mark.filterwarnings("ignore:.*precision lowered by casting:UserWarning")
def test_mo_gymnasium_gives_vector_rewards():
    rollouts = check_against_plain_loop([make_treasure_hunt] * 3, 40)
    assert rollouts[0][1][1].shape == (2,)

    episodes = []
    with fastenv.VectorEnv(
        [make_treasure_hunt] * 2, workers=0, on_episode_end=episodes.append
    ) as envs:
        envs.reset(seed=0)
        assert envs.step([0, 3])[1].tolist() == [[0, -1], [0, -1]]
        assert envs.episode_returns.tolist() == [[0, -1], [0, -1]]
        envs.step([1, 3])  # Env 0 dives for the nearest treasure.
    (episode,) = episodes
    assert_allclose(episode.reward, [0.7, -2], rtol=1e-6)


def test_minigrid_keeps_its_mission_text():
    make = partial(gym.make, "minigrid:MiniGrid-Fetch-5x5-N2-v0", max_steps=8)
    rollouts = check_against_plain_loop([make] * 3, 30)
    assert len({row[0]["mission"] for rows in rollouts for row in rows[1:]}) > 3


def test_box2d_runs_with_one_configuration_an_env():
    factories = [partial(gym.make, "LunarLander-v3", gravity=gravity) for gravity in (-11.0, -7.0)]
    check_against_plain_loop(factories, 150)
    with fastenv.VectorEnv(factories, workers=0) as envs:
        assert envs.get_attr("gravity") == (-11.0, -7.0)


@pytest.mark.slow
def test_highway_env_runs_with_one_configuration_an_env():
    common = {"action": {"type": "ContinuousAction"}, "duration": 4, "vehicles_count": 4}
    factories = [
        partial(gym.make, "highway_env:highway-fast-v0", config=common | {"lanes_count": lanes})
        for lanes in (2, 4)
    ]
    check_against_plain_loop(factories, 10)


def test_osims_protocol():
    rollouts = check_against_plain_loop([adapted_osim] * 3, 12)
    assert rollouts[0][0]["stage"] == rollouts[0][1][0]["stage"] == [2]


@pytest.mark.parametrize("api", [fastenv.VectorEnv, fastenv.sb3.VecEnv])
def test_gym_carlas_protocol(api):
    episodes = []
    factories = [partial(adapted_carla, port) for port in (2000, 2002)]
    with api(factories, workers=2, max_episode_steps=3, on_episode_end=episodes.append) as envs:
        envs.reset()
        actions = np.float32([[0.5, 0], [1, 0]])
        assert envs.step(actions)[0].tolist() == [[2000, 0.5], [2002, 1]]
        envs.step(actions)
        envs.step(actions)
    assert [(each.reward, each.truncated, each.info["port"]) for each in episodes] == [
        (1.5, True, 2000),
        (3.0, True, 2002),
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_env_with_no_base_class_needs_no_help(workers):
    with fastenv.sb3.VecEnv([OldStyle] * 2, workers=workers) as envs:
        envs.seed(3)
        assert_array_equal(envs.reset(), [np.random.RandomState(seed).rand(2) for seed in (3, 4)])
        envs.set_attr("gain", 2.0, indices=1)  # To its user, the env is the outermost layer.
        for actions in ([0, 0], [0, 0], [0, 1]):
            _, rewards, dones, infos = envs.step(np.array(actions))
    assert rewards.tolist() == [1, 2]
    assert dones.all()
    assert [info["TimeLimit.truncated"] for info in infos] == [True, False]


def test_make_vec_env_seeds_an_env_whose_reset_takes_no_seed():
    keywords = {"vec_env_cls": fastenv.sb3.VecEnv, "vec_env_kwargs": {"workers": 0}}
    with make_vec_env(Seedless, 2, seed=5, **keywords) as envs:
        assert_array_equal(envs.reset(), [np.random.default_rng(seed).random(2) for seed in (5, 6)])
