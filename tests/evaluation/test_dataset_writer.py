"""A dataset opens in Minari wherever its writer was stopped."""

import os
import resource
import shutil
import sys

import gymnasium as gym
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from fastenv._evaluation import dataset_writer
from fastenv._evaluation.dataset_writer import DatasetWriter

SPACES = gym.spaces.Box(0, 99, (500,), float), gym.spaces.Discrete(2)
METADATA = {"dataset_id": "a-v0", "minari_version": minari.__version__}


def columns(number):
    return {
        "observations": np.full((4, 500), number, float),
        "actions": np.zeros(3, int),
        "rewards": np.ones(3),
        "terminations": np.arange(3) == 2,
        "truncations": np.zeros(3, bool),
    }


def numbers(folder):
    dataset = minari.MinariDataset(folder)
    assert dataset.total_steps == 3 * len(dataset)
    return [np.unique(episode.observations).item() for episode in dataset]


def names(folder):
    return sorted(each.name for each in folder.iterdir())


def test_it_opens_as_a_kill_would_leave_it_at_any_line(tmp_path):
    folder, states, finished = tmp_path / "data", {}, 0

    def copy_if_changed(frame, *_):
        if frame.f_code.co_filename != dataset_writer.__file__:
            return None
        files = [each for each in sorted(folder.rglob("*")) if each.is_file()]
        state = finished, *((each, each.read_bytes()) for each in files)
        if files and state not in states:
            states[state] = shutil.copytree(folder, tmp_path / f"copy-{len(states)}")
        return copy_if_changed

    previous = sys.gettrace()
    sys.settrace(copy_if_changed)
    try:
        writer = DatasetWriter(folder, SPACES, METADATA)
        for number in range(2):
            writer.add(columns(number), {})
            finished += 1
        writer.close()
    finally:
        sys.settrace(previous)
    assert len(states) > 20
    for (count, *_), copy in states.items():
        assert numbers(copy) in (list(range(count)), list(range(count + 1)))
    assert names(folder) == ["main_data.hdf5", "metadata.json"]


@pytest.mark.parametrize("limit", [0, 3000, 30_000])
def test_a_full_disk_keeps_the_finished_episodes(limit, tmp_path):
    writer = DatasetWriter(tmp_path / "data", SPACES, METADATA)
    for number in range(3):
        writer.add(columns(number), {})
    large = columns(3) | {"observations": np.zeros((40, 500))}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        caught = pytest.raises(OSError, writer.add, large, {})
        writer.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    caught.match("episode_3")
    assert numbers(tmp_path / "data") == [0, 1, 2]
    assert names(tmp_path / "data") == ["episodes", "main_data.hdf5", "metadata.json"]


@pytest.mark.parametrize("is_closed", [False, True])
def test_it_can_be_moved_and_minari_can_add_to_it(is_closed, tmp_path):
    writer = DatasetWriter(tmp_path / "data", SPACES, METADATA)
    writer.add(columns(0), {"seed": 7, "task": "né", "success": True})
    if is_closed:
        writer.close()
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    dataset = minari.MinariDataset(moved)
    dataset.update_dataset_from_buffer([EpisodeBuffer(**columns(1))])
    assert numbers(moved) == [0, 1]
    assert list(dataset.storage.get_episode_metadata([0])) == [
        {"id": 0, "seed": 7, "task": "né", "success": True, "total_steps": 3}
    ]


def test_a_forked_child_does_not_close_it(tmp_path, monkeypatch):
    writer = DatasetWriter(tmp_path / "data", SPACES, METADATA)
    writer.add(columns(0), {})
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 0)
        writer.close()
    writer.add(columns(1), {})
    assert numbers(tmp_path / "data") == [0, 1]
