"""A run that is saved and loaded ends with the weights of one that was never stopped."""

import os
import random
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

from fastenv import SnapshotError
from fastenv.sb3 import VecEnv, load_run, save_run

ROOT = Path(__file__).parents[2]
TOTAL, STOP = 64, 32


class Windy(gym.Wrapper):
    """Draws from the global generators."""

    def __init__(self):
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=7))

    def step(self, action):
        return self.env.step(action + np.random.normal() + random.random())


class Masked(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=7))

    def action_masks(self):
        return np.array([True, self.unwrapped.state[0] > 0])


def pictures():
    env = FakeImageEnv(screen_height=36, screen_width=36)
    env.observation_space.seed(0)
    return env


def batch(factory, workers=0):
    return VecEnv([factory] * 2, "fork", workers=workers)


def small(algorithm, policy="MlpPolicy", **keywords):
    keywords |= {"seed": 0, "learning_rate": lambda left: left / 100}
    return lambda envs: algorithm(policy, envs, policy_kwargs={"net_arch": [8]}, **keywords)


ON = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}
OFF = {"learning_starts": 20, "batch_size": 8, "buffer_size": 48}
NOISE = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))
HER = {**OFF, "replay_buffer_class": HerReplayBuffer}
RUNS = {
    "ppo": (
        lambda: VecNormalize(VecFrameStack(batch(Windy, 2), 2)),
        small(PPO, **ON),
    ),
    "ppo, sde": (lambda: batch(Windy), small(PPO, use_sde=True, **ON)),
    "a2c, images": (
        lambda: batch(pictures),
        small(A2C, "CnnPolicy", n_steps=8),
    ),
    "recurrent": (lambda: batch(Masked), small(RecurrentPPO, "MlpLstmPolicy", **ON)),
    "maskable": (lambda: batch(Masked), small(MaskablePPO, **ON)),
    "sac, sde": (
        lambda: VecNormalize(batch(Windy)),
        small(SAC, use_sde=True, train_freq=4, **OFF),
    ),
    "td3, noise": (
        lambda: batch(Windy),
        small(TD3, action_noise=NOISE, **OFF),
    ),
    "dqn, warming up": (
        lambda: batch(Masked),
        small(DQN, **OFF | {"learning_starts": 44}),
    ),
    "her": (
        lambda: batch(lambda: BitFlippingEnv(3, max_steps=3)),
        small(DQN, "MultiInputPolicy", **HER),
    ),
}


class Calling(BaseCallback):
    def __init__(self, moment, function):
        super().__init__()
        self.moment, self.function = moment, function

    def at(self, moment):
        is_due = moment == self.moment and self.model.num_timesteps == STOP
        return self.function(self.model) if is_due else None

    def _on_rollout_start(self):
        self.at("start")

    def _on_rollout_end(self):
        self.at("end")

    def _on_step(self):
        return self.at("step") is not False


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).tolist()


def started(name="ppo, sde"):
    make_envs, make_model = RUNS[name]
    return make_model(make_envs())


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_exactly(tmp_path, name):
    path = tmp_path / "run"
    straight = started(name).learn(TOTAL)
    saving = started(name).learn(TOTAL, Calling("start", lambda model: save_run(model, path)))
    loaded = load_run(path, RUNS[name][0]())
    save_run(loaded, path)
    resumed = load_run(path, RUNS[name][0]())
    assert type(resumed) is type(straight)
    assert weights(resumed) != weights(straight)
    resumed.learn(TOTAL - STOP, reset_num_timesteps=False)
    assert weights(resumed) == weights(saving) == weights(straight)
    for model in (straight, saving, loaded, resumed):
        model.env.close()


@pytest.mark.parametrize("steps", [0, STOP])
def test_a_run_that_is_saved_outside_learn(tmp_path, steps):
    straight = started("td3, noise")
    if steps:
        straight.learn(steps)
    save_run(straight, tmp_path / "run")
    straight.learn(STOP, reset_num_timesteps=False)
    resumed = load_run(tmp_path / "run", batch(Windy))
    assert weights(resumed.learn(STOP, reset_num_timesteps=False)) == weights(straight)
    assert np.array_equal(resumed.env.reset(), straight.env.reset())  # It is not seeded again.


