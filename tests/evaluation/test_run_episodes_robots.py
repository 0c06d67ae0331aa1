"""run_episodes on panda-gym's real robot tasks, with a camera."""

import runpy
import subprocess
import sys
import zlib
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from fastenv import run_episodes
from rigs import misbehave

EXAMPLE = Path(__file__).parents[2] / "examples/robots.py"
SEEDS, LIMIT = [0, 1], 10

pytestmark = pytest.mark.slow


class Crashing(gym.ActionWrapper):
    def __init__(self, env, how):
        super().__init__(env)
        self.how, self.steps = how, 0

    def action(self, action):
        self.steps += 1
        if self.steps == 6:
            misbehave(self.how)
        return action


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@pytest.fixture(scope="module")
def tasks(example):
    def make_env(name, seed):
        options = {"render_width": 64, "render_height": 64, "reward_type": "dense"}
        return example["Camera"](gym.make(name, max_episode_steps=LIMIT, **options))

    return {task: partial(make_env, example["TASKS"][task]) for task in ("reach", "push")}


@pytest.fixture(scope="module")
def policy(example):
    def looking(observations, tasks):
        """A change in any pixel changes the actions."""
        noise = [zlib.crc32(each.tobytes()) / 2**37 for each in observations["pixels"]]
        return example["policy"](observations, tasks) + np.array(noise)[:, None, None]

    return looking


@pytest.fixture(scope="module")
def plain_results(tasks, policy):
    results = {}
    for task, make_env in tasks.items():
        for seed in SEEDS:
            env, total, length, success, ends, chunk = make_env(seed=seed), 0.0, 0, False, (), []
            observation, _ = env.reset(seed=seed)
            while not any(ends):
                batch = {key: value[None] for key, value in observation.items()}
                chunk = chunk or list(policy(batch, np.array([task]))[0])
                observation, reward, *ends, info = env.step(chunk.pop(0))
                total, length, success = total + reward, length + 1, success or info["is_success"]
            env.close()
            results[task, seed] = total, length, success, *ends
    return results


@pytest.mark.parametrize(
    ("where", "how"),
    [
        ({"workers": 0, "num_envs": 3}, "raise"),
        ({"workers": 1, "num_envs": 2}, "kill"),
        ({}, "kill"),
    ],
    ids=str,
)
def test_results_equal_a_plain_loops_through_restarts(
    where, how, tasks, policy, plain_results, tmp_path
):
    crashing = lambda seed: Crashing(tasks["push"](seed=seed), (how, tmp_path / "once"))  # noqa: E731
    options = {"chunks": True, "success": "is_success", "on_failure": "restart", **where}
    run = run_episodes(tasks | {"push": crashing}, policy, seed=SEEDS, **options)
    assert {
        (e.task, e.seed): (e.reward, e.length, e.success, e.terminated, e.truncated) for e in run
    } == plain_results
    assert (tmp_path / "once").exists()


def test_the_example_prints_success_by_task(tmp_path):
    command = [sys.executable, EXAMPLE, "--episodes", "2"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = {words[0]: words[1:3] for words in map(str.split, result.stdout.splitlines()) if words}
    assert rows["reach"] == ["2", "100.0%"]
    assert [rows[task][0] for task in ("push", "slide", "all")] == ["2", "2", "6"]
