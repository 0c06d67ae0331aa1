"""Compares two CartPole controllers on the same seeds, and can record the better one's best runs.

--record needs the minari extra.
"""

import argparse

import gymnasium as gym
import numpy as np

import fastenv

HORIZON = 200


def make_env():
    return gym.make("CartPole-v1", max_episode_steps=HORIZON)


def follow_the_pole(observations):
    """A policy: it runs here, on a batch."""
    return (observations[:, 2] > 0).astype(np.int64)


class Lookahead:
    """An agent: it runs beside its env, and tries both pushes on a private copy of the state."""

    def __init__(self, env):
        self.env, self.model = env.unwrapped, make_env().unwrapped

    def act(self, observation):
        return min((0, 1), key=self.tilt_after)

    def tilt_after(self, action):
        self.model.state, self.model.steps_beyond_terminated = self.env.state, None
        _, _, angle, spin = self.model.step(action)[0]
        return abs(angle + 0.5 * spin)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--episodes", type=int, default=200)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--record", help="a new folder, such as datasets/lookahead-v0")
args = parser.parse_args()
same = {"episodes": args.episodes, "seed": args.seed}

run = fastenv.run_episodes(make_env, follow_the_pole, num_envs=32, **same)
worst = min(run, key=lambda episode: (episode.reward, episode.seed))
print(f"follow the pole: {run.summary()}")
print(f"  its worst episode has seed {worst.seed}")

if args.record:
    same |= {"record": args.record, "record_if": lambda episode: episode.length == HORIZON}
print(f"look ahead: {fastenv.run_episodes(make_env, agent_fn=Lookahead, **same).summary()}")
