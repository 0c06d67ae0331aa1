"""A small grid game with the quirks of Pommerman, which is not on PyPI."""

import enum
import json
import random

import numpy as np
from gymnasium import spaces

FREE_FOR_ALL, TEAM, RADIO = 1, 2, 3


class Result(enum.Enum):
    WIN, TIE, INCOMPLETE = range(3)


class Item(enum.Enum):
    NOBODY = 9


class Character:
    def __init__(self, agent_id, game_type):
        self.agent_id, self.game_type = agent_id, game_type

    def reset(self, is_alive=True):
        self.position, self.is_alive = self.start_position, is_alive

    def set_start_position(self, position):
        self.start_position = position

    def place(self, position, is_alive):
        self.position, self.is_alive = position, is_alive


class Placeholder:
    """The base of all agents. It forwards unknown names to its character.

    That is a class until a game seats the agent. So the agent seems to have a ``reset``, and
    loading or copying it recurses without end.
    """

    def __init__(self):
        self._character = Character

    def __getattr__(self, name):
        return getattr(self._character, name)

    def init_agent(self, agent_id, game_type):
        self._character = self._character(agent_id, game_type)

    def act(self, observation, action_space):
        raise NotImplementedError("a learner was meant to sit here")


class Wanderer(Placeholder):
    """Remembers its moves, across resets too, and answers a radio game with a bare move."""

    def __init__(self):
        super().__init__()
        self.recent = [0]

    def act(self, observation, action_space):
        assert self.is_alive
        assert self.position == observation["position"]
        self.recent.append((sum(self.recent) + random.randrange(6)) % 6)
        self.recent = self.recent[-3:]
        return self.recent[-1]


class Sampler(Placeholder):
    def act(self, observation, action_space):
        return action_space.sample()


