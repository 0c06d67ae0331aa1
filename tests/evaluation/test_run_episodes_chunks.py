"""Action chunks and videos in run_episodes."""

import time
from functools import partial

import cv2
import gymnasium as gym
import minari
import numpy as np
import psutil
import pytest

import fastenv
from fastenv import run_episodes
from placements import in_main_and_workers
from rigs import Clock
from rollout_envs import FORKED, Gambler, Mixed, Uneven, idle, plain_loop, played_by, scores

both_ways = pytest.mark.parametrize("way", ["policy", "agent"])


def planned(observations):
    """Three actions that depend on the step, for one observation or a batch."""
    return (observations[..., 0, 2:].astype(int) // 3 + np.array([0, 1, 1])) % 2


def chunked_loop(env_fn, plan, seeds):
    def alone(seed):
        def act(observation):
            waiting[:] = waiting or plan(observation)
            return waiting.pop(0)

        waiting = []
        return plain_loop(env_fn, act, [seed])[0]

    return list(map(alone, seeds))


class Camera(gym.ObservationWrapper):
    needs_observation = True

    def reset(self, **keywords):
        self.pictures = 0
        return super().reset(**keywords)

    def observation(self, observation):
        self.pictures += self.needs_observation
        return observation if self.needs_observation else None

    def step(self, action):
        return *super().step(action)[:4], {"pictures": self.pictures}


@both_ways
@in_main_and_workers
@pytest.mark.parametrize("limit", [99, 5])
def test_chunks_give_the_episodes_of_a_plain_loop(way, where, limit):
    options = {"max_episode_steps": limit, "num_envs": 3, **played_by(way, planned), **where}
    episodes = list(run_episodes(Uneven, episodes=9, seed=0, chunks=True, **options))
    limited = lambda: gym.wrappers.TimeLimit(Uneven(), limit)  # noqa: E731
    assert scores(episodes) == chunked_loop(limited, planned, range(9))
    assert episodes[-1].total_steps == sum(each.length for each in episodes)


def test_a_policy_is_called_once_per_chunk_of_any_length():
    def policy(observations, steps):
        assert steps.tolist() == observations[:, 0, 2].tolist()
        calls.append(steps[0])
        return np.zeros((1, len(calls)), int)

    calls = []
    assert next(run_episodes(Uneven, policy, seed=[6], chunks=True, workers=0)).length == 7
    assert calls == [0, 1, 3, 6]


def test_chunks_of_nested_actions():
    def policy(observations):
        return {key: np.stack([x, x], axis=1) for key, x in Mixed.act(observations).items()}

    run = run_episodes(Mixed, policy, episodes=8, seed=0, chunks=True, num_envs=3, **FORKED)
    assert scores(run) == chunked_loop(Mixed, lambda seen: [Mixed.act(seen)] * 2, range(8))


@both_ways
@pytest.mark.parametrize(
    ("wrap", "pictures"),
    [
        (lambda env: env, 3),
        (lambda env: gym.wrappers.TimeLimit(env, 99), 3),
        (lambda env: gym.wrappers.DelayObservation(env, 0), 8),  # It keeps observations.
    ],
)
def test_an_env_can_skip_the_observations_inside_a_chunk(way, wrap, pictures):
    options = {"seed": [6, 13], "chunks": True, "workers": 0, **played_by(way, planned)}
    episodes = list(run_episodes(lambda: wrap(Camera(Uneven())), **options))
    assert scores(episodes) == chunked_loop(Uneven, planned, [6, 13])
    assert [each.info["pictures"] for each in episodes] == [pictures] * 2


@both_ways
def test_a_recording_has_every_step_of_a_chunk(way, tmp_path):
    options = {"record": tmp_path / "a-v0", "chunks": True, "workers": 0, **played_by(way, planned)}
    tasks = {"a": lambda: Camera(Uneven()), "b": Uneven}
    run_episodes(tasks, seed=[6], **options).summary()
    dataset = minari.MinariDataset(tmp_path / "a-v0/data")
    assert [each["task"] for each in dataset.storage.get_episode_metadata([0, 1])] == ["a", "b"]
    for episode in dataset:
        assert episode.observations[:, 0, 2].tolist() == list(range(8))
        assert episode.actions.tolist() == [0, 1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("actions", "chunks", "text"),
    [
        ([0], True, r"shape \(1,\), and chunks=True needs the shape \(1, K\)"),
        ([[]], True, "K at least 1"),
        ([[0], [0]], True, r"shape \(2, 1\)"),
        ([[[0, 0]]], True, r"shape \(1, 1, 2\)"),
        ([[0, [0]]], True, "ragged"),
        ([[0, 0]], False, "pass chunks=True"),
    ],
)
def test_a_wrong_chunk_names_the_task_and_the_fix(actions, chunks, text):
    run = run_episodes({"reach": Uneven}, lambda _: actions, chunks=chunks, workers=0)
    pytest.raises(ValueError, run.summary).match(text)
    run = run_episodes({"reach": Uneven}, lambda _: actions, chunks=chunks, workers=0)
    pytest.raises(ValueError, run.summary).match("task 'reach'")


@pytest.mark.slow
def test_the_deadline_is_for_a_step_and_not_a_chunk():
    class Slow(Clock):
        def step(self, action):
            time.sleep(0.05)
            return super().step(action)

    options = {"policy": lambda _: [[0] * 30], "chunks": True, "episodes": 1, "env_timeout": 0.6}
    assert next(run_episodes(partial(Slow, length=30), **options)).length == 30
    with pytest.raises(fastenv.EnvTimeoutError):
        next(run_episodes(partial(Clock, mishap=("hang", "step", 3)), **options))


# Videos


def frames_of(path):
    video = cv2.VideoCapture(str(path))
    return np.array([video.read()[1] for _ in range(int(video.get(cv2.CAP_PROP_FRAME_COUNT)))])


class Filmed(Gambler):
    """Its frames have an odd size, and are brighter at each step. Rendering draws."""

    render_mode = "rgb_array"

    def render(self):
        np.random.normal()
        return np.full((15, 17, 3), 30 * self.t, np.uint8)


@both_ways
@in_main_and_workers
def test_each_chosen_episode_gets_one_whole_video(way, where, tmp_path):
    folder, tasks = tmp_path / "videos", {"../up": Filmed}
    play = partial(run_episodes, seed=[1, 4, 6], chunks=True, **played_by(way, planned), **where)
    expected = scores(play(tasks))
    assert scores(play(tasks, videos=folder, video_if=lambda each: each.length > 2)) == expected
    assert {each.name for each in folder.iterdir()} == {"..%2Fup-seed-4.mp4", "..%2Fup-seed-6.mp4"}
    frames = frames_of(folder / "..%2Fup-seed-4.mp4")
    assert frames[:, 4, 4, 0] == pytest.approx(30 * np.arange(6), abs=4)
    pytest.raises(FileExistsError, play, tasks, videos=folder).match("overwrites nothing")


@pytest.mark.parametrize(("how", "where"), [("raise", {"workers": 0}), ("kill", FORKED)])
def test_a_lost_or_dropped_episode_leaves_no_video_or_encoder(how, where, tmp_path):
    def env_fn():
        env = Filmed()
        env.fault = (how, tmp_path / "once"), 5, 3
        return env

    options = {"videos": tmp_path / "videos", "on_failure": "restart", "num_envs": 1, **where}
    with run_episodes(env_fn, idle, seed=5, **options) as run:
        next(run)
    (video,) = (tmp_path / "videos").iterdir()
    assert (video.name, len(frames_of(video))) == ("seed-5.mp4", 7)
    assert not [each for each in psutil.Process().children(True) if "ffmpeg" in each.name()]


def test_videos_need_rgb_arrays(tmp_path):
    run = run_episodes(Uneven, idle, videos=tmp_path, workers=0)
    pytest.raises(ValueError, run.summary).match('render_mode="rgb_array"')
