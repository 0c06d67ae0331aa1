import numpy as np
import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

import outcomes

outcomes.shorten_episodes()
np.random.seed(0)
torch.manual_seed(0)

# The recipe goes here.

net = Net(state_shape=4, action_shape=2, hidden_sizes=[16])
policy = DiscreteQLearningPolicy(model=net, action_space=envs.action_space[0], eps_training=0.3)
algorithm = DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-3))
buffer = VectorReplayBuffer(4000, len(envs))
collector = Collector(algorithm, envs, buffer, exploration_noise=True)
test_envs = type(envs)(env_fns)
test_envs.seed(100)
result = algorithm.run_training(
    OffPolicyTrainerParams(
        training_collector=collector,
        test_collector=Collector(algorithm, test_envs),
        test_step_num_episodes=10,
        max_epochs=2,
        epoch_num_steps=1024,
        collection_step_num_env_steps=64,
        update_step_num_gradient_steps_per_sample=0.1,
    )
)
values = [outcomes.arrays(net.state_dict()), buffer.obs, result.best_reward]
outcomes.save(outcomes.steps_in_fastenv(envs), values)
