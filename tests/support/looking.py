"""An env that observes one number, for tests of what an env can see."""

import gymnasium as gym
import numpy as np

import fastenv


class Looker(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def look(self):
        return 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.array([self.look()], np.float64), {}

    def step(self, action):
        return np.array([self.look()], np.float64), 0.0, False, False, {}


def looks(env_fns, steps=0, cls=fastenv.VectorEnv, seed=0, **options):
    """What each env observes after a reset and so many steps."""
    envs = cls(env_fns, **options)
    try:
        if isinstance(envs, gym.vector.VectorEnv):
            observations = envs.reset(seed=seed)[0]
        else:
            envs.seed(seed)
            observations = envs.reset()
        for _ in range(steps):
            observations = envs.step(np.zeros(envs.num_envs, int))[0]
    finally:
        envs.close()
    return observations[:, 0].tolist()
