"""Evaluates a policy that returns action chunks on three tasks of a Panda arm, with a camera.

It needs `pip install panda-gym`, and --videos needs the video extra.
"""

import argparse
from functools import partial

import gymnasium as gym
import numpy as np
import panda_gym.envs  # Here, so that every worker inherits it.

import fastenv

gym.register_envs(panda_gym)

CHUNK = 4
TASKS = {"reach": "PandaReach-v3", "push": "PandaPush-v3", "slide": "PandaSlide-v3"}


class Camera(gym.ObservationWrapper):
    """Gives every task the same observations, and takes no picture inside a chunk."""

    needs_observation = True  # run_episodes sets it before each step.

    def __init__(self, env):
        super().__init__(env)
        point = gym.spaces.Box(-10, 10, (3,))
        pixels = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
        self.observation_space = gym.spaces.Dict(pixels=pixels, hand=point, cube=point, goal=point)

    def observation(self, state):
        if not self.needs_observation:
            return None
        return {
            "pixels": self.env.render(),
            "hand": state["observation"][:3],
            "cube": state["achieved_goal"],
            "goal": state["desired_goal"],
        }


def make_env(name, seed):
    """Taking the seed gives each episode a new env. PyBullet keeps contacts across a reset."""
    return Camera(gym.make(name, render_width=64, render_height=64))


def policy(observations, tasks):
    """A script in place of a network: it gets behind the cube, and pushes it to the goal."""
    hand, cube, goal = (observations[key] for key in ("hand", "cube", "goal"))
    heading = (goal - cube) / np.linalg.norm(goal - cube, axis=1, keepdims=True)
    behind = cube - 0.06 * heading
    ahead = np.sum((cube - hand) * heading, axis=1, keepdims=True)
    aside = np.linalg.norm((cube - hand - ahead * heading)[:, :2], axis=1, keepdims=True)
    is_lined_up, is_low = (ahead > 0) & (aside < 0.025), hand[:, 2:] < 0.045
    target = np.where(is_lined_up, np.where(is_low, cube + 0.04 * heading, behind), behind)
    target[:, 2:] = np.where(is_lined_up, 0.015, 0.09)
    target = np.where((tasks == "reach")[:, None], goal, target)
    action = np.clip((target - hand) / (0.04 * CHUNK), -1, 1)
    return np.repeat(action[:, None], CHUNK, axis=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=20, help="of each task")
    parser.add_argument("--videos", help="a folder for videos of the failures")
    args = parser.parse_args()
    run = fastenv.run_episodes(
        {task: partial(make_env, name) for task, name in TASKS.items()},
        policy,
        episodes=args.episodes,
        seed=0,
        chunks=True,
        success="is_success",
        videos=args.videos,
        video_if=(lambda episode: not episode.success) if args.videos else None,
    )
    print(run.summary())
