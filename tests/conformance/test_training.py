"""Seeded training ends with exactly the weights that it reaches on DummyVecEnv."""

from contextlib import closing
from functools import partial

import pytest
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO, SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import fastenv.sb3
from compare import assert_same
from placements import IN_MAIN, IN_WORKERS
from scripted import MaskedPick, Reach

pytestmark = pytest.mark.slow


def small(**more):
    """A new dict each time, as SAC writes into ``policy_kwargs``."""
    return {
        "seed": 3,
        "device": "cpu",
        "batch_size": 32,
        "policy_kwargs": {"net_arch": [16]},
    } | more


@pytest.fixture(autouse=True)
def one_torch_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def ppo(envs):
    return PPO("MlpPolicy", envs, **small(n_steps=32, n_epochs=2))


def wrapped_ppo(envs):
    return ppo(VecNormalize(VecFrameStack(envs, 2)))


def maskable_ppo(envs):
    return MaskablePPO("MlpPolicy", envs, **small(n_steps=32, n_epochs=2))


def sac_with_her(envs):
    return SAC(
        "MultiInputPolicy",
        envs,
        replay_buffer_class=HerReplayBuffer,
        replay_buffer_kwargs={"copy_info_dict": True},
        buffer_size=600,
        learning_starts=60,
        train_freq=4,
        **small(),
    )


def weights(model):
    return {name: tensor.numpy().copy() for name, tensor in model.policy.state_dict().items()}


@pytest.mark.parametrize(
    ("make_model", "env_id", "env_kwargs"),
    [
        (ppo, "CartPole-v1", {"max_episode_steps": 20}),
        (wrapped_ppo, "Pendulum-v1", {"max_episode_steps": 20}),
        (maskable_ppo, MaskedPick, {}),
        (sac_with_her, Reach, {}),
    ],
    ids=["PPO", "PPO-wrapped", "MaskablePPO", "SAC-HER"],
)
def test_training_reaches_the_references_weights(make_model, env_id, env_kwargs):
    def train(batch_class, options):
        make = partial(make_vec_env, env_id, n_envs=3, env_kwargs=env_kwargs)
        with closing(make(vec_env_cls=batch_class, vec_env_kwargs=options)) as envs:
            model = make_model(envs)
            untrained = weights(model)
            trained = weights(model.learn(288))
        assert any((trained[name] != untrained[name]).any() for name in trained)
        return trained

    expected = train(DummyVecEnv, {})
    for options in (IN_MAIN, IN_WORKERS):
        assert_same(train(fastenv.sb3.VecEnv, options), expected)


def test_evaluate_policy_reports_the_references_episodes():
    model = ppo("CartPole-v1")

    def evaluate(batch_class, options):
        envs = make_vec_env("CartPole-v1", 3, 4, vec_env_cls=batch_class, vec_env_kwargs=options)
        with closing(envs):
            return evaluate_policy(model, envs, n_eval_episodes=7, return_episode_rewards=True)

    expected = evaluate(DummyVecEnv, {})
    assert len(expected[0]) == 7
    for options in (IN_MAIN, IN_WORKERS):
        assert_same(evaluate(fastenv.sb3.VecEnv, options), expected)


def test_ppo_learns_cartpole_after_a_one_line_change(tmp_path):
    with make_vec_env("CartPole-v1", n_envs=16, vec_env_cls=fastenv.sb3.VecEnv) as envs:
        model = PPO("MlpPolicy", envs, n_steps=32, batch_size=256, learning_rate=2e-3, seed=0)
        before, _ = evaluate_policy(model, envs, n_eval_episodes=16, deterministic=False)
        model.learn(10_000).save(tmp_path / "model")
        after, _ = evaluate_policy(PPO.load(tmp_path / "model", envs), envs, n_eval_episodes=16)
    assert before < 50
    assert after > 150
