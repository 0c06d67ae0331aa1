"""Workers beside a learner that has initialised CUDA.

It needs a GPU, so only `pytest tests/backends/beside_cuda.py` collects it.
"""

import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import fastenv
import fastenv.sb3
from compare import assert_same
from trainees import ACTIONS, IMAGE, MIXED, VECTOR, assert_trains_alike, build, noise

# SB3 advises against a GPU for so small a network.
pytestmark = pytest.mark.filterwarnings("ignore:You are trying to run PPO on the GPU")

cartpole = partial(gym.make, "CartPole-v1")


@pytest.fixture(autouse=True)
def cuda_in_use():
    held = torch.ones(1000, device="cuda")
    yield
    assert held.sum().item() == 1000


class OnGpu(gym.Env):
    """Its observations are large enough to be leased."""

    observation_space = gym.spaces.Box(0, np.inf, (100, 100), np.float32)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = torch.full((100, 100), float(self.np_random.integers(9)), device="cuda")
        return self.state.cpu().numpy(), {}

    def step(self, action):
        self.state += int(action)
        return self.state.cpu().numpy(), 1.0, False, False, {}

    def sees_gpu(self):
        return torch.cuda.is_available()


def rollout(envs):
    envs.action_space.seed(0)
    results = [envs.reset(seed=0), *(envs.step(envs.action_space.sample()) for _ in range(40))]
    envs.close()
    return results


@pytest.mark.parametrize(
    ("env_fn", "method"),
    [
        (cartpole, "fork"),
        (cartpole, "forkserver"),
        (cartpole, None),
        (OnGpu, None),
        (OnGpu, "spawn"),
    ],
)
def test_rollouts_equal_gymnasiums(env_fn, method):
    found = rollout(fastenv.VectorEnv([env_fn] * 4, workers=2, start_method=method))
    assert_same(found, rollout(gym.vector.SyncVectorEnv([env_fn] * 4)))


def test_leased_observations_reach_the_gpu():
    with fastenv.VectorEnv([OnGpu] * 2, workers=1) as envs:
        first = envs.reset(seed=0)[0].copy()
        moved = [torch.as_tensor(envs.step([1, 1])[0], device="cuda") for _ in range(10)]
    for steps, tensor in enumerate(moved, 1):
        assert_same(tensor.cpu().numpy(), first + steps)


def test_a_worker_is_rebuilt():
    with fastenv.VectorEnv([OnGpu] * 2, workers=2, on_failure="restart") as envs:
        expected = envs.reset(seed=0)[0]
        os.kill(envs.worker_pids[0], signal.SIGKILL)
        assert envs.step([0, 0])[3].tolist() == [True, False]
        assert_same(envs.reset(seed=0)[0], expected)


def test_each_worker_sees_its_own_devices():
    devices = [{"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_VISIBLE_DEVICES": ""}]
    with fastenv.VectorEnv([OnGpu] * 2, worker_env=devices) as envs:
        assert envs.call("sees_gpu") == (True, False)


def trained(vec_env_cls):
    envs = make_vec_env(cartpole, 4, seed=0, vec_env_cls=vec_env_cls)
    model = PPO("MlpPolicy", envs, n_steps=32, seed=0, device="cuda").learn(512)
    envs.close()
    return model


def test_ppo_learns_the_same_weights_and_is_evaluated():
    model = trained(fastenv.sb3.VecEnv)
    for ours, theirs in zip(
        model.policy.parameters(), trained(None).policy.parameters(), strict=True
    ):
        assert torch.equal(ours, theirs)
    run = fastenv.run_episodes(cartpole, model, episodes=6, seed=0, num_envs=2)
    assert sorted(episode.seed for episode in run) == list(range(6))


@pytest.mark.parametrize(
    ("env_fn", "wrap", "policy"),
    [
        *((noise(VECTOR, actions), VecNormalize, None) for actions in ACTIONS),
        (noise(IMAGE, "discrete"), partial(VecFrameStack, n_stack=4), "CnnPolicy"),
        (noise(MIXED), None, None),
    ],
)
def test_accelerate_changes_nothing(env_fn, wrap, policy, capsys):
    # Without this, two runs of SB3 itself differ in the gradients of a convolution.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        classes = partial(fastenv.sb3.VecEnv, workers=2)
        assert_trains_alike(partial(build, env_fn, wrap, classes, policy=policy, device="cuda"))
    assert "does not accelerate" not in capsys.readouterr().out
