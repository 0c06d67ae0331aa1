"""Run by test_old_gym.py, in an interpreter that has one real release of gym on its path."""

import gym
import gymnasium
import numpy as np
from numpy.testing import assert_array_equal, assert_equal

import fastenv

IS_BEFORE_26 = gym.__version__ < "0.26"
LIMIT = 14


def make_cartpole(**keywords):
    np.bool8 = np.bool_  # gym 0.26's env checker needs this name, which NumPy 2 removed.
    return gym.wrappers.TimeLimit(gym.make("CartPole-v1", **keywords), LIMIT)


def plain_loop(seed, actions):
    env = make_cartpole()

    def reset(**keywords):
        result = env.reset(**keywords)
        return result if IS_BEFORE_26 else result[0]

    rows = [reset(seed=seed)]
    for action in actions:
        observation, reward, *flags, info = env.step(action)
        if IS_BEFORE_26:
            truncated = info.get("TimeLimit.truncated", False)
            flags = [flags[0] and not truncated, truncated]
        rows.append((reset() if any(flags) else observation, reward, *flags))
    return rows


def check_rollouts_equal_a_plain_loop():
    actions = np.random.default_rng(0).integers(2, size=(120, 3))
    expected = [plain_loop(7 + env_id, actions[:, env_id]) for env_id in range(3)]
    assert {row[2:] for rows in expected for row in rows[1:]} >= {(True, False), (False, True)}
    for workers in (0, 2):
        with fastenv.VectorEnv(
            [make_cartpole] * 3, workers=workers, autoreset_mode="SameStep"
        ) as envs:
            assert isinstance(envs.single_observation_space, gymnasium.spaces.Box)
            assert_array_equal(envs.reset(seed=7)[0], [rows[0] for rows in expected])
            for step, row in enumerate(actions, 1):
                found = list(zip(*envs.step(row)[:4], strict=True))
                assert_equal(found, [rows[step] for rows in expected])


def check_attributes_and_rendering():
    def make():
        if IS_BEFORE_26:
            return fastenv.adapt(make_cartpole(), render_mode="rgb_array")
        return make_cartpole(render_mode="rgb_array")

    with fastenv.VectorEnv([make], workers=0) as envs:
        envs.reset(seed=0)
        assert envs.render_mode == "rgb_array"
        assert envs.metadata["render_fps"] == 50
        assert envs.render()[0].shape == (400, 600, 3)
        envs.set_attr("gravity", 1.5)
        assert envs.envs[0].adapted.unwrapped.gravity == 1.5
        assert envs.get_attr("_max_episode_steps") == (LIMIT,)


def build_space(spaces, with_newer_kinds):
    parts = [
        ("z", spaces.Box(np.float32([-1, 0]), np.float32([2, np.inf]))),
        ("image", spaces.Box(0, 255, (2, 2, 3), np.uint8)),
        ("pair", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 3])])),
        ("digits", spaces.MultiDiscrete([[2, 3], [4, 5]], np.int32)),
    ]
    if with_newer_kinds:
        parts += [
            ("text", spaces.Text(5, min_length=2, charset="abc")),
            ("list", spaces.Sequence(spaces.Discrete(4))),
            ("graph", spaces.Graph(spaces.Box(0, 1, (2,)), None)),
        ]
    return spaces.Dict(parts)


def check_every_kind_of_space():
    old = build_space(gym.spaces, not IS_BEFORE_26)
    expected = build_space(gymnasium.spaces, not IS_BEFORE_26)
    found = fastenv.adapt(make_cartpole(), observation_space=old).observation_space
    assert found == expected
    assert list(found) == list(expected)


class Mixed(gymnasium.Env):
    observation_space = gym.spaces.Discrete(5)
    action_space = gym.spaces.Discrete(2)
    reward_space = gym.spaces.Box(0, 1, (2,))

    def reset(self, *, seed=None, options=None):
        return seed, {}

    def step(self, action):
        return 4, np.array([0.5, 1.0]), False, {}


class Early(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (2,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def reset(self):
        return self.np_random.random(2)

    def step(self, action):
        return self.reset(), 0.0, False, {}


def check_hand_written_envs():
    with fastenv.VectorEnv([Mixed] * 2, workers=0) as envs:
        assert envs.single_observation_space == gymnasium.spaces.Discrete(5)
        assert envs.reset(seed=1)[0].tolist() == [1, 2]
        assert envs.step([0, 0])[1].tolist() == [[0.5, 1.0]] * 2
    # The wrapper's reset takes **kwargs, and the env's takes none.
    with fastenv.VectorEnv([lambda: gym.Wrapper(Early())], workers=0) as envs:
        assert_array_equal(envs.reset(seed=4)[0][0], np.random.default_rng(4).random(2))


def check_a_space_of_the_users_own_is_refused():
    env = Early()
    env.action_space = type("Custom", (gym.Space,), {})()
    with np.testing.assert_raises_regex(TypeError, r"fastenv\.adapt\(env, action_space="):
        fastenv.VectorEnv([lambda: env], workers=0)


def main():
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
    print("passed with gym", gym.__version__)
