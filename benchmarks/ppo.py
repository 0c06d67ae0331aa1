"""SB3's PPO as a contender. A turn is one iteration: a rollout, and then the updates on it.

SB3 is imported only in the processes that train, so other benchmarks do not wait for torch.
"""

import time
from functools import partial
from typing import NamedTuple

import gymnasium as gym

from fastenv.cli.bench.contenders import Contender
from fastenv.cli.bench.steppers import SEED
from workloads import Workload


class Task(NamedTuple):
    env_id: str
    num_envs: int
    policy: str
    hyperparameters: dict
    device: str = "cpu"

    @property
    def workload(self):
        return Workload(partial(gym.make, self.env_id), self.num_envs)

    def shortened(self):
        brief = {"n_steps": 4, "batch_size": 8, "n_epochs": 1}
        return self._replace(num_envs=2, hyperparameters=self.hyperparameters | brief)


# Only the rollouts are shorter than usual. The ratio of updates to env steps is set by the
# minibatch and the epochs: SB3's defaults, and for Pong the values that are usual on Atari.
TASKS = {
    "cartpole": Task("CartPole-v1", 8, "MlpPolicy", {"n_steps": 128}),
    "cheetah": Task("HalfCheetah-v5", 16, "MlpPolicy", {"n_steps": 64}),
    "pong": Task(
        "ale_py:PongNoFrameskip-v4",
        8,
        "CnnPolicy",
        {
            "n_steps": 32,
            "batch_size": 256,
            "n_epochs": 4,
            "learning_rate": 2.5e-4,
            "clip_range": 0.1,
            "ent_coef": 0.01,
        },
    ),
}
CLASSES = {"fastenv.sb3.VecEnv": "fastenv", "DummyVecEnv": "peer", "SubprocVecEnv": "peer"}


def learners(task, jobs=1):
    """fastenv's first. One of several ``jobs`` takes only its share of torch's threads."""
    return [
        Contender(name, role, partial(Learner, task, name, jobs)) for name, role in CLASSES.items()
    ]


def make_envs(task, class_name, factory, num_envs):
    """As SB3's users do, so each env is in a ``Monitor``."""
    from stable_baselines3.common import env_util, vec_env

    from fastenv.sb3 import VecEnv

    keywords = {
        "vec_env_cls": getattr(vec_env, class_name) if CLASSES[class_name] == "peer" else VecEnv,
        "vec_env_kwargs": {"start_method": "fork"} if class_name == "SubprocVecEnv" else {},
    }
    if task.policy == "CnnPolicy":
        return vec_env.VecFrameStack(
            env_util.make_atari_env(factory, num_envs, SEED, **keywords), 4
        )
    return env_util.make_vec_env(factory, num_envs, SEED, **keywords)


class Learner:
    def __init__(self, task, class_name, jobs, factory, num_envs):
        import torch
        from stable_baselines3 import PPO

        envs = make_envs(task, class_name, factory, num_envs)
        if jobs > 1:
            torch.set_num_threads(max(torch.get_num_threads() // jobs, 1))
        self._model = PPO(task.policy, envs, seed=SEED, device=task.device, **task.hyperparameters)
        self._details = {"torch_threads": torch.get_num_threads()}
        self._model.collect_rollouts = partial(self._timed_rollout, self._model.collect_rollouts)

    def _timed_rollout(self, collect, *args, **kwargs):
        began = time.perf_counter()
        result = collect(*args, **kwargs)
        self._details["rollout_seconds"] = time.perf_counter() - began
        return result

    def steps_per_second(self, start_at, stop_at):
        model = self._model
        began, first = time.perf_counter(), model.num_timesteps
        model.learn(model.n_steps * model.n_envs, reset_num_timesteps=False)
        self._details["seconds"] = seconds = time.perf_counter() - began
        return (model.num_timesteps - first) / seconds

    def details(self):
        return self._details

    def close(self):
        self._model.env.close()
