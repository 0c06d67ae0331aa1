"""Snapshots through SB3's and Gymnasium's vector wrappers."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import vector
from stable_baselines3.common import vec_env
from stable_baselines3.common.envs import FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.monitor import load_results

import fastenv
from fastenv import SnapshotError
from state_envs import digest


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=6)


class Pictures(FakeImageEnv):
    def __init__(self):
        super().__init__(screen_height=36, screen_width=36)
        self.observation_space.seed(0)


class Bonus(vec_env.VecEnvWrapper):
    """Has state, and leaves the observations alone."""

    count = 0

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        self.count += 1
        return observations, rewards + self.count, dones, infos


class Drift(Bonus):
    def step_wait(self):
        observations, *rest = super().step_wait()
        observations += self.count
        return observations, *rest


class KnownDrift(Drift):
    def get_snapshot_observations(self, observations):
        return observations + self.count


class Counting(gym.vector.VectorObservationWrapper):
    count = 0

    def observations(self, observations):
        self.count += 1
        return observations + self.count


def sb3(factory=cartpole, **options):
    return fastenv.sb3.VecEnv([factory] * 2, **{"workers": 0, **options})


def gymnasium(factory=cartpole):
    return fastenv.VectorEnv([factory] * 2, workers=0)


def rooms():
    return SimpleMultiObsEnv(random_start=False)


STACKS = {
    "frames": lambda: vec_env.VecFrameStack(sb3(workers=1), 4),
    "normalized": lambda: vec_env.VecNormalize(vec_env.VecFrameStack(vec_env.VecMonitor(sb3()), 2)),
    "checked": lambda: vec_env.VecFrameStack(vec_env.VecCheckNan(vec_env.VecNormalize(sb3())), 2),
    "pictures": lambda: vec_env.VecTransposeImage(vec_env.VecFrameStack(sb3(Pictures), 2)),
    "dict": lambda: vec_env.VecExtractDictObs(vec_env.VecFrameStack(sb3(rooms), 2), "vec"),
    "own": lambda: KnownDrift(Bonus(sb3())),
    "gymnasium": lambda: vector.RecordEpisodeStatistics(
        vector.NormalizeReward(vector.NormalizeObservation(gymnasium()))
    ),
    "gymnasium, stateless": lambda: vector.DictInfoToList(
        vector.TransformObservation(
            vector.ClipReward(vector.ReshapeObservation(gymnasium(), (2, 2)), 0, 0.5),
            lambda observations: observations * 2,
        )
    ),
}


def play(envs, steps):
    return [digest(envs.step(np.array([step % 2, 1]))) for step in range(steps)]


@pytest.mark.parametrize("name", STACKS)
def test_wrappers_go_on_with_their_batch(tmp_path, name):
    envs, others = STACKS[name](), STACKS[name]()
    envs.reset()
    last = play(envs, 9)[-1][0]
    is_sb3 = isinstance(envs, vec_env.VecEnv)
    (envs.snapshot() if is_sb3 else fastenv.snapshot(envs)).save(tmp_path / "saved")
    expected = play(envs, 15)
    for each in (envs, others):
        restore = each.restore if is_sb3 else lambda path, each=each: fastenv.restore(each, path)
        assert digest(restore(tmp_path / "saved")) == last
        assert play(each, 15) == expected
        each.close()


def test_a_monitor_goes_on_writing_its_own_file(tmp_path):
    envs = vec_env.VecMonitor(sb3(), str(tmp_path / "run"))
    envs.reset()
    play(envs, 2)
    snapshot = envs.snapshot()
    for _ in range(2):
        envs.restore(snapshot)
        play(envs, 4)
    envs.close()
    assert list(load_results(str(tmp_path))["l"]) == [6] * 4


def test_a_wrapper_whose_last_observations_are_unknown_is_refused_and_unharmed():
    noisy = vector.TransformObservation(gymnasium(), lambda given: given + np.random.rand())
    for envs, words in [
        (Drift(sb3()), "Drift.*get_snapshot_observations"),
        (Counting(gymnasium()), "Counting.*get_snapshot_observations"),
        (noisy, "np.random.rand"),
    ]:
        envs.reset()
        count = getattr(envs, "count", None)
        pytest.raises(SnapshotError, fastenv.snapshot, envs).match(words)
        assert getattr(envs, "count", None) == count
        envs.close()


def test_a_snapshot_of_other_wrappers_changes_nothing():
    def started(wrap):
        envs = wrap(sb3())
        envs.seed(0)
        envs.reset()
        return envs

    envs, twin = (started(lambda batch: vec_env.VecFrameStack(batch, 2)) for _ in range(2))
    for wrap, words in [
        (lambda batch: batch, "without VecFrameStack"),
        (vec_env.VecNormalize, "VecNormalize, but"),
        (lambda batch: vec_env.VecFrameStack(batch, 3), "observation shape"),
    ]:
        other = started(wrap)
        play(other, 3)
        pytest.raises(SnapshotError, envs.restore, other.snapshot()).match(words)
    pytest.raises(SnapshotError, envs.snapshot, 0).match("whole batch")
    assert play(envs, 9) == play(twin, 9)
    assert envs.unwrapped.restore(envs.snapshot()).shape == (2, 4)
    pytest.raises(TypeError, fastenv.snapshot, vec_env.DummyVecEnv([cartpole])).match("DummyVec")
