"""A seed gives the games that it gave in the first release."""

import json
from pathlib import Path

import pytest

from seeded_games import RUNS

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "seeded-games.json").read_text())


@pytest.mark.parametrize("name", RECORDED)
def test_a_seed_gives_the_recorded_games(name):
    assert RUNS[name](0) == RECORDED[name]


@pytest.mark.parametrize("name", ["parallel", "pool", "mixed"])
def test_so_it_does_in_workers(name):
    assert RUNS[name](2) == RECORDED[name]
