"""Every game that ale-py registers, fused and in Python, compared bit for bit."""

import gymnasium as gym
import pytest

from atari_stacks import Twins, assert_fused, bare, gymnasium_stack, sb3_stack

GAMES = [name[len("ALE/") : -len("-v5")] for name in gym.registry if name.startswith("ALE/")]


@pytest.mark.parametrize("stack", [gymnasium_stack, sb3_stack])
@pytest.mark.parametrize("game", GAMES)
def test_game(game, stack, short):
    if short and game != "Pong":
        pytest.skip("--short plays one game")
    # Some games have no NOOP among their own actions, and the wrappers need it.
    twins = Twins(lambda: stack(bare(game, frames=300, full_action_space=True))).play(80)
    assert twins.endings
    assert_fused(twins.fused.report(), stack)
