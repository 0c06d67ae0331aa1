from skrl.utils import set_seed
from skrl.utils.runner.torch import Runner

import outcomes

outcomes.shorten_episodes()
set_seed(0)

# The recipe goes here.


def network(kind, output):
    layers = {"name": "net", "input": "OBSERVATIONS", "layers": [16], "activations": "tanh"}
    return {"class": kind, "network": [layers], "output": output}


models = {
    "separate": True,
    "policy": network("CategoricalMixin", "ACTIONS"),
    "value": network("DeterministicMixin", "ONE"),
}
runner = Runner(
    env,
    {
        "seed": 0,
        "models": models,
        "memory": {"class": "RandomMemory", "memory_size": -1},
        "agent": {"class": "PPO", "rollouts": 64},
        "trainer": {"class": "SequentialTrainer", "timesteps": 256, "headless": True},
    },
)
runner.run("train")
weights = [outcomes.arrays(model.state_dict()) for model in runner.agent.models.values()]
outcomes.save(outcomes.steps_in_fastenv(envs), weights)
