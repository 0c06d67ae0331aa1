"""SB3's PPO on a fastenv batch, logged to TensorBoard and to a monitor file, with no Monitor.

python examples/sb3_tensorboard.py && tensorboard --logdir runs
"""

import argparse
import time
from pathlib import Path

import gymnasium as gym
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import load_results

from fastenv.loggers import Console, MonitorCSV, TensorBoard
from fastenv.sb3 import VecEnv

parser = argparse.ArgumentParser(description="SB3's PPO with episode logs.")
parser.add_argument("--env", default="CartPole-v1")
parser.add_argument("--steps", type=int, default=50_000, help="env steps, over all envs")
parser.add_argument("--num-envs", type=int, default=8)
parser.add_argument("--folder", type=Path, default=time.strftime("runs/sb3-%Y%m%d-%H%M%S"))
args = parser.parse_args()

with (
    MonitorCSV(args.folder) as monitor,
    TensorBoard(args.folder / "episodes") as board,
    Console(every=50) as console,
    VecEnv(
        [lambda: gym.make(args.env)] * args.num_envs,
        on_episode_end=[monitor, board, console],
        record_episodes=True,  # SB3 computes its own rollout/ep_rew_mean from this.
    ) as envs,
):
    model = PPO("MlpPolicy", envs, n_steps=128, seed=0, tensorboard_log=str(args.folder))
    model.learn(args.steps)

results = load_results(str(args.folder))
print(f"{len(results)} episodes; the last 20 average {results['r'].tail(20).mean():.1f}")
