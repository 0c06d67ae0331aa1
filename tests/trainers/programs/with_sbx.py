import jax
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

import outcomes

outcomes.shorten_episodes()

# The recipe goes here.

weights = jax.tree.leaves([model.policy.actor_state.params, model.policy.vf_state.params])
later = type(envs)(env_fns)  # Its workers start once JAX has its threads.
later.seed(1)
returns = evaluate_policy(model, later, return_episode_rewards=True, warn=False)
outcomes.save(outcomes.steps_in_fastenv(envs), [list(map(np.array, weights)), returns])
