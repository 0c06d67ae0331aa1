"""ALE's vector env races an Atari env only on equal preprocessing."""

import contextlib

import gymnasium as gym
import pytest
from gymnasium import wrappers
from stable_baselines3.common.atari_wrappers import AtariWrapper

from fastenv.cli.bench import atari, batched


def game(**keywords):
    return gym.make("ale_py:ALE/SpaceInvaders-v5", **keywords)


def small_stack():
    env = wrappers.AtariPreprocessing(game(frameskip=1), frame_skip=3, screen_size=(40, 50))
    return wrappers.FrameStackObservation(env, 2)


@pytest.mark.parametrize("make", [game, small_stack, lambda: AtariWrapper(game(frameskip=1))])
def test_a_step_plays_as_many_frames_and_gives_as_many_pixels(make):
    with make() as env:
        (row,), notes = batched.rows_for(env, None, ["EnvPool"])
        env.reset(seed=0)
        infos = [env.step(0)[4] for _ in range(2)]
        pixels = env.observation_space.sample().size
    with contextlib.closing(row.build(make, 1)) as stepper:
        results = [stepper.envs.step(stepper.envs.action_space.sample()) for _ in range(2)]
    frames = [each["episode_frame_number"] for each in (*infos, *(step[4] for step in results))]
    assert (row.name, notes, results[0][0].size) == ("ALE vector env", [], pixels)
    assert frames[3] - frames[2] == frames[1] - frames[0]


def test_envpool_gets_the_same_settings():
    with small_stack() as env:
        env_id, keywords = atari.envpool_arguments(atari.settings_of(env))
    names = ["frame_skip", "stack_num", "img_height", "img_width", "repeat_action_probability"]
    assert (env_id, [keywords[name] for name in names]) == (
        "SpaceInvaders-v5",
        [3, 2, 50, 40, 0.25],
    )


def test_what_the_engines_lack_is_named():
    for env, words in [
        (game(obs_type="ram"), "obs_type='ram'"),
        (wrappers.NormalizeReward(game()), "NormalizeReward"),
    ]:
        with env:
            rows, (note,) = batched.rows_for(env, None, [])
        assert (rows, words in note) == ([], True)
