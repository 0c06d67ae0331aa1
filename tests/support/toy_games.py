"""Small games for the tests, and the real ones by short names."""

import old_pettingzoo  # noqa: F401

# isort: split
import numpy as np
import pettingzoo
from gymnasium import spaces
from mpe2 import simple_adversary_v3, simple_speaker_listener_v4, simple_spread_v4

from blast import Blast
from fastenv import games


def connect_four(**keywords):
    return pettingzoo.make("aec", "classic/connect_four-v3", **keywords)


def tictactoe(**keywords):
    return pettingzoo.make("aec", "classic/tictactoe-v3", **keywords)


def zombies(kind="parallel"):
    """Agents die at the walls, at different times."""
    name = "butterfly/knights_archers_zombies-v11"
    return pettingzoo.make(kind, name, max_cycles=25, line_death=True, spawn_delay=4)


def spread(max_cycles=6, **keywords):
    return simple_spread_v4.parallel_env(max_cycles=max_cycles, **keywords)


def adversary(kind="parallel_env", **keywords):
    return getattr(simple_adversary_v3, kind)(max_cycles=5, **keywords)


def speaker_listener(**keywords):
    return simple_speaker_listener_v4.parallel_env(max_cycles=4, **keywords)


def first_legal(observation):
    return int(np.flatnonzero(observation["action_mask"])[0])


def last_legal(observation):
    return int(np.flatnonzero(observation["action_mask"])[-1])


class Shifts(pettingzoo.ParallelEnv):
    """Each agent is present from one step to another. It sees the step, and earns its action."""

    def __init__(self, *shifts, bonus=0):
        self.metadata = {"name": "shifts"}
        self.render_mode = None
        self.shifts = {f"worker_{n}": each for n, each in enumerate(shifts)}
        self.possible_agents = list(self.shifts)
        self.bonus = bonus
        self.now = 0
        self.spaces = spaces.Box(0, 999, (2,), np.float32), spaces.Discrete(4)

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None, options=None):
        self.now, self.seed, self.options = 0, seed, options
        return self._show([])

    def _show(self, acted):
        self.agents = [name for name, (a, b) in self.shifts.items() if a <= self.now < b]
        shown = [name for name in self.shifts if name in acted or name in self.agents]
        numbers = {name: self.possible_agents.index(name) for name in shown}
        observations = {name: np.float32([self.now + 1, n + 1]) for name, n in numbers.items()}
        masks = {name: np.int8(np.arange(4) != (self.now + n) % 4) for name, n in numbers.items()}
        return observations, {name: {"action_mask": mask} for name, mask in masks.items()}

    def step(self, actions):
        assert list(actions) == self.agents
        self.now += 1
        observations, infos = self._show(actions)
        rewards = {n: float(actions[n]) + self.bonus if n in actions else 0.0 for n in infos}
        terminations = {name: name not in self.agents for name in infos}
        return observations, rewards, terminations, dict.fromkeys(infos, False), infos

    def state(self):
        return np.float32([self.now])

    def raise_bonus(self):
        self.bonus += 1
        return self.bonus


def shifts():
    """One stays throughout, one dies early, and one joins late and leaves early."""
    return Shifts((0, 5), (0, 2), (1, 4))


def blast(**keywords):
    return games.from_lists(Blast(**keywords))
