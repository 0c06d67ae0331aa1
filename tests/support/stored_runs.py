"""The runs whose snapshots are kept in tests/data/snapshots, with what each did next.

Those files name the classes of this module, so their names and attributes must not change. For a
new format N, run `python tests/support/stored_runs.py tests/data/snapshots/format-N`.
"""

import functools
import hashlib
import json
import random
import sys
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pettingzoo
from gymnasium import spaces

import fastenv
from fastenv import games

SEEN, MOVES = spaces.Box(0, 99, (2,), np.float32), spaces.Discrete(3)


class Race(pettingzoo.ParallelEnv):
    """Each runner leaves when it has gone far enough. The last one sees and can do less."""

    def __init__(self, seats=3, goal=9):
        self.metadata, self.render_mode, self.goal = {"name": "race"}, None, goal
        self.possible_agents = [f"runner_{number}" for number in range(seats)]

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,), np.float32) if agent == "runner_2" else SEEN

    def action_space(self, agent):
        return spaces.Discrete(2) if agent == "runner_2" else MOVES

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "dice"):
            self.dice = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.places = dict.fromkeys(self.agents, 0)
        return self.views(self.agents), {agent: {} for agent in self.agents}

    def views(self, agents):
        total = sum(self.places.values())
        return {
            agent: np.float32([self.places[agent], total])[: self.observation_space(agent).shape[0]]
            for agent in agents
        }

    def step(self, actions):
        for agent, action in actions.items():
            self.places[agent] += int(action) + int(self.dice.integers(3))
        ended = {agent: self.places[agent] >= self.goal for agent in actions}
        self.agents = [agent for agent in actions if not ended[agent]]
        rewards = {agent: float(self.places[agent]) for agent in actions}
        infos = {agent: {} for agent in actions}
        return self.views(actions), rewards, ended, dict.fromkeys(actions, False), infos


def longer_race():
    return Race(goal=14)


def tictactoe():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


def first_legal(observation):
    return int(observation["action_mask"].argmax())


def coin(observation):
    return random.randrange(2) * int(np.random.randint(2))


class Counter:
    """An opponent with a memory and a generator."""

    def __init__(self, stride=1):
        self.stride, self.count, self.dice = stride, 0, np.random.default_rng(0)

    def act(self, observation, action_space):
        self.count += self.stride + int(self.dice.integers(2))
        return self.count % int(action_space.n)


class Lists:
    """Pommerman's protocol."""

    metadata: ClassVar = {"pays_after_death": False}
    observation_space, action_space = SEEN, MOVES

    def reset(self):
        self.places = [random.randrange(3) for _ in range(3)]
        return self.views()

    def views(self):
        alive = [10 + seat for seat, place in enumerate(self.places) if place < 12]
        return [{"place": place, "alive": alive} for place in self.places]

    def featurize(self, observation):
        return np.float32([observation["place"], len(observation["alive"])])

    def act(self, observations):
        return [random.randrange(3) for _ in observations]

    def step(self, actions):
        pairs = zip(self.places, actions, strict=True)
        self.places = [place + action + random.randrange(2) for place, action in pairs]
        return self.views(), list(self.places), min(self.places) >= 9, {}


class JsonLists(Lists):
    def get_json_info(self):
        return {"places": json.dumps(self.places)}

    def set_json_info(self):
        self.places = json.loads(self._init_game_state["places"])


class Old:
    """Gym's old protocol, and the global generators."""

    observation_space, action_space = SEEN, MOVES

    def reset(self):
        self.place = random.randrange(3)
        return np.float32([self.place, 0])

    def step(self, action):
        self.place += int(action) + random.randrange(2)
        return np.float32([self.place, np.random.randint(99)]), 1.0, self.place > 9, {}


def adapted():
    return fastenv.adapt(Old(), own_global_rng=True)


