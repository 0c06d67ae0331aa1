"""The agent protocol that evaluation and games share."""

import pickle

import pytest
from gymnasium.spaces import Discrete

from fastenv._agents import Agent


class Counting:
    def reset(self, seed):
        self.count = seed

    def act(self, observation):
        self.count += 1
        return self.count


class Character:
    def reset(self):
        raise AssertionError("this is the game's to call")


class Forwarding:
    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        return getattr(self.target, name)

    def act(self, observation, action_space):
        return action_space.n


@pytest.mark.parametrize("character", [Character, Character()])
def test_a_reset_forwarded_to_a_game_character_is_not_called(character):
    agent = Agent(Forwarding(character), Discrete(6))
    agent.reset(0)
    assert agent.act(None, {}) == 6


def test_a_reset_forwarded_to_another_agent_is_called():
    inner = Counting()
    Agent(Forwarding(inner), Discrete(6)).reset(7)
    assert inner.count == 7


def test_an_agent_can_be_pickled_in_an_episode():
    agent = Agent(Counting(), Discrete(9))
    agent.reset(3)
    copy = pickle.loads(pickle.dumps(agent))
    assert [agent.act(None, {}), copy.act(None, {})] == [4, 4]
    copy.reset(0)
    assert copy.act(None, {}) == 1
