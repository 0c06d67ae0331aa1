"""Learns CartPole from first-ready batches, on envs whose steps take uneven times.

Rows come in any order, so whatever belongs to an episode is kept by env id. The method is the
cross-entropy one: each episode tries its own linear policy, and the best ones set the next tries.
"""

import argparse
import random
import time

import gymnasium as gym
import numpy as np

import fastenv

GENERATION, ELITE = 32, 6


class Uneven(gym.Wrapper):
    """Stands in for a simulator that is now and then slow."""

    def step(self, action):
        if random.random() < 0.01:
            time.sleep(0.005)
        return super().step(action)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-envs", type=int, default=8)
    parser.add_argument("--generations", type=int, default=10)
    args = parser.parse_args()

    generator = np.random.default_rng(0)
    mean, spread = np.zeros(4), np.ones(4)
    weights = generator.normal(mean, spread, (args.num_envs, 4))
    returns = np.zeros(args.num_envs)
    tried, generation = [], 0

    env_fns = [lambda: Uneven(gym.make("CartPole-v1", max_episode_steps=200))] * args.num_envs
    with fastenv.Pool(env_fns, workers=args.num_envs, autoreset_mode="SameStep") as pool:
        pool.start(seed=0)
        while generation < args.generations:
            batch = pool.recv(max(args.num_envs // 2, 1))
            returns[batch.env_ids] += batch.rewards
            for env_id in batch.env_ids[batch.terminated | batch.truncated]:
                tried.append((returns[env_id], weights[env_id].copy()))
                returns[env_id], weights[env_id] = 0, generator.normal(mean, spread)

            pushes = (batch.obs * weights[batch.env_ids]).sum(axis=1)
            pool.send((pushes > 0).astype(np.int64), batch.env_ids)

            # The envs are stepping while this runs.
            if len(tried) >= GENERATION:
                tried.sort(key=lambda each: each[0])
                best = np.array([own for _, own in tried[-ELITE:]])
                mean, spread = best.mean(axis=0), best.std(axis=0) + 0.05
                generation += 1
                score = np.mean([total for total, _ in tried])
                print(f"generation {generation}: mean return {score:.1f}")
                tried = []


if __name__ == "__main__":
    main()