class Tasks(gym.Env):
    """Holds adapters as plain values, and a lambda whose globals include fastenv's functions."""

    observation_space, action_space = SEEN, MOVES

    def __init__(self):
        self.tasks = [adapted(), adapted()]
        self.adapt, self.scale = fastenv.adapt, lambda reward: 2 * reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = int(self.np_random.integers(2))
        if seed is not None:
            for task in self.tasks:
                task.reset(seed=seed)
        return self.tasks[self.number].reset()

    def step(self, action):
        observation, reward, *rest = self.tasks[self.number].step(action)
        return observation, self.scale(reward), *rest


@functools.cache
def model():
    from stable_baselines3 import PPO

    env = fastenv.adapt(games.with_opponents(Race(2), "random"))
    return PPO("MlpPolicy", env, policy_kwargs={"net_arch": []}, seed=0, device="cpu")


def against(opponents, learners=None, game=Race, **keywords):
    return lambda: games.with_opponents(game(), opponents, learners, **keywords)


def swap(envs):
    envs.call("set_opponents", [(coin, 3), (Counter, 1)])
    envs.call("set_game", longer_race)


def freeze(envs):
    pool = [games.frozen(model()), games.frozen(model(), name="sampler", deterministic=False)]
    envs.call("set_opponents", pool)
    envs.reset(seed=1)


def keep_objects(envs):
    envs.variables[0].update(
        episode=fastenv.Episode(0, 1, 2.0, 3, True, False, 0.5, 4),
        snapshot=envs.snapshot(1),
        error=fastenv.SnapshotError("kept"),
        function=games.with_opponents,
        results=games.tournament(tictactoe, [first_legal, "random"], episodes=2, workers=0),
    )


# For each: the factory, and what is done to the batch just before its snapshot.
RUNS = {
    "parallel": (Race, None),
    "one-seat": (functools.partial(Race, 1), None),
    "turns": (tictactoe, None),
    "turns-opponents": (against([first_legal, "random"], "rotate", tictactoe), None),
    "opponent-function": (against(coin, "random"), None),
    "opponent-object": (against(Counter(2), [0, 2]), None),
    "opponent-class": (against(functools.partial(Counter, 3), "rotate", teams=[[0], [1]]), None),
    "opponent-model": (against("random", game=functools.partial(Race, 2)), freeze),
    "swapped": (against("random"), swap),
    "lists": (lambda: games.from_lists(Lists()), None),
    "lists-json": (against("builtin", "rotate", lambda: games.from_lists(JsonLists())), None),
    "adapted": (lambda: gym.wrappers.TimeLimit(adapted(), 6), None),
    "adapters-as-values": (Tasks, None),
    "native": (None, None),
    "variables": (functools.partial(gym.make, "FrozenLake-v1"), keep_objects),
}


def build(name):
    factory, _ = RUNS[name]
    if factory is None:
        return fastenv.make_vec("CartPole-v1", 2, "native")
    return fastenv.VectorEnv([factory] * 2, workers=0)


def play(envs, steps):
    """A digest of each step's results. The actions depend only on the observations."""
    digests = []
    for step in range(steps):
        actions = (np.arange(envs.num_envs) + step // 2) % envs.single_action_space.n
        if isinstance(envs.single_observation_space, spaces.Dict):
            actions = np.stack(envs.call("action_masks")).argmax(axis=1)
        observations, *results, _ = envs.step(actions)
        leaves = observations.values() if isinstance(observations, dict) else [observations]
        arrays = [*leaves, *results, envs.episode_returns, envs.episode_counts]
        digests.append(hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:8])
    return " ".join(digests)


def start(name):
    """The batch at the moment of its snapshot."""
    envs = build(name)
    envs.reset(seed=0)
    play(envs, 9)
    if prepare := RUNS[name][1]:
        prepare(envs)
    play(envs, 1 if prepare is freeze else 0)
    return envs


STEPS = 30

if __name__ == "__main__":
    import stored_runs  # So that the files name this module, not __main__.

    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    continuations = {}
    for name in RUNS:
        with stored_runs.start(name) as envs:
            envs.snapshot().save(folder / f"{name}.snapshot")
            continuations[name] = play(envs, STEPS)
    (folder / "continuations.json").write_text(json.dumps(continuations, indent=1) + "\n")
