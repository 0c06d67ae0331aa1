"""What run_episodes records, as Minari itself loads it."""

import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest

from fastenv import run_episodes
from fastenv._evaluation.dataset_writer import DatasetWriter
from placements import in_main_and_workers
from rollout_envs import FORKED, Mixed, Pairs, Uneven, cartpole, idle, lean, played_by

both_ways = pytest.mark.parametrize("way", ["policy", "agent"])


def by_seed(folder):
    dataset = minari.MinariDataset(folder / "data")
    assert dataset.total_steps == sum(map(len, dataset))
    seeds = [each["seed"] for each in dataset.storage.get_episode_metadata(range(len(dataset)))]
    return dict(zip(seeds, dataset, strict=True))


def at(value, step):
    if isinstance(value, dict):
        return {key: at(part, step) for key, part in value.items()}
    return tuple(at(part, step) for part in value) if isinstance(value, tuple) else value[step]


def assert_replays(env, episodes):
    for seed, episode in episodes.items():
        np.testing.assert_equal(at(episode.observations, 0), env.reset(seed=seed)[0])
        for t in range(len(episode)):
            kept = episode.rewards[t], episode.terminations[t], episode.truncations[t]
            result = env.step(at(episode.actions, t))
            np.testing.assert_equal((at(episode.observations, t + 1), *kept), result[:4])
        assert any(result[2:4])


@both_ways
def test_minari_loads_it_by_name_and_recovers_the_env(way, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("MINARI_DATASETS_PATH", raising=False)
    folder = tmp_path / "sets/lean-v0"
    options = {"num_envs": 3, "record": folder, **played_by(way, lean), **FORKED}
    run_episodes(cartpole, episodes=7, seed=2, **options).summary()
    assert [each.name for each in tmp_path.iterdir()] == ["sets"]
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(folder.parent))
    assert list(minari.list_local_datasets()) == ["lean-v0"]
    assert sorted(by_seed(folder)) == list(range(2, 9))
    assert_replays(minari.load_dataset("lean-v0").recover_environment(), by_seed(folder))


@both_ways
@in_main_and_workers
@pytest.mark.parametrize(("env_fn", "act"), [(Mixed, Mixed.act), (Pairs, idle)])
def test_images_text_and_vector_rewards_are_kept_exactly(
    way, where, env_fn, act, tmp_path, monkeypatch
):
    monkeypatch.setattr("fastenv._evaluation.players._SLICE_SECONDS", 0)
    options = {"num_envs": 3, "record": tmp_path / "a-v0", **played_by(way, act), **where}
    run_episodes(env_fn, episodes=5, seed=0, **options).summary()
    episodes = by_seed(tmp_path / "a-v0")
    assert len(episodes) == 5
    assert_replays(env_fn(), episodes)


@both_ways
@pytest.mark.old_releases
def test_it_holds_what_the_transforms_gave(way, tmp_path):
    options = {"transform_obs": np.negative, "transform_reward": np.negative, "workers": 0}
    options |= {"max_episode_steps": 3, "record": tmp_path / "a-v0", **played_by(way, lean)}
    run_episodes(cartpole, episodes=2, **options).summary()
    env = gym.wrappers.TransformObservation(cartpole(), np.negative, None)
    env = gym.wrappers.TimeLimit(gym.wrappers.TransformReward(env, np.negative), 3)
    assert_replays(env, by_seed(tmp_path / "a-v0"))
    assert minari.MinariDataset(tmp_path / "a-v0/data").env_spec is None


@both_ways
def test_a_filter_and_a_restart(way, tmp_path):
    env_fn = partial(Uneven, (("raise", tmp_path / "once"), 5, 3))
    options = {"on_failure": "restart", "num_envs": 3, "workers": 0, **played_by(way, idle)}
    options |= {"record": tmp_path / "a-v0", "record_if": lambda episode: episode.length > 4}
    assert run_episodes(env_fn, episodes=9, seed=0, **options).summary().episodes == 9
    episodes = by_seed(tmp_path / "a-v0")
    assert sorted(episodes) == [4, 5, 6]
    assert_replays(Uneven(), episodes)


def test_stopping_early_keeps_what_was_yielded(tmp_path):
    for episode in run_episodes(Uneven, idle, seed=0, workers=0, record=tmp_path / "a-v0"):
        if episode.seed == 2:
            break
    assert list(by_seed(tmp_path / "a-v0")) == [0, 1, 2]
    options = {"record": tmp_path / "b-v0", "record_if": lambda _: False}
    next(run_episodes(Uneven, idle, workers=0, **options))
    assert by_seed(tmp_path / "b-v0") == {}


def test_ctrl_c_waits_for_a_write(tmp_path, monkeypatch):
    def interrupted(*arguments, **keywords):
        signal.raise_signal(signal.SIGINT)
        return write(*arguments, **keywords)

    write = DatasetWriter.add
    monkeypatch.setattr(DatasetWriter, "add", interrupted)
    run = run_episodes(Uneven, idle, seed=3, workers=0, record=tmp_path / "a-v0")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        pytest.raises(KeyboardInterrupt, run.summary)
    finally:
        signal.signal(signal.SIGINT, previous)
    episodes = by_seed(tmp_path / "a-v0")
    assert list(episodes) == [3]
    assert_replays(Uneven(), episodes)


def test_refusals_write_nothing(tmp_path, monkeypatch):
    def observing(space):
        return lambda: gym.wrappers.TransformObservation(Uneven(), print, space)

    def record(name, env_fn=Uneven):
        next(run_episodes(env_fn, idle, workers=0, record=tmp_path / name))

    one = gym.spaces.Discrete(1)
    for space in (gym.spaces.Sequence(one), gym.spaces.Dict({"a/b": one})):
        pytest.raises(TypeError, record, "a-v0", observing(space)).match("Minari cannot store")
    pytest.raises(ValueError, record, "unversioned").match("expert-v0")
    assert not list(tmp_path.iterdir())
    record("a-v0")
    pytest.raises(FileExistsError, record, "a-v0").match("overwrites nothing")
    assert len(by_seed(tmp_path / "a-v0")) == 1
    monkeypatch.delitem(sys.modules, "fastenv._evaluation.recording")
    monkeypatch.setitem(sys.modules, "minari", None)
    pytest.raises(ImportError, record, "b-v0").match("the minari extra")


@pytest.mark.slow
def test_the_example(tmp_path):
    example = Path(__file__).parents[2] / "examples/evaluate.py"
    command = [sys.executable, example, "--episodes", "8", "--record", "best-v0"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    simple, searching = map(float, re.findall(r"8 episodes: mean return (\S+)", result.stdout))
    assert simple < 100 < searching
    assert {len(each) for each in by_seed(tmp_path / "best-v0").values()} == {200}