class Blast:
    """Action 5 blasts the cells beside a player, and each step lightning strikes one cell."""

    SIZE = 4
    MOVES = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1), (0, 0))

    def __init__(self, agents=None, max_steps=20, teams=False):
        self._agents = agents or [Wanderer() for _ in range(4)]
        self._max_steps = max_steps
        self._game_type = TEAM if teams else FREE_FOR_ALL
        self._init_game_state = self.training_agent = None
        # One against one, it declares more features than it gives.
        self.observation_space = spaces.Box(0, 99, (372 + 2 * (len(self._agents) == 2),))
        self.action_space = spaces.Discrete(6)
        for seat, agent in enumerate(self._agents):
            agent.init_agent(seat, self._game_type)

    def seed(self, seed=None):
        return [seed]

    def set_training_agent(self, agent_id):
        self.training_agent = agent_id

    def act(self, observations):
        return [
            agent.act(observations[agent.agent_id], action_space=self.action_space)
            if agent.is_alive
            else 0
            for agent in self._agents
            if agent.agent_id != self.training_agent
        ]

    def reset(self):
        if self._init_game_state is not None:
            self.set_json_info()
        else:
            cells = random.sample(range(self.SIZE**2), len(self._agents))
            for agent, cell in zip(self._agents, cells, strict=True):
                agent.set_start_position(divmod(cell, self.SIZE))
                agent.reset()
            self._step_count = 0
        return self._observations()

    def step(self, actions):
        assert [type(action) for action in actions] == [int] * len(self._agents)
        living = [agent for agent in self._agents if agent.is_alive]
        for agent in living:
            moved = np.add(agent.position, self.MOVES[actions[agent.agent_id]])
            agent.place(tuple(moved.clip(0, self.SIZE - 1).tolist()), True)
        lightning = divmod(random.randrange(self.SIZE**2), self.SIZE)
        blasts = [agent.position for agent in living if actions[agent.agent_id] == 5]
        for agent in living:
            place = agent.position
            if place == lightning or any(abs(np.subtract(place, b)).sum() == 1 for b in blasts):
                agent.place(place, False)
        self._step_count += 1
        return self._observations(), *self._verdict()

    def _verdict(self):
        """A free-for-all pays the dead -1 on every step. A team game pays only at its end."""
        alive, has_teams = [a.is_alive for a in self._agents], self._game_type != FREE_FOR_ALL
        seats = range(len(alive))
        sides = [seat % 2 if has_teams else seat for seat in seats]
        left = {sides[seat] for seat in seats if alive[seat]}
        if len(left) == 1:
            winners = [seat for seat in seats if sides[seat] in left]
            rewards = [1 if seat in winners else -1 for seat in seats]
            return rewards, True, {"result": Result.WIN, "winners": winners}
        lost_learner = self.training_agent is not None and not alive[self.training_agent]
        if not left or (lost_learner and not has_teams) or self._step_count >= self._max_steps:
            return [-1 for _ in seats], True, {"result": Result.TIE}
        rewards = [0 if each or has_teams else -1 for each in alive]
        return rewards, False, {"result": Result.INCOMPLETE}

    def _board(self):
        board = np.zeros((self.SIZE, self.SIZE), np.uint8)
        for agent in self._agents:
            if agent.is_alive:
                board[agent.position] = 10 + agent.agent_id
        return board

    def _observations(self):
        board = self._board()
        arrays = ("bomb_blast_strength", "bomb_life", "bomb_moving_direction", "flame_life")
        return [
            {
                "alive": [10 + each.agent_id for each in self._agents if each.is_alive],
                "board": board,
                **dict.fromkeys(arrays, np.zeros(board.shape)),
                "game_type": self._game_type,
                "game_env": "blast",
                "position": agent.position,
                "blast_strength": 2,
                "can_kick": False,
                "teammate": Item.NOBODY,
                "ammo": 1,
                "enemies": [Item.NOBODY],
                "step_count": self._step_count,
            }
            for agent in self._agents
        ]

    @staticmethod
    def featurize(observation):
        known = [*observation["board"].flat, *observation["position"], observation["step_count"]]
        return np.float32(known + [0] * (372 - len(known)))

    def get_json_info(self):
        agents = [[agent.position, agent.is_alive] for agent in self._agents]
        return {"agents": json.dumps(agents), "step_count": json.dumps(self._step_count)}

    def set_json_info(self):
        self._step_count = json.loads(self._init_game_state["step_count"])
        saved = json.loads(self._init_game_state["agents"])
        for agent, (position, is_alive) in zip(self._agents, saved, strict=True):
            agent.set_start_position(tuple(position))
            agent.reset(is_alive)

    def render(self, mode=None):
        assert mode == "rgb_array"
        random.random()  # Drawing must not change the game.
        cells = np.maximum(self._board() * 19, self._step_count)
        return cells.repeat(4, 0).repeat(4, 1)[:15, :, None].repeat(3, 2)

    def close(self):
        pass


class RadioBlast(Blast):
    """Each player also sends its teammate two words. The last ones outlive a reset."""

    def __init__(self, agents=None):
        super().__init__(agents, teams=True)
        self._game_type = RADIO
        self._radio_from_agent = dict.fromkeys(range(4), (0, 0))
        self.observation_space = spaces.Box(0, 99, (388,))
        self.action_space = spaces.Tuple([spaces.Discrete(n) for n in (6, 8, 8)])

    def step(self, actions):
        assert {type(action) for action in actions} <= {int, tuple, list}
        whole = [(action, 0, 0) if type(action) is int else action for action in actions]
        self._radio_from_agent = {seat: tuple(action[1:]) for seat, action in enumerate(whole)}
        return super().step([action[0] for action in whole])

    def _observations(self):
        return [
            each | {"message": self._radio_from_agent[(seat + 2) % 4]}
            for seat, each in enumerate(super()._observations())
        ]

    @staticmethod
    def featurize(observation):
        return super().featurize(observation)  # Raises TypeError, as Pommerman's does.

    def get_json_info(self):
        return super().get_json_info() | {"radio": json.dumps([*self._radio_from_agent.values()])}

    def set_json_info(self):
        super().set_json_info()
        self._radio_from_agent = dict(enumerate(json.loads(self._init_game_state["radio"])))
