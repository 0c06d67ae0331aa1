"""Small games for the tests, and the real ones by short names."""

import enum
import json
import random

import numpy as np
import pettingzoo
from gymnasium import spaces
from mpe2 import simple_adversary_v3, simple_speaker_listener_v4, simple_spread_v4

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


# A grid game with every quirk of Pommerman's protocol.


class Result(enum.Enum):
    WIN, TIE, INCOMPLETE = range(3)


class Item(enum.Enum):
    NOBODY = 9


class Unloadable:
    """Pickles, but recurses without end when it is loaded or copied."""

    def __getattr__(self, name):
        return getattr(self._character, name)


class Wanderer(Unloadable):
    def __init__(self):
        self._character = object()

    def act(self, observation, action_space):
        assert len(observation) == 15
        return random.randrange(action_space.n)


class Placeholder(Wanderer):
    def act(self, observation, action_space):
        raise NotImplementedError("a learner was meant to sit here")


class Blast(Unloadable):
    """Action 5 blasts the cells beside a player, and each step lightning strikes one cell."""

    SIZE = 4
    MOVES = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1), (0, 0))

    def __init__(self, agents=None, max_steps=20, teams=False):
        self._character = object()
        self._agents = agents or [Wanderer() for _ in range(4)]
        self._max_steps, self._teams = max_steps, teams
        self._init_game_state = self.training_agent = None
        self.observation_space = spaces.Box(0, 99, (372,), np.float32)
        self.action_space = spaces.Discrete(6)

    def seed(self, seed=None):
        return [seed]

    def set_training_agent(self, agent_id):
        self.training_agent = agent_id

    def act(self, observations):
        pairs = enumerate(zip(self._agents, observations, strict=True))
        return [
            agent.act(observation, self.action_space) if self._alive[seat] else 0
            for seat, (agent, observation) in pairs
            if seat != self.training_agent
        ]

    def reset(self):
        if self._init_game_state is not None:
            self.set_json_info()
        else:
            cells = random.sample(range(self.SIZE**2), len(self._agents))
            self._places = [list(divmod(cell, self.SIZE)) for cell in cells]
            self._alive, self._step_count = [True] * len(cells), 0
        return self._observations()

    def step(self, actions):
        assert [type(action) for action in actions] == [int] * len(self._agents)
        living = [seat for seat, alive in enumerate(self._alive) if alive]
        for seat in living:
            moved = np.add(self._places[seat], self.MOVES[actions[seat]])
            self._places[seat] = moved.clip(0, self.SIZE - 1).tolist()
        lightning = list(divmod(random.randrange(self.SIZE**2), self.SIZE))
        blasts = [self._places[seat] for seat in living if actions[seat] == 5]
        for seat in living:
            place = self._places[seat]
            if place == lightning or any(abs(np.subtract(place, b)).sum() == 1 for b in blasts):
                self._alive[seat] = False
        self._step_count += 1
        return self._observations(), *self._verdict()

    def _verdict(self):
        seats = range(len(self._agents))
        sides = [seat % 2 if self._teams else seat for seat in seats]
        left = {side for side, alive in zip(sides, self._alive, strict=True) if alive}
        if len(left) == 1:
            winners = [seat for seat in seats if sides[seat] in left]
            rewards = [1 if seat in winners else -1 for seat in seats]
            return rewards, True, {"result": Result.WIN, "winners": winners}
        lost_learner = self.training_agent is not None and not self._alive[self.training_agent]
        if not left or lost_learner or self._step_count >= self._max_steps:
            return [-1 for _ in seats], True, {"result": Result.TIE}
        rewards = [0 if alive or self._teams else -1 for alive in self._alive]
        return rewards, False, {"result": Result.INCOMPLETE}

    def _board(self):
        board = np.zeros((self.SIZE, self.SIZE), np.uint8)
        for seat, place in enumerate(self._places):
            if self._alive[seat]:
                board[tuple(place)] = 10 + seat
        return board

    def _observations(self):
        board = self._board()
        arrays = ("bomb_blast_strength", "bomb_life", "bomb_moving_direction", "flame_life")
        return [
            {
                "alive": [10 + seat for seat, alive in enumerate(self._alive) if alive],
                "board": board,
                **dict.fromkeys(arrays, np.zeros(board.shape)),
                "game_type": 1,
                "game_env": "blast",
                "position": tuple(place),
                "blast_strength": 2,
                "can_kick": False,
                "teammate": Item.NOBODY,
                "ammo": 1,
                "enemies": [Item.NOBODY],
                "step_count": self._step_count,
            }
            for place in self._places
        ]

    @staticmethod
    def featurize(observation):
        known = [*observation["board"].flat, *observation["position"], observation["step_count"]]
        return np.float32(known + [0] * (372 - len(known)))

    def get_json_info(self):
        names = "_places", "_alive", "_step_count"
        return {name: json.dumps(getattr(self, name)) for name in names}

    def set_json_info(self):
        for name, text in self._init_game_state.items():
            setattr(self, name, json.loads(text))

    def render(self, mode=None):
        assert mode == "rgb_array"
        random.random()  # Drawing must not change the game.
        cells = np.maximum(self._board() * 19, self._step_count)
        return cells.repeat(4, 0).repeat(4, 1)[:15, :, None].repeat(3, 2)

    def close(self):
        pass


def blast(**keywords):
    return games.from_lists(Blast(**keywords))
