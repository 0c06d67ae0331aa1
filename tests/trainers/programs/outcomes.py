"""What the programs in this folder share. Each saves the values that its trainer arrived at."""

import pickle
from pathlib import Path

import gymnasium as gym


def shorten_episodes():
    """So that some are truncated, and others terminate."""
    gym.spec("CartPole-v1").max_episode_steps = 25


def steps_in_fastenv(envs):
    return envs.total_steps if type(envs).__module__.startswith("fastenv") else None


def arrays(tensors):
    return {str(name): tensor.detach().numpy() for name, tensor in tensors.items()}


def save(steps, values):
    Path("outcome.pickle").write_bytes(pickle.dumps({"steps in fastenv": steps, "values": values}))
