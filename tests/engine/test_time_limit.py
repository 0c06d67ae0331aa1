"""The option max_episode_steps gives what a TimeLimit gives."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

import fastenv.sb3
from async_envs import AsyncClock
from compare import assert_same
from placements import in_main_and_workers
from rigs import Clock


class MarksTruncation(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward - 10 * truncated, terminated, truncated, info


class Repeats(gym.Wrapper):
    def step(self, action):
        for _ in range(4):
            result = self.env.step(action)
            if result[2] or result[3]:
                break
        return result


class RepeatsInHelper(gym.Wrapper):
    repeat = Repeats.step

    def step(self, action):
        return self.repeat(action)


class ExtendsRepeats(Repeats):
    def step(self, action):
        return super().step(action)


class LoopsOverInfo(gym.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        for key in list(result[4]):
            del result[4][key]
        return result


@in_main_and_workers
def test_monitor_and_other_wrappers_see_the_truncation(where):
    def rollout(**keywords):
        envs = make_vec_env("Pendulum-v1", 3, seed=0, wrapper_class=MarksTruncation, **keywords)
        envs.reset()
        steps = [envs.step(np.zeros((3, 1), np.float32)) for _ in range(11)]
        envs.close()
        episodes = [info.get("episode", {}) for *_, infos in steps for info in infos]
        return [step[:3] for step in steps], [(e["r"], e["l"]) for e in episodes if e]

    options = {"max_episode_steps": 5, **where}
    found = rollout(vec_env_cls=fastenv.sb3.VecEnv, vec_env_kwargs=options)
    assert_same(found, rollout(env_kwargs={"max_episode_steps": 5}))
    assert len(found[1]) == 6


def test_a_wrapper_beneath_a_monitor_sees_it_too():
    factories = [lambda: Monitor(LoopsOverInfo(MarksTruncation(Clock())))]
    with fastenv.VectorEnv(factories, workers=0, max_episode_steps=1) as envs:
        envs.reset()
        assert envs.step([0])[4]["episode"]["r"][0] == -9


@pytest.mark.parametrize("base", [Clock, AsyncClock])
@pytest.mark.parametrize(
    ("wrappers", "frames", "recorded"),
    [
        ([gym.wrappers.RecordEpisodeStatistics], 2, 2),
        ([Repeats, Monitor], 8, 2),  # The last step keeps all its frames.
        ([RepeatsInHelper, Monitor], 8, 2),
        ([ExtendsRepeats, Monitor], 8, 2),
        ([Monitor, Repeats], 5, 5),  # As with a TimeLimit beneath them, it ends at the first.
    ],
)
def test_the_limit_counts_the_batchs_steps(base, wrappers, frames, recorded):
    def make():
        env = base(length=100)
        for wrap in wrappers:
            env = wrap(env)
        return env

    with fastenv.VectorEnv([make], workers=0, max_episode_steps=2) as envs:
        for _ in range(2):
            envs.reset()
            first, last = map(envs.step, [[0], [0]])
            assert (first[3][0], last[3][0], last[0][0, 0, 2]) == (False, True, frames)
            assert last[4]["episode"]["l"][0] == recorded
