"""Gymnasium's vector wrappers give on fastenv what they give on SyncVectorEnv."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import vector

from compare import assert_same
from fastenv import VectorEnv
from placements import in_main_and_slowly_in_workers, in_main_and_workers
from scripted import Script, ScriptedEnv, tallies

pendulum = partial(gym.make, "Pendulum-v1", max_episode_steps=5)
image_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)
images = partial(ScriptedEnv, Script(image_space, spaces.Discrete(2)))
dict_space = spaces.Dict(image=image_space, speed=spaces.Box(0, 1, (2,)))
infos = {"lives": [1, 2], "inner": {"name": ["a", "b"]}}
dicts = partial(ScriptedEnv, Script(dict_space, spaces.Discrete(2), infos=infos))


def doubled_in_place(observations):
    observations *= 2
    return observations


CASES = [
    (pendulum, vector.NormalizeObservation, {}, "NextStep"),
    (pendulum, vector.NormalizeReward, {}, "NextStep"),
    (pendulum, vector.ClipReward, {"min_reward": -2}, "SameStep"),
    (pendulum, vector.TransformReward, {"func": np.tanh}, "NextStep"),
    (pendulum, vector.ClipAction, {}, "NextStep"),
    (pendulum, vector.RescaleAction, {"min_action": -1, "max_action": 1}, "SameStep"),
    (pendulum, vector.RescaleObservation, {"min_obs": -1, "max_obs": 1}, "NextStep"),
    (images, vector.DtypeObservation, {"dtype": np.int32}, "NextStep"),
    (images, vector.TransformObservation, {"func": doubled_in_place}, "NextStep"),
    (images, vector.GrayscaleObservation, {}, "NextStep"),
    (images, vector.ReshapeObservation, {"shape": (64, 192)}, "NextStep"),
    (dicts, vector.FlattenObservation, {}, "NextStep"),
    (dicts, vector.FilterObservation, {"filter_keys": ["speed"]}, "NextStep"),
    (dicts, vector.DictInfoToList, {}, "SameStep"),
    (dicts, vector.RecordEpisodeStatistics, {}, "NextStep"),
    (dicts, vector.RecordEpisodeStatistics, {}, "SameStep"),
]


def without_clock(infos):
    if isinstance(infos, dict):
        return {key: without_clock(value) for key, value in infos.items() if key != "t"}
    return infos


def rollout(envs):
    with closing(envs):
        envs.action_space.seed(0)
        results = [envs.reset(seed=3)]
        for _ in range(14):
            *result, step_infos = envs.step(envs.action_space.sample())
            results.append((*result, without_clock(step_infos)))
    return results


@in_main_and_slowly_in_workers
@pytest.mark.parametrize(
    ("factory", "wrapper", "keywords", "mode"),
    CASES,
    ids=[f"{wrapper.__name__}-{mode}" for _, wrapper, _, mode in CASES],
)
def test_a_wrapped_rollout(where, factory, wrapper, keywords, mode):
    expected = rollout(wrapper(SyncVectorEnv([factory] * 3, autoreset_mode=mode), **keywords))
    envs = VectorEnv([factory] * 3, autoreset_mode=mode, **where)
    assert_same(rollout(wrapper(envs, **keywords)), expected)


@in_main_and_workers
@pytest.mark.slow
def test_record_video(where, tmp_path):
    def film(envs, name):
        rollout(vector.RecordVideo(envs, str(tmp_path / name), episode_trigger=lambda n: n == 0))
        (path,) = (tmp_path / name).glob("*.mp4")
        return path.read_bytes()

    factories = tallies(4, render_mode="rgb_array")
    assert film(VectorEnv(factories, **where), "own") == film(SyncVectorEnv(factories), "theirs")
