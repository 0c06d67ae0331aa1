"""The usual stacks of Atari wrappers, and a fused env that is compared with a plain one."""

import copy
from collections import deque
from unittest import mock

import ale_py
import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from compare import assert_same, spoil
from fastenv._fusion.plan import FusedEnv

gym.register_envs(ale_py)

_CLOCKS = {"t_start", "episode_times", "time_queue", "episode_start_time"}
_NOT_STATE = {"env", "ale", "func", "_saved_kwargs", "spec", "_cached_spec", "_np_random"}


def bare(game="Breakout", frames=400, **keywords):
    """It is seeded as it is built, since ``reset(seed=...)`` would take as long again."""
    keywords = {"frameskip": 1, "max_num_frames_per_episode": frames, **keywords}
    seed_game = ale_py.AtariEnv.seed_game
    with mock.patch.object(ale_py.AtariEnv, "seed_game", lambda env: seed_game(env, 0)):
        return gym.make(f"ALE/{game}-v5", **keywords)


def gymnasium_stack(env, **keywords):
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env, **keywords), 4)


def sb3_stack(env, **keywords):
    from stable_baselines3.common.atari_wrappers import AtariWrapper
    from stable_baselines3.common.monitor import Monitor

    return AtariWrapper(Monitor(env), **keywords)


def cleanrl_stack(env):
    from stable_baselines3.common import atari_wrappers as sb3

    env = sb3.NoopResetEnv(wrappers.RecordEpisodeStatistics(env))
    env = sb3.EpisodicLifeEnv(sb3.MaxAndSkipEnv(env))
    if "FIRE" in env.unwrapped.get_action_meanings():
        env = sb3.FireResetEnv(env)
    env = wrappers.ResizeObservation(sb3.ClipRewardEnv(env), (84, 84))
    return wrappers.FrameStackObservation(wrappers.GrayscaleObservation(env), 4)


# The layers of each stack that must be fused, besides OrderEnforcing, the checker and the env.
FUSED_LAYERS = {
    gymnasium_stack: ["FrameStackObservation", "AtariPreprocessing"],
    sb3_stack: ["WarpFrame", "MaxAndSkipEnv", "NoopResetEnv", "Monitor"],
    cleanrl_stack: [
        *("FrameStackObservation", "GrayscaleObservation", "ResizeObservation"),
        *("MaxAndSkipEnv", "NoopResetEnv", "RecordEpisodeStatistics"),
    ],
}


def fused_layers(report):
    return [each["layer"] for each in report if each["fused"] and any(each["calls"].values())]


def assert_fused(report, stack):
    innermost = ["OrderEnforcing", "PassiveEnvChecker", "AtariEnv"]
    assert fused_layers(report) == FUSED_LAYERS[stack] + innermost, report


def without_clocks(value):
    """Leaves out the seconds that Monitor and RecordEpisodeStatistics put into infos."""
    if isinstance(value, dict):
        return {key: without_clocks(each) for key, each in value.items() if key != "t"}
    if isinstance(value, (list, tuple)):
        return type(value)(map(without_clocks, value))
    return value


def layers_of(env):
    return [env, *layers_of(env.env)] if isinstance(env, gym.Wrapper) else [env]


def find(env, name):
    return next(layer for layer in layers_of(env) if type(layer).__name__ == name)


def _attributes(layer):
    return {
        name: list(value) if isinstance(value, deque) else value
        for name, value in vars(layer).items()
        if name not in _CLOCKS | _NOT_STATE
        and not callable(value)
        and not isinstance(value, gym.Space)
    }


class Twins:
    """Two envs from one factory, of which one is fused. Every call checks that they agree."""

    def __init__(self, make_env):
        self.envs = make_env(), make_env()
        self.fused = FusedEnv(self.envs[0])
        self.endings = []  # (terminated, truncated, lives left)
        self._random = np.random.default_rng(0)
        self._returned = []
        self.reset()

    def reset(self, **keywords):
        return self._compare(self.fused.reset(**keywords), self.envs[1].reset(**keywords))

    def step(self, action):
        return self._compare(self.fused.step(action), self.envs[1].step(action))

    def play(self, steps, spoils=False):
        """Takes random actions, resets at each end, and then compares the envs' whole state."""
        space = self.envs[0].action_space
        space.seed(int(self._random.integers(2**31)))
        for step in range(steps):
            *_, terminated, truncated, info = self.step(space.sample())
            if spoils:
                for observation, _ in (self._returned.pop(), self._returned.pop()):
                    spoil(observation)
            if terminated or truncated or step % 16 == 0:
                self.compare_state()
            if terminated or truncated:
                self.endings.append((terminated, truncated, info["lives"]))
                self.reset()
        self.compare_state()
        for observation, as_returned in self._returned:
            assert_same(observation, as_returned, "an earlier observation")
        self._returned.clear()
        return self

    def compare_state(self):
        for ours, theirs in zip(*map(layers_of, self.envs), strict=True):
            assert_same(_attributes(ours), _attributes(theirs), type(theirs).__name__)
        ours, theirs = (env.unwrapped for env in self.envs)
        assert ours.np_random.bit_generator.state == theirs.np_random.bit_generator.state
        assert ours.clone_state(include_rng=True) == theirs.clone_state(include_rng=True)

    def reasons(self):
        return {each["layer"]: each["reason"] for each in self.fused.report()}

    def _compare(self, found, expected):
        assert_same(without_clocks(found), without_clocks(expected))
        self._returned += [(each[0], copy.deepcopy(each[0])) for each in (found, expected)]
        return found
