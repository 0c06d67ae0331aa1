"""Envs for the tests of one env's state, and the continuation that those tests compare.

Run as a script, it restores saved states in a new process and writes how each env goes on.
"""

import collections
import enum
import json
import pickle
import random
import sys
import weakref
import zlib
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers

import fastenv
from fastenv._snapshot.state import prepare

gym.register_envs(ale_py)


def digest(value):
    """Equal only for the same bits. Episode statistics' wall-clock times are left out."""
    if isinstance(value, dict):
        return {key: digest(item) for key, item in value.items() if key != "t"}
    if isinstance(value, list | tuple):
        return [digest(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, zlib.crc32(value.tobytes())
    return repr(value)


def play(env, steps):
    """Actions come from the space, so its generator is under test too."""
    trace = []
    for _ in range(steps):
        result = env.step(env.action_space.sample())
        trace.append(digest(result))
        if result[2] or result[3]:
            trace.append(digest(env.reset()))
    return trace


def started(make, steps=25, seed=1):
    env = make()
    env.reset(seed=seed)
    env.action_space.seed(seed)
    play(env, steps)
    return env


class Walk(gym.Env):
    """A random walk, holding whatever else it is given."""

    def __init__(self, **extras):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Discrete(3)
        vars(self).update(extras)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal(size=2)
        return self.position.copy(), {}

    def step(self, action):
        self.position += self.np_random.normal(size=2) * (action + 1)
        return self.position.copy(), self.position[0], abs(self.position[1]) > 9, False, {}


class Phase(enum.Enum):
    DAY = 0
    NIGHT = 1


class Forgetful:
    """Its own pickle is that of a new one."""

    __slots__ = ("total",)

    def __init__(self):
        self.total = 0.0

    def __reduce__(self):
        return Forgetful, ()


class ForgetfulList(list):
    def __reduce_ex__(self, protocol):
        return ForgetfulList, ()


class Tally(collections.defaultdict):
    """``defaultdict`` pickles without a subclass's attributes."""


class EzWalk(Walk, gym.utils.EzPickle):
    def __init__(self, **extras):
        Walk.__init__(self, **extras)
        gym.utils.EzPickle.__init__(self)


class Tangled(gym.Wrapper):
    """Every step reads state that a plain pickle of the attributes would lose or part."""

    def __init__(self):
        super().__init__(EzWalk(grid=np.zeros((3, 4))))
        self.column = self.env.grid[::-1, 1]
        self.history = self.env.history = collections.deque(maxlen=3)
        self.owner = weakref.proxy(self)
        self.inner_step = self.env.step
        self.forgetful, self.items, self.tally = Forgetful(), ForgetfulList(), Tally(int)
        self.tally.calls = 0
        self.twin = EzWalk()
        self.twin.reset(seed=5)
        self.phase = Phase.DAY
        count = 0

        def bump():
            nonlocal count
            count += 1

        self.bump, self.count = bump, lambda: count

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.inner_step(action)
        self.column += observation[0] * np.arange(3)
        self.history.append(reward)
        self.forgetful.total += reward
        self.items.append(action)
        self.tally[action] += 1
        self.tally.calls += 1
        self.bump()
        self.phase = Phase.NIGHT if self.owner.phase is Phase.DAY else Phase.DAY
        info = {
            "seen": [self.env.grid, list(self.env.history), self.forgetful.total, self.count()],
            "more": [sum(self.items), dict(self.tally), self.tally.calls, self.phase],
            "twin": self.twin.step(action)[0],
        }
        return observation, reward, terminated, truncated, info


class RandomisedAnt(gym.Wrapper):
    """Edits the model at each reset, and reads the simulator through views before each step."""

    def __init__(self):
        super().__init__(gym.make("Ant-v5", max_episode_steps=40))
        self.model, self.data = self.unwrapped.model, self.unwrapped.data
        self.height, self.torso = self.data.qpos[2:3], self.data.body("torso")

    def reset(self, **keywords):
        result = self.env.reset(**keywords)
        self.model.body_mass[1] = self.np_random.uniform(0.3, 0.6)
        self.model.opt.gravity[2] = -self.np_random.uniform(9, 12)
        self.model.opt.timestep = self.np_random.uniform(0.009, 0.01)
        return result

    def step(self, action):
        before = digest([self.height, self.torso.xpos, self.data.contact.dist, self.data.efc_force])
        *result, info = self.env.step(action)
        return *result, info | {"before": before}


class Composed(Walk):
    """Holds a MuJoCo env without wrapping it."""

    def __init__(self):
        super().__init__(arm=started(lambda: gym.make("Reacher-v5").unwrapped, steps=0))

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"arm": self.arm.step(self.arm.action_space.sample())[0]}


class Bomber:
    """Like Pommerman: no base class, the global generators, JSON state, and no unpickling."""

    observation_space = spaces.Box(0, 99, (2,), np.int64)

    def __init__(self):
        self.action_space = spaces.Discrete(6)
        self.turns = (turn for turn in ())  # Cannot be pickled.
        self._init_game_state = None

    def reset(self):
        self.board = [random.randrange(100), 0]
        return np.array(self.board)

    def step(self, action):
        self.board = [(self.board[0] + int(action) + random.randrange(9)) % 100, self.board[1] + 1]
        return np.array(self.board), np.random.normal(), self.board[1] == 17, {}

    def get_json_info(self):
        return {"board": json.dumps(self.board)}

    def set_json_info(self):
        self.board = json.loads(self._init_game_state["board"])


class SavableBomber(Bomber):
    def get_snapshot_state(self):
        return self.get_json_info()

    def set_snapshot_state(self, state):
        self._init_game_state = state
        self.set_json_info()


class OldWrapper:
    """Like gym's: it forwards the names that it lacks, and so cannot be unpickled."""

    def __init__(self, env):
        self.env, self.steps = env, 0

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self):
        return self.env.reset()

    def step(self, action):
        self.steps += 1
        return *self.env.step(action)[:3], {"steps": self.steps}