def test_sb3_alone_reads_the_file_and_what_a_loaded_model_saves(tmp_path):
    model = started().learn(TOTAL, Calling("start", lambda m: save_run(m, tmp_path / "run.zip")))
    loaded = load_run(tmp_path / "run.zip", model.env)
    loaded.save(tmp_path / "model.zip")
    for name in ("run.zip", "model.zip"):
        assert weights(PPO.load(tmp_path / name)) == weights(loaded)
        assert b"fastenv" not in zipfile.Path(tmp_path / name, "data").read_bytes()


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
@pytest.mark.parametrize("plays_first", [False, True])
def test_monitor_files_end_as_those_of_a_run_that_never_stopped(tmp_path, plays_first):
    def monitored(name):
        keywords = {"vec_env_cls": VecEnv, "vec_env_kwargs": {"workers": 1}}
        envs = make_vec_env(Masked, 2, 0, monitor_dir=tmp_path / name / "each", **keywords)
        return VecMonitor(envs, str(tmp_path / name))

    def episodes(folder):
        return sorted(load_results(str(tmp_path / folder))["l"])

    small(PPO, **ON)(monitored("straight")).learn(3 * STOP).env.close()
    model = small(PPO, **ON)(monitored("stopped"))
    for stop in range(2):
        save_run(model.learn(STOP, reset_num_timesteps=False), tmp_path / "run")
        model.learn(STOP, reset_num_timesteps=False).env.close()  # These are played again.
        envs = monitored("stopped")
        if plays_first and stop:
            small(PPO, **ON)(envs).learn(16)
        for _ in range(2):
            model = load_run(tmp_path / "run", envs)
    model.learn(STOP, reset_num_timesteps=False).env.close()
    for folder in ("", "/each"):
        assert episodes(f"stopped{folder}") == episodes(f"straight{folder}") + [7, 7] * plays_first


def interrupt(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("name", ["ppo, sde", "td3, noise"])
def test_a_moment_from_which_the_run_cannot_go_on_is_refused(tmp_path, name):
    def save(model):
        save_run(model, tmp_path / "run")

    for moment in ("step", "end"):
        refusal = pytest.raises(SnapshotError, started(name).learn, TOTAL, Calling(moment, save))
        refusal.match("_on_rollout_start")
    stopped = started(name).learn(STOP, Calling("step", lambda _: False))
    pytest.raises(SnapshotError, save, stopped).match("was stopped")
    interrupted = started(name)
    pytest.raises(KeyboardInterrupt, interrupted.learn, TOTAL, Calling("end", interrupt))
    pytest.raises(SnapshotError, save, interrupted).match("was stopped")
    assert not os.listdir(tmp_path)


def test_what_is_not_a_whole_run_of_these_envs_is_refused(tmp_path):
    path, model = tmp_path / "run.zip", started().learn(16)
    save_run(model, path)
    data = path.read_bytes()
    model.save(tmp_path / "plain.zip")
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("fastenv/run.json", '{"version": 9}')
    at = data.index(b"fastenv-snapshot") + 99
    for content, words in [
        (b"", "not a saved run"),
        (data[:-99], "truncated"),
        (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], "damaged"),
        ((tmp_path / "plain.zip").read_bytes(), "not a saved run"),
        ((tmp_path / "newer").read_bytes(), "format 9.*upgrade"),
    ]:
        (tmp_path / "bad").write_bytes(content)
        pytest.raises(SnapshotError, load_run, tmp_path / "bad", model.env).match(words)
    for envs, words in [
        (VecNormalize(batch(Windy)), "without VecNormalize"),
        (VecEnv([Windy] * 3, workers=0), "batch of 2"),
        (batch(Windy, 1), "only with workers=0"),
    ]:
        pytest.raises(SnapshotError, load_run, path, envs).match(words)
        envs.close()
    pytest.raises(TypeError, load_run, path, DummyVecEnv([Windy])).match("fastenv.sb3.VecEnv")
    pytest.raises(TypeError, save_run, path, model).match("SB3 model")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    model = started("td3, noise").learn(8)
    (tmp_path / "run").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    pytest.raises(OSError, save_run, model, tmp_path / "run").match("No space")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "steps", "every"), [("ppo", 2048, 256), ("sac", 400, 140)])
def test_the_slurm_example(tmp_path, monkeypatch, algorithm, steps, every):
    """The job's script runs as SLURM runs it, with a stand-in for scontrol."""
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho scontrol "$@"\n')
    (tmp_path / "scontrol").chmod(0o755)
    folders = [str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def job(name):
        command = ["bash", "examples/resume.sbatch", "--run", tmp_path / name]
        command += f"--algorithm {algorithm} --steps {steps} --save-every {every}".split()
        return subprocess.Popen(
            command, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True
        )

    with job("straight.zip") as straight, job("stopped.zip") as stopped:
        assert stopped.stdout.readline().startswith("saved")
        if algorithm == "ppo":
            os.killpg(stopped.pid, signal.SIGTERM)  # Pre-emption signals the workers too.
        else:
            stopped.send_signal(signal.SIGUSR1)  # The time limit signals only the script.
        assert stopped.stdout.read().endswith("scontrol requeue 7\n")
        with job("stopped.zip") as resumed:
            assert resumed.stdout.read().startswith("resumed at step")
        straight.stdout.read()
    assert [each.returncode for each in (straight, stopped, resumed)] == [0, 75, 0]
    first, second = (load_from_zip_file(tmp_path / f"{n}.zip")[1] for n in ("straight", "stopped"))
    torch.testing.assert_close(first["policy"], second["policy"], rtol=0, atol=0)


def test_missing_folders_are_made(tmp_path):
    path = tmp_path / "runs/seed 0/run.zip"
    with batch(Windy) as envs:
        save_run(small(PPO, **ON)(envs).learn(16), path)
        assert load_run(path, envs).num_timesteps == 16
