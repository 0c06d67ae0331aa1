"""PPO in one file, in the style of CleanRL, on a fastenv batch. Needs torch.

python examples/ppo.py
"""

import argparse
from collections import deque

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import nn
from torch.distributions import Categorical

import fastenv

parser = argparse.ArgumentParser(description="PPO for flat observations and discrete actions.")
parser.add_argument("--env", default="CartPole-v1")
parser.add_argument("--steps", type=int, default=80_000, help="env steps, over all envs")
parser.add_argument("--num-envs", type=int, default=16)
parser.add_argument("--horizon", type=int, default=64, help="steps of each env between updates")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--minibatches", type=int, default=4)
parser.add_argument("--learning-rate", type=float, default=2e-3)
parser.add_argument("--gamma", type=float, default=0.98)
parser.add_argument("--gae-lambda", type=float, default=0.8)
parser.add_argument("--clip", type=float, default=0.2)
parser.add_argument("--entropy-weight", type=float, default=0.0)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.manual_seed(args.seed)
torch.set_num_threads(1)  # The networks are small, and the workers need the CPUs.

# In same-step mode every row of every step is a real transition, so none needs masking out.
envs = fastenv.make_vec(
    args.env,
    num_envs=args.num_envs,
    vector_kwargs={"autoreset_mode": AutoresetMode.SAME_STEP, "record_episodes": True},
)
(observation_size,) = envs.single_observation_space.shape


def network(outputs, last_gain):
    layers = [nn.Linear(observation_size, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


def floats(array):
    return torch.as_tensor(array, dtype=torch.float32)


actor = network(int(envs.single_action_space.n), last_gain=0.01)
critic = network(1, last_gain=1.0)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], eps=1e-5)

shape = (args.horizon, args.num_envs)
observations = torch.zeros(*shape, observation_size)
successors = torch.zeros_like(observations)
actions = torch.zeros(shape, dtype=torch.int64)
log_probs, rewards, terminals, endings = torch.zeros(4, *shape)
recent_rewards = deque(maxlen=20)

observation, _ = envs.reset(seed=args.seed)
updates = max(1, args.steps // (args.horizon * args.num_envs))
for update in range(updates):
    # Play.
    for t in range(args.horizon):
        observations[t] = floats(observation)
        with torch.no_grad():
            policy = Categorical(logits=actor(observations[t]))
            actions[t] = policy.sample()
            log_probs[t] = policy.log_prob(actions[t])
        observation, reward, terminated, truncated, info = envs.step(actions[t].numpy())
        rewards[t], terminals[t] = floats(reward), floats(terminated)
        endings[t] = floats(terminated | truncated)

        # Where an episode ended, `observation` already belongs to the next one.
        successors[t] = floats(observation)
        for env_id in np.flatnonzero(terminated | truncated):
            successors[t, env_id] = floats(info["final_obs"][env_id])
            recent_rewards.append(info["episode"]["r"][env_id])

    # Estimate advantages. A termination has no future. A truncation has one, which the critic
    # values from the final observation. Both stop the sum over later steps.
    with torch.no_grad():
        values = critic(observations).squeeze(-1)
        futures = critic(successors).squeeze(-1) * (1 - terminals)
    advantages = rewards + args.gamma * futures - values
    for t in reversed(range(args.horizon - 1)):
        advantages[t] += args.gamma * args.gae_lambda * (1 - endings[t]) * advantages[t + 1]
    batch = [
        each.flatten(0, 1)
        for each in (observations, actions, log_probs, advantages, advantages + values)
    ]

    # Learn.
    optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - update / updates)
    for _ in range(args.epochs):
        for rows in torch.randperm(args.horizon * args.num_envs).chunk(args.minibatches):
            seen, taken, old_log_prob, advantage, target = (each[rows] for each in batch)
            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
            policy = Categorical(logits=actor(seen))
            ratio = (policy.log_prob(taken) - old_log_prob).exp()
            clipped = ratio.clamp(1 - args.clip, 1 + args.clip)
            gain = torch.min(ratio * advantage, clipped * advantage).mean()
            value_error = (critic(seen).squeeze(-1) - target).square().mean()
            loss = 0.5 * value_error - gain - args.entropy_weight * policy.entropy().mean()
            optimizer.zero_grad()
            loss.backward()
            for model in (actor, critic):
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

    if recent_rewards:
        print(f"step {envs.total_steps}: mean reward {np.mean(recent_rewards):.1f}")

envs.close()
