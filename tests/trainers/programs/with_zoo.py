import sys
from pathlib import Path
from unittest import mock

import numpy as np
from rl_zoo3.exp_manager import ExperimentManager

import outcomes

outcomes.shorten_episodes()
sys.argv += ["--algo", "ppo", "--env", "CartPole-v1", "--seed", "0", "--n-timesteps", "2048"]
sys.argv += ["--eval-freq", "1024", "--hyperparams", "normalize:True", "n_epochs:2"]
learn = mock.patch.object(
    ExperimentManager, "learn", autospec=True, side_effect=ExperimentManager.learn
).start()

# The recipe goes here.

_, model = learn.call_args.args
logs = Path("logs/ppo/CartPole-v1_1")
episodes = [
    [line.split(",")[:2] for line in path.read_text().splitlines()[1:]]
    for path in sorted(logs.glob("*.monitor.csv"))
]
assert len(episodes) == 8
evaluations = np.load(logs / "evaluations.npz")["results"]
weights = outcomes.arrays(model.policy.state_dict())
outcomes.save(outcomes.steps_in_fastenv(model.env.unwrapped), [weights, episodes, evaluations])
