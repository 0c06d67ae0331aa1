"""Fused Atari envs against the same envs in Python: every result and every attribute."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

from atari_stacks import (
    Twins,
    assert_fused,
    bare,
    cleanrl_stack,
    find,
    fused_layers,
    gymnasium_stack,
    sb3_stack,
)
from fastenv._fusion.plan import FusedEnv

INNERMOST = ["OrderEnforcing", "PassiveEnvChecker", "AtariEnv"]


@pytest.mark.old_releases
@pytest.mark.parametrize(
    "keywords",
    [
        {"terminal_on_life_loss": True},
        {"grayscale_obs": False, "screen_size": (61, 97)},
        {"scale_obs": True, "grayscale_newaxis": True, "frame_skip": 3, "screen_size": 13},
        {"frame_skip": 1, "noop_max": 0, "screen_size": (160, 209)},
    ],
    ids=str,
)
def test_preprocessing_keywords(keywords):
    twins = Twins(lambda: gymnasium_stack(bare(frames=210), **keywords)).play(70)
    assert_fused(twins.fused.report(), gymnasium_stack)


@pytest.mark.old_releases
@pytest.mark.parametrize("keep_dim", [False, True])
def test_gymnasiums_own_skip_grey_and_resize(keep_dim):
    def make_env():
        env = wrappers.MaxAndSkipObservation(bare("Seaquest", frames=101), skip=3)
        env = wrappers.ResizeObservation(wrappers.GrayscaleObservation(env, keep_dim), (90, 70))
        return wrappers.RecordEpisodeStatistics(env)

    twins = Twins(make_env).play(40)
    fused = ["ResizeObservation", "GrayscaleObservation", "MaxAndSkipObservation", *INNERMOST]
    assert fused_layers(twins.fused.report()) == fused


@pytest.mark.old_releases
@pytest.mark.parametrize(
    "keywords",
    [
        {"frameskip": 4},
        {"frameskip": (2, 5), "obs_type": "grayscale", "full_action_space": True},
        {"obs_type": "ram", "frameskip": 4},
        {"sound_obs": True, "frameskip": 4},
    ],
    ids=str,
)
def test_bare_env(keywords):
    twins = Twins(lambda: bare("SpaceInvaders", frames=90, **keywords)).play(35)
    assert fused_layers(twins.fused.report()) == ["AtariEnv"]
    assert twins.endings


@pytest.mark.parametrize("stack", [gymnasium_stack, sb3_stack, cleanrl_stack])
def test_game_over_and_lost_lives(stack):
    twins = Twins(lambda: stack(bare(frames=10_000))).play(200)
    assert_fused(twins.fused.report(), stack)
    assert (True, False, 0) in twins.endings
    assert ((True, False, 4) in twins.endings) == (stack is not gymnasium_stack)


@pytest.mark.parametrize("stack", [gymnasium_stack, sb3_stack])
@pytest.mark.parametrize("limit", ["frames", "max_episode_steps"])
def test_truncation_at_each_frame_of_a_step(stack, limit):
    """The no-ops of each reset move the end within a step. An early end leaves old frames."""
    twins = Twins(lambda: stack(bare("Enduro", **{limit: 62}))).play(55)
    assert len(twins.endings) > 3
    assert all(reason is None for name, reason in twins.reasons().items() if name in INNERMOST)


def test_sb3s_sticky_actions_run_in_python_between_fused_layers():
    keywords = {"action_repeat_probability": 0.4, "screen_size": 53, "frame_skip": 2}
    twins = Twins(lambda: sb3_stack(bare(frames=100), **keywords)).play(60)
    assert fused_layers(twins.fused.report()) == ["WarpFrame", "MaxAndSkipEnv", "AtariEnv"]


@pytest.mark.parametrize("keywords", [{"obs_type": "ram"}, {"frameskip": (1, 3)}])
def test_layers_that_a_skip_cannot_bypass_are_not_reported_as_fused(keywords):
    twins = Twins(lambda: gym.wrappers.MaxAndSkipObservation(bare(**keywords))).play(4)
    assert fused_layers(twins.fused.report()) == ["MaxAndSkipObservation", "AtariEnv"]


def test_continuous_actions_leave_the_wrappers_fused():
    twins = Twins(lambda: gymnasium_stack(bare(continuous=True), noop_max=0)).play(20)
    assert "continuous" in twins.reasons()["AtariEnv"]
    assert twins.reasons()["AtariPreprocessing"] is None


@pytest.mark.parametrize(("size", "reason"), [((80, 105), "whole factors"), (200, "shrinks")])
def test_sizes_that_opencv_treats_differently_are_left_to_it(size, reason):
    twins = Twins(lambda: gymnasium_stack(bare(), screen_size=size)).play(10)
    assert reason in twins.reasons()["AtariPreprocessing"]


def test_action_types_and_bad_actions():
    twins = Twins(lambda: sb3_stack(bare()))
    for action in 1, True, -1, np.uint8(2), np.int32(3), np.array(2):
        twins.step(action)
    for action in 4, 1.0, np.float32("nan"), None, np.array([1, 2]):
        with pytest.raises((IndexError, TypeError)) as expected:
            twins.envs[1].step(action)
        with pytest.raises(expected.type) as found:
            twins.fused.step(action)
        assert str(found.value) == str(expected.value)
    assert_fused(twins.play(3).fused.report(), sb3_stack)


def test_monitor_refuses_a_step_after_the_end_and_writes_its_file(tmp_path):
    from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
    from stable_baselines3.common.monitor import Monitor

    env = MaxAndSkipEnv(Monitor(bare(frames=18), str(tmp_path), info_keywords=("lives",)))
    fused = FusedEnv(env)
    fused.reset()
    assert [fused.step(0)[3] for _ in range(5)] == [False] * 4 + [True]
    with pytest.raises(RuntimeError, match="needs reset"):
        fused.step(0)
    env.close()
    reward, length, _, lives = (tmp_path / "monitor.csv").read_text().split()[-1].split(",")
    assert (reward, length, lives) == ("0.0", "18", "5")
    assert "Monitor" in fused_layers(fused.report())


@pytest.mark.parametrize("stack", [gymnasium_stack, cleanrl_stack])
def test_the_user_may_overwrite_observations(stack):
    assert_fused(Twins(lambda: stack(bare())).play(10, spoils=True).fused.report(), stack)


class Recorder(gym.Wrapper):
    """Keeps every observation, scales the reward, and hands on a view with a hole in it."""

    def __init__(self, env):
        super().__init__(env)
        self.seen = []

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.seen.append(observation)
        observation = observation.copy()[::-1]
        observation[10:30] = 7
        return observation, np.float32(reward + 0.1), np.bool_(terminated), truncated, info


def test_unknown_wrappers_between_the_known_ones():
    from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv, WarpFrame

    def make_env():
        env = WarpFrame(Recorder(MaxAndSkipEnv(Recorder(bare()))))
        return wrappers.FrameStackObservation(Recorder(env), 2, padding_type="zero")

    twins = Twins(make_env).play(10)
    assert fused_layers(twins.fused.report()) == [
        "FrameStackObservation",
        "MaxAndSkipEnv",
        "AtariEnv",
    ]
    assert "plain uint8 array" in twins.reasons()["WarpFrame"]

    twins = Twins(lambda: gymnasium_stack(Recorder(bare(frames=50)))).play(20)
    fused = ["FrameStackObservation", "AtariPreprocessing", "AtariEnv"]
    assert fused_layers(twins.fused.report()) == fused


def test_changed_attributes_take_effect():
    twins = Twins(lambda: wrappers.AtariPreprocessing(bare(frames=10_000)))
    for name, value in [
        ("frame_skip", 2),
        ("terminal_on_life_loss", True),
        ("lives", 9),
        ("screen_size", (50, 60)),
        ("scale_obs", True),
        ("_frameskip", 3),
        ("_frameskip", (1, 4)),
        ("_action_set", [0, 4, 3, 1]),
        ("_obs_type", "ram"),
        ("frame_skip", np.int64(3)),
    ]:
        for env in twins.envs:
            env.set_wrapper_attr(name, value)
        twins.play(4)
        assert (twins.reasons()["AtariPreprocessing"] is None) == (type(value) is not np.int64)
    assert twins.endings[0] == (True, False, 5)


def test_replaced_buffers_are_used():
    twins = Twins(lambda: sb3_stack(bare(frames=70)))
    for dtype, order in [(np.uint8, "C"), (np.uint8, "F"), (np.uint16, "C")]:
        for env in twins.envs:
            find(env, "MaxAndSkipEnv")._obs_buffer = np.full((2, 210, 160, 3), 9, dtype, order)
        twins.play(6)
        assert twins.reasons()["MaxAndSkipEnv"] is None


def test_a_rom_with_another_palette_is_noticed():
    twins = Twins(lambda: bare("Pong", frameskip=4)).play(5)
    for game in "air_raid", "pong":  # The first is a PAL game, with a taller screen.
        for env in twins.envs:
            env.unwrapped._game = game
        twins.reset(seed=1)
        assert fused_layers(twins.play(10).fused.report()) == ["AtariEnv"]
