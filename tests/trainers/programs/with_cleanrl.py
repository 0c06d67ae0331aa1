"""CleanRL's scripts are not in its package. This makes the calls to the envs that they make."""

import numpy as np

import outcomes

outcomes.shorten_episodes()

# The recipe goes here.

rng, transitions, logged = np.random.default_rng(0), [], []
sums, returns = np.zeros(envs.num_envs), []
envs.reset(seed=0)
for _ in range(300):
    actions = rng.integers(envs.single_action_space.n, size=envs.num_envs)
    obs, rewards, terminated, truncated, infos = envs.step(actions)
    last = [infos["final_obs"][env_id] for env_id in np.flatnonzero(truncated)]
    transitions.append((obs, rewards, terminated, truncated, last))
    logged.extend(episodic_returns(infos))
    sums += rewards
    returns.extend(sums[terminated | truncated])
    sums[terminated | truncated] = 0
    assert rewards.all()  # A step that only resets an env would pay nothing.
assert logged == returns
assert min(returns) < max(returns) == 25
outcomes.save(outcomes.steps_in_fastenv(envs), [transitions, logged])
