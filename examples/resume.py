"""Trains PPO or SAC in a job that may be pre-empted, and ends as if it never was.

On SIGTERM or SIGUSR1 it saves the run before the next rollout and exits with status 75. Started
again, it goes on from that file. examples/resume.sbatch runs it under SLURM.
"""

import argparse
import signal
import sys
from pathlib import Path

from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecNormalize

import fastenv.sb3

PREEMPTED = 75


class Checkpoints(BaseCallback):
    """Saves when it is told to stop, and now and then in case the job dies with no warning."""

    def __init__(self, path, every):
        super().__init__()
        self.path, self.every, self.must_stop = path, every, False
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self.ask_to_stop)

    def ask_to_stop(self, *_):
        self.must_stop = True  # The signal may come in the middle of an update.

    def _on_training_start(self):
        self.saved_at = self.model.num_timesteps

    def _on_rollout_start(self):
        steps, must_stop = self.model.num_timesteps, self.must_stop
        if must_stop or steps >= self.saved_at + self.every:
            fastenv.sb3.save_run(self.model, self.path)
            self.saved_at = steps
            print(f"saved at step {steps}", flush=True)
        if must_stop:
            sys.exit(PREEMPTED)

    def _on_step(self):
        return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", choices=["ppo", "sac"], default="ppo")
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--save-every", type=int, default=20_000)
    parser.add_argument("--run", type=Path, default=Path("run.zip"))
    arguments = parser.parse_args()

    checkpoints = Checkpoints(arguments.run, arguments.save_every)
    with fastenv.sb3.make_vec("Pendulum-v1", 4) as batch:
        envs = VecNormalize(batch)
        if arguments.run.exists():
            model = fastenv.sb3.load_run(arguments.run, envs)
            print(f"resumed at step {model.num_timesteps}", flush=True)
        elif arguments.algorithm == "ppo":
            model = PPO("MlpPolicy", envs, n_steps=64, use_sde=True, seed=0, device="cpu")
        else:
            model = SAC("MlpPolicy", envs, buffer_size=100_000, batch_size=64, seed=0)
        remaining = arguments.steps - model.num_timesteps
        model.learn(remaining, checkpoints, reset_num_timesteps=False)
        fastenv.sb3.save_run(model, arguments.run)
        print(f"finished at step {model.num_timesteps}")


if __name__ == "__main__":
    main()
