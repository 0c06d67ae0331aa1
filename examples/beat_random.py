"""MaskablePPO learns tic-tac-toe in both seats against a random opponent, then plays a tournament.

Needs sb3-contrib and pettingzoo[classic].
"""

import argparse

import pettingzoo
import torch
from sb3_contrib import MaskablePPO

import fastenv.sb3
from fastenv import games


def tictactoe():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


def learner():
    return games.with_opponents(tictactoe(), "random", learners="rotate")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30_000)
parser.add_argument("--episodes", type=int, default=1000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.set_num_threads(1)  # The network is tiny, and the workers need the cores.
with fastenv.sb3.VecEnv([learner] * 128) as envs:
    model = MaskablePPO(
        "MultiInputPolicy",
        envs,
        n_steps=16,
        batch_size=256,
        n_epochs=6,
        learning_rate=3e-3,
        clip_range=0.3,
        ent_coef=0.02,
        policy_kwargs={"net_arch": [256], "activation_fn": torch.nn.ReLU},
        seed=args.seed,
    )
    model.learn(args.steps)

agents = {"ppo": model, "random": "random"}
# Forked workers have torch already, which saves each of them seconds of importing.
results = games.tournament(
    tictactoe, agents, episodes=args.episodes, seed=args.seed, start_method="fork"
)
print(results)
print("worst seat:", min(each.win_rate for each in results.by_seat["ppo"].values()))
