"""Seconds to evaluate a chunking policy on several tasks with cameras, building the envs included.

The peer is the usual loop over AsyncVectorEnv. It plays each task in rounds, and waits for the
longest episode of each. Both get the same envs, seeds and chunks, and must give the same lengths.
"""

import runpy
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import fastenv
from figures import means

CHUNK, POLICY_SECONDS, NUM_ENVS = 8, 0.02, 8


def compute(seconds):
    deadline = time.thread_time() + seconds
    while time.thread_time() < deadline:
        pass


class Arm(gym.Env):
    """A step computes for 0.2 ms, and a picture for 1 ms. Successes take 20 to 100 steps, and the
    other 30% of episodes run to the limit of 200."""

    observation_space = gym.spaces.Box(0, 255, (2, 128, 128, 3), np.uint8)
    action_space = gym.spaces.Box(-1, 1, (3,))
    needs_observation = True

    def __init__(self, task):
        self.task = task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if seed is None else 1000 * self.task + seed)
        self.steps = 0
        self.done_at = self.np_random.integers(20, 101) if self.np_random.random() < 0.7 else None
        self.shade = self.np_random.integers(256)
        return self.pictures(), {}

    def step(self, action):
        compute(0.0002)
        self.steps += 1
        success = self.steps == self.done_at
        observation = self.pictures() if self.needs_observation else None
        return observation, float(success), success, self.steps == 200, {"is_success": success}

    def pictures(self):
        compute(0.001)
        return np.full(self.observation_space.shape, self.shade, np.uint8)


def arms():
    tasks = {f"task {number}": partial(Arm, number) for number in range(3)}
    return tasks, lambda observations, tasks: np.zeros((len(tasks), CHUNK, 3), np.float32), 16


def pandas():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/robots.py"))

    def act(observations, tasks):
        actions = example["policy"](observations, tasks)
        return np.repeat(actions, CHUNK // actions.shape[1], axis=1) * actions.shape[1] / CHUNK

    names = {task: example["TASKS"][task] for task in ("reach", "push")}
    return {task: partial(example["make_env"], name, 0) for task, name in names.items()}, act, 8


def usual_loop(tasks, policy, episodes):
    lengths = {}
    for task, env_fn in tasks.items():
        count = min(NUM_ENVS, episodes)
        envs = gym.vector.AsyncVectorEnv([env_fn] * count)
        for first in range(0, episodes, count):
            observations, _ = envs.reset(seed=first)
            playing, steps = np.ones(count, bool), np.zeros(count, int)
            while playing.any():
                for actions in policy(observations, np.array([task] * count)).swapaxes(0, 1):
                    observations, _, terminated, truncated, _ = envs.step(actions)
                    steps += playing
                    playing &= ~(terminated | truncated)
                    if not playing.any():
                        break
            lengths |= {(task, first + row): steps[row] for row in range(count)}
        envs.close()
    return lengths


def ours(tasks, policy, episodes):
    options = {"chunks": True, "success": "is_success", "num_envs": NUM_ENVS}
    run = fastenv.run_episodes(tasks, policy, episodes=episodes, seed=0, **options)
    return {(episode.task, episode.seed): episode.length for episode in run}


def rendering_every_step(env_fn):
    """run_episodes lets no env skip behind a wrapper that reads observations."""
    return gym.wrappers.TransformObservation(env_fn(), lambda observation: observation, None)


@pytest.mark.parametrize("workload", [arms, pandas], ids=["stand-in", "panda-gym"])
def test_against_rounds_over_async_vector_env(workload, measure, report, short):
    tasks, act, episodes = workload()
    if short:
        tasks, episodes = dict([next(iter(tasks.items()))]), 2
    unskipping = {task: partial(rendering_every_step, env_fn) for task, env_fn in tasks.items()}

    def policy(observations, tasks):
        time.sleep(POLICY_SECONDS)
        return act(observations, tasks)

    rounds = []

    def seconds():
        times, lengths = [], []
        for loop, given in ((ours, tasks), (ours, unskipping), (usual_loop, tasks)):
            began = time.perf_counter()
            lengths.append(loop(given, policy, episodes))
            times.append(time.perf_counter() - began)
        assert lengths[0] == lengths[1] == lengths[2]
        rounds.append(times)
        return times[0]

    measure(seconds, rounds=3 if workload is arms and not short else 1)
    report(
        "run_episodes with tasks, cameras and chunks",
        "stand-in" if workload is arms else "panda-gym",
        seconds=means([each[0] for each in rounds]),
        vs_usual_loop=means([usual / own for own, _, usual in rounds]),
        rendering_every_step=means([usual / own for _, own, usual in rounds]),
    )