def bomber():
    return fastenv.adapt(OldWrapper(SavableBomber()), own_global_rng=True)


def wrapped_pendulum():
    noise = np.random.default_rng(0)
    env = gym.make("Pendulum-v1", max_episode_steps=30)
    env = wrappers.RecordEpisodeStatistics(wrappers.ClipAction(env))
    env = wrappers.TransformObservation(
        env, lambda obs: obs + noise.random(3, np.float32), spaces.Box(-9, 9, (3,))
    )
    env = wrappers.NormalizeObservation(wrappers.TimeAwareObservation(env))
    env = wrappers.ClipReward(wrappers.NormalizeReward(wrappers.StickyAction(env, 0.4)), -2, 2)
    env = wrappers.FrameStackObservation(wrappers.DelayObservation(env, 2), 3)
    return wrappers.FlattenObservation(env)


def atari(game, **keywords):
    return gym.make(f"ALE/{game}-v5", max_num_frames_per_episode=300, **keywords)


def preprocessed_breakout():
    env = wrappers.AtariPreprocessing(atari("Breakout", frameskip=1), terminal_on_life_loss=True)
    return wrappers.FrameStackObservation(env, 4)


def _by_id(env_id, **keywords):
    return lambda: gym.make(env_id, max_episode_steps=40, **keywords)


SIMPLE_IDS = [
    spec.id
    for spec in gym.registry.values()
    if any(f"envs.{family}" in str(spec.entry_point) for family in ("classic_control", "toy_text"))
]
MUJOCO_IDS = [
    spec.id
    for spec in gym.registry.values()
    if "envs.mujoco" in str(spec.entry_point) and spec.version == 5
]
FACTORIES = {env_id: _by_id(env_id) for env_id in SIMPLE_IDS + MUJOCO_IDS} | {
    "wrapped-pendulum": wrapped_pendulum,
    "tangled": Tangled,
    "randomised-ant": RandomisedAnt,
    "composed": Composed,
    "bomber": bomber,
    "preprocessed-breakout": preprocessed_breakout,
    "seaquest-random-skip": lambda: atari("Seaquest", frameskip=(2, 5), obs_type="ram"),
}
STEPS = 130


if __name__ == "__main__":
    import state_envs  # The saved classes are this module's, not __main__'s.

    traces = {}
    for name, state in pickle.loads(Path(sys.argv[1]).read_bytes()).items():
        env = state_envs.FACTORIES[name]()
        prepare(env, state)()
        traces[name] = play(env, STEPS)
    Path(sys.argv[2]).write_bytes(pickle.dumps(traces))
