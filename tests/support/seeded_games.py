"""Seeded tournaments and games whose results are in tests/data/seeded-games.json.

The first release wrote that file, by running this one. The games and agents draw from every stream
whose seed fastenv derives, so a change to a formula changes a result. Do not edit the runs.
"""

import json
import random

import numpy as np
import pettingzoo
import torch
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec

import fastenv
from fastenv import games


class Dice(pettingzoo.ParallelEnv):
    """Pays each seat its action, plus draws from the game's generator and the global one."""

    def __init__(self, seats):
        self.metadata = {"name": "dice"}
        self.render_mode = None
        self.possible_agents = [f"seat_{number}" for number in range(seats)]
        self.spaces = spaces.Box(0, 1e6, (seats,), np.float64), spaces.Discrete(1000)

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator = random.Random(seed)
        self.agents, self.steps = list(self.possible_agents), 0
        return self._for_all(np.zeros(len(self.agents))), self._for_all({})

    def step(self, actions):
        self.steps += 1
        rewards = {seat: int(move) + self._luck() for seat, move in actions.items()}
        self.agents = self.agents if self.steps < 2 else []
        seen = self._for_all(np.float64(list(rewards.values())))
        ends = self._for_all(not self.agents), self._for_all(False)
        return seen, rewards, *ends, self._for_all({})

    def _luck(self):
        return self.generator.randrange(50)

    def _for_all(self, value):
        return dict.fromkeys(self.possible_agents, value)


class GlobalDice(Dice):
    def _luck(self):
        return super()._luck() + random.randrange(50)


class Roller:
    def act(self, observation, action_space):
        return random.randrange(500) + np.random.randint(500)


class ListDice:
    """Pommerman's protocol, with no deaths."""

    observation_space = spaces.Box(0, 1e6, (4,), np.float64)
    action_space = spaces.Discrete(1000)

    def __init__(self):
        self._agents, self.training_agent = [Roller() for _ in range(4)], None

    def set_training_agent(self, seat):
        self.training_agent = seat

    def act(self, observations):
        seats = [seat for seat in range(4) if seat != self.training_agent]
        return [self._agents[seat].act(observations[seat], self.action_space) for seat in seats]

    def reset(self):
        self.steps = 0
        return [np.full(4, float(random.randrange(50)))] * 4

    def step(self, actions):
        self.steps += 1
        rewards = [action + random.randrange(50) for action in actions]
        return [np.float64(rewards)] * 4, rewards, self.steps == 2, {}


class OwnGenerators:
    def __init__(self):
        self.numpy, self.python = np.random.RandomState(0), random.Random(0)

    def act(self, observation):
        return self.numpy.randint(500) + self.python.randrange(500)


class TakesSeed:
    def reset(self, seed):
        self.seed = seed

    def act(self, observation):
        return self.seed % 1000


def uses_torch(observation):
    return int(torch.randint(1000, ()))


AGENTS = {
    "random": "random",
    "globals": Roller,
    "instance": OwnGenerators(),
    "class": OwnGenerators,
    "seed": TakesSeed(),
}


def list_dice():
    return games.from_lists(ListDice())


def tournament(game_fn, agents, workers, **keywords):
    results = games.tournament(game_fn, agents, episodes=12, seed=7, workers=workers, **keywords)
    matches = results.as_dict()["matches"]
    return [{key: value for key, value in each.items() if key != "seconds"} for each in matches]


def against(game_fn, opponents, workers, *learners, **keywords):
    def make():
        return games.with_opponents(game_fn(), opponents, *learners, **keywords)

    with fastenv.VectorEnv([make] * 2, workers=workers) as envs:
        seen = [envs.reset(seed=7)[0]]
        seen += [envs.step([1] * envs.num_envs)[0] for _ in range(11)]
    return np.stack(seen).tolist()


POOL = [(agent, weight + 1) for weight, agent in enumerate(AGENTS.values())]
TEAMS = [[0, 2], [1, 3]]
RUNS = {
    "parallel": lambda w: tournament(lambda: GlobalDice(3), AGENTS | {"torch": uses_torch}, w),
    "turns": lambda w: tournament(lambda: parallel_to_aec(GlobalDice(2)), AGENTS, w),
    "teams": lambda w: tournament(lambda: GlobalDice(4), AGENTS, w, teams=TEAMS),
    "lists": lambda w: tournament(list_dice, [Roller, "random", "builtin", "builtin"], w),
    "pool": lambda w: against(lambda: Dice(3), POOL, w, "random"),
    "team pool": lambda w: against(lambda: Dice(4), POOL, w, "rotate", teams=TEAMS),
    "builtin": lambda w: against(list_dice, "builtin", w, "rotate"),
    "mixed": lambda w: against(list_dice, {1: "builtin", 3: Roller}, w),
}

if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(run(0))}" for name, run in RUNS.items()]
    print("{\n" + ",\n".join(lines) + "\n}")
