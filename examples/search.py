"""Monte Carlo search from snapshots plays connect four against a random opponent.

Before each move, the real game is copied into every env of a second batch. Each env there tries
one move and then plays on at random. Needs pettingzoo[classic].
"""

import argparse

import numpy as np
import pettingzoo

import fastenv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--games", type=int, default=10)
parser.add_argument("--playouts", type=int, default=70)
args = parser.parse_args()
generator = np.random.default_rng(0)


def connect_four():
    return pettingzoo.make("aec", "classic/connect_four-v3")


def random_moves(masks):
    return (generator.random(masks.shape) * masks).argmax(axis=1)


def best_move(snapshot, player):
    observations = playouts.restore(snapshot, range(args.playouts))
    legal = np.flatnonzero(observations["action_mask"][0])
    first_moves = moves = np.resize(legal, args.playouts)
    scores = np.zeros(args.playouts)
    while not playouts.all_finished:
        observations, _, _, _, infos = playouts.step(moves)
        scores += infos["rewards"][:, player]
        moves = random_moves(observations["action_mask"])
    return max(legal, key=lambda move: scores[first_moves == move].mean())


real = fastenv.VectorEnv([connect_four], workers=0, autoreset_mode="Disabled")
playouts = fastenv.VectorEnv(
    [connect_four] * args.playouts, autoreset_mode="Disabled", skip_finished=True
)
wins = 0
with real, playouts:
    for game in range(args.games):
        searcher = game % 2
        observations, infos = real.reset(seed=game)
        while not real.all_finished:
            if infos["player"][0] == searcher:
                moves = [best_move(real.snapshot(), searcher)]
            else:
                moves = random_moves(observations["action_mask"])
            observations, _, _, _, infos = real.step(moves)
        wins += infos["returns"][0, searcher] > 0
print(f"search won {wins} of {args.games}")
