"""SB3's PPO as a contender. A turn is one iteration: a rollout, and then the updates on it.

SB3 is imported only in the processes that train, so other benchmarks do not wait for torch.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium as gym

from fastenv.cli.bench.contenders import Contender
from fastenv.cli.bench.steppers import SEED
from workloads import Workload


class Task(NamedTuple):
    make_env: Callable[[], gym.Env]
    num_envs: int
    policy: str
    hyperparameters: dict
    device: str = "cpu"

    @property
    def workload(self):
        return Workload(self.make_env, self.num_envs)

    def with_defaults(self):
        """SB3's batches of 64 and ten epochs, which set the ratio of updates to env steps.

        The rollout is shorter than SB3's, which does not change that ratio.
        """
        return self._replace(hyperparameters={"n_steps": self.hyperparameters["n_steps"] // 4})

    def shortened(self):
        brief = {"n_steps": 4, "batch_size": 8, "n_epochs": 1}
        return self._replace(num_envs=2, hyperparameters=self.hyperparameters | brief)


_MLP = {"n_steps": 128, "batch_size": 512, "n_epochs": 5}
_CNN = {"n_steps": 32, "batch_size": 256, "n_epochs": 4}
_pong = partial(gym.make, "ale_py:ALE/Pong-v5", frameskip=1, repeat_action_probability=0.0)
TASKS = {
    "cartpole": Task(partial(gym.make, "CartPole-v1"), 16, "MlpPolicy", _MLP),
    "cheetah": Task(partial(gym.make, "HalfCheetah-v5"), 16, "MlpPolicy", _MLP),
    "atari": Task(_pong, 8, "CnnPolicy", _CNN),
}
CLASSES = {"fastenv.sb3.VecEnv": "fastenv", "DummyVecEnv": "peer", "SubprocVecEnv": "peer"}


def learners(task, jobs=1):
    """fastenv's first. One of several ``jobs`` takes only its share of torch's threads."""
    return [
        Contender(name, role, partial(Learner, task, name, jobs=jobs))
        for name, role in CLASSES.items()
    ]


def accelerated(task, class_name):
    build = partial(Learner, task, class_name, is_accelerated=True)
    return Contender(f"accelerate, {class_name}", "fastenv", build)


def make_envs(task, class_name, factory, num_envs):
    """As SB3's users do: each env in a ``Monitor``, and the batch normalized or stacked."""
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
    return vec_env.VecNormalize(env_util.make_vec_env(factory, num_envs, SEED, **keywords))


class Learner:
    def __init__(self, task, class_name, factory, num_envs, jobs=1, is_accelerated=False):
        import torch
        from stable_baselines3 import PPO

        from fastenv.sb3 import accelerate

        envs = make_envs(task, class_name, factory, num_envs)
        if jobs > 1:
            torch.set_num_threads(max(torch.get_num_threads() // jobs, 1))
        self._model = PPO(task.policy, envs, seed=SEED, device=task.device, **task.hyperparameters)
        if is_accelerated:
            accelerate(self._model)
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
