"""A fused batch of MuJoCo envs beside a SyncVectorEnv, compared after every call."""

import copy
import warnings

import gymnasium as gym
import mujoco
import numpy as np

import fastenv
from compare import assert_same

_FIELDS = ("qpos", "qvel", "qacc", "qacc_warmstart", "ctrl", "xpos", "cacc", "cfrc_ext", "time")


def make(env_id, **keywords):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # v4 is out of date.
        return gym.make(env_id, **keywords)


class Tap(gym.Wrapper):
    """Keeps what its env returned, before a batch casts it."""

    def step(self, action):
        result = self.env.step(action)
        self.last = copy.deepcopy(result)
        return result

    def reset(self, **keywords):
        result = self.env.reset(**keywords)
        self.last = copy.deepcopy(result)
        return result


def state_of(tap):
    env = tap.unwrapped
    plain = (bool, int, float, str, tuple, np.ndarray, np.generic, type(None))
    return {
        "last": tap.last,
        "data": [getattr(env.data, name) for name in _FIELDS],
        "warnings": [each.number for each in env.data.warning],
        "profiled": [each.number for each in env.data.timer],
        "elapsed": tap.has_wrapper_attr("_elapsed_steps")
        and tap.get_wrapper_attr("_elapsed_steps"),
        "generator": env.np_random.bit_generator.state,
        "names": list(vars(env)),
        "attributes": {name: each for name, each in vars(env).items() if isinstance(each, plain)},
    }


def outcome(call, *arguments, **keywords):
    """What the call returned or raised, and what it warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call(*arguments, **keywords)
        except (ArithmeticError, ValueError, KeyError, TypeError, mujoco.FatalError) as error:
            result = type(error).__name__, str(error).partition(" [env")[0][:40]
    return result, sorted({str(each.message) for each in caught})


class Twins:
    """One env each, in this process, so that the envs themselves can be compared and changed."""

    def __init__(self, factory, seed=0):
        def tapped():
            return Tap(factory())

        self.ours = fastenv.VectorEnv([tapped], workers=0)
        self.theirs = gym.vector.SyncVectorEnv([tapped])
        self.envs = [batch.envs[0].unwrapped for batch in (self.ours, self.theirs)]
        self.generator = np.random.default_rng(seed)
        self.episodes = 0
        self.call("reset", seed=seed)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.ours.close()
        self.theirs.close()

    @property
    def report(self):
        return self.ours.fusion[0][-1]

    def call(self, method, *arguments, **keywords):
        found, expected = (
            outcome(getattr(batch, method), *copy.deepcopy(arguments), **keywords)
            for batch in (self.ours, self.theirs)
        )
        assert_same(found, expected)
        assert_same(state_of(self.ours.envs[0]), state_of(self.theirs.envs[0]))
        return found

    def actions(self, dtype=np.float32):
        space = self.theirs.action_space
        return self.generator.uniform(1.2 * space.low, 1.2 * space.high).astype(dtype)

    def run(self, steps, dtype=np.float32):
        for _ in range(steps):
            (_, _, terminated, truncated, _), _ = self.call("step", self.actions(dtype))
            self.episodes += int(terminated[0] or truncated[0])

    def run_fused(self, steps, dtype=np.float32):
        """As ``run``, and no step may fall back to Python."""
        before = self.ours.total_steps - self.report["calls"]["step"]
        self.run(steps, dtype)
        assert self.ours.total_steps - self.report["calls"]["step"] == before, self.report
        assert self.report["fused"], self.report

    def run_in_python(self, steps, reason):
        before = self.report["calls"].get("step")
        self.run(steps)
        assert self.report["calls"].get("step") == before
        assert not self.report["fused"]
        assert reason in self.report["reason"]

    def set(self, name, value):
        for env in self.envs:
            setattr(env, name, copy.deepcopy(value))
