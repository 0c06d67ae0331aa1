"""SB3's and sb3-contrib's models in run_episodes, against their own predict in a plain loop."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from fastenv import adapt, games, run_episodes
from rollout_envs import FORKED, cartpole, plain_loop, played_by, scores
from toy_games import tictactoe

both_ways = pytest.mark.parametrize("way", ["policy", "agent"])


class Echo(gym.Env):
    """Pays the action, so that a return shows any change in what the model does."""

    observation_space = gym.spaces.Box(-9, 9, (3,))
    action_space = gym.spaces.Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 2 + seed % 5
        return self.show(), {}

    def step(self, action):
        self.left -= 1
        return self.show(), float(action[0]), not self.left, False, {}

    def show(self):
        return self.np_random.uniform(-9, 9, 3).astype(np.float32)


class Doors(Echo):
    """Only one door is open at a time, and it says which in its info."""

    action_space = gym.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.open()

    def step(self, action):
        return *super().step([action == self.door])[:4], self.open()

    def open(self):
        self.door = self.np_random.integers(5)
        return {"action_mask": np.arange(5) == self.door}


class DoorsWithMethod(Doors):
    def open(self):
        super().open()
        return {}

    def action_masks(self):
        return [door == self.door for door in range(5)]


def returns(found):
    return [each[1] for each in found]


@both_ways
def test_a_model_plays_with_its_normalisation(way):
    envs = VecNormalize(DummyVecEnv([Echo]))
    envs.obs_rms.mean += 5
    model = PPO("MlpPolicy", envs, seed=0, device="cpu")

    def act(observation):
        return model.predict(envs.normalize_obs(observation), deterministic=True)[0]

    run = run_episodes(Echo, episodes=9, seed=0, num_envs=4, workers=0, **played_by(way, model))
    assert returns(scores(run)) == pytest.approx(returns(plain_loop(Echo, act, range(9))), abs=1e-6)


@pytest.mark.parametrize(
    ("way", "where"), [("policy", {"workers": 0}), ("policy", FORKED), ("agent", {"workers": 0})]
)
def test_a_recurrent_model_keeps_its_state_by_env(way, where):
    keywords = {"lstm_hidden_size": 8, "n_lstm_layers": 2, "ortho_init": False}
    model = RecurrentPPO("MlpLstmPolicy", Echo(), policy_kwargs=keywords, seed=0, device="cpu")

    def alone(seed, remembers):
        def act(observation):
            action, state[0] = model.predict(observation, state[0], deterministic=True)
            state[0] = state[0] if remembers else None
            return action

        state = [None]
        return plain_loop(Echo, act, [seed])[0][1]

    run = run_episodes(Echo, episodes=11, seed=0, num_envs=4, **played_by(way, model), **where)
    found = returns(scores(run))
    assert found == pytest.approx([alone(seed, True) for seed in range(11)], abs=1e-5)
    assert found != pytest.approx([alone(seed, False) for seed in range(11)], abs=1e-4)


@both_ways
@pytest.mark.parametrize("env_fn", [Doors, DoorsWithMethod])
def test_a_maskable_model_gets_its_masks(way, env_fn):
    model = MaskablePPO("MlpPolicy", env_fn(), device="cpu")
    options = {"num_envs": 4, "workers": 0, "max_episode_steps": 4, **played_by(way, model)}
    for episode in run_episodes(env_fn, episodes=9, **options):
        assert episode.reward == episode.length
        assert episode.info.keys() <= {"action_mask"}


def test_a_maskable_model_needs_masks():
    model = MaskablePPO("MlpPolicy", cartpole(), device="cpu")
    with pytest.raises(TypeError, match="action_masks"):
        next(run_episodes(cartpole, model.predict, workers=0))


def test_a_model_that_samples_is_exact_as_an_agent(monkeypatch):
    monkeypatch.setattr("fastenv._evaluation.players._SLICE_SECONDS", 0)
    model = PPO("MlpPolicy", Echo(), device="cpu")
    play = partial(run_episodes, Echo, agent_fn=lambda: model, episodes=6, seed=0, workers=0)
    sampled = scores(play(deterministic=False))
    assert scores(play(deterministic=False, num_envs=4)) == sampled != scores(play())


@both_ways
def test_a_maskable_model_plays_a_game_against_opponents(way):
    def env_fn():
        return games.with_opponents(tictactoe(), "random", learners="rotate")

    model = MaskablePPO("MultiInputPolicy", adapt(env_fn()), seed=0, device="cpu")
    run = run_episodes(env_fn, episodes=10, seed=0, workers=0, **played_by(way, model))
    # An illegal move would end a game sooner.
    assert min(each.length for each in run) >= 2
    assert run.summary().max == 1
