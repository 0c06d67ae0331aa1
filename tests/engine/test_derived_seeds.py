import json
from pathlib import Path

import pytest

from derived_seeds import RUNS

RECORDED = json.loads((Path(__file__).parents[1] / "data/derived-seeds-0.1.json").read_text())


@pytest.mark.parametrize("name", RECORDED)
def test_derived_seeds_are_those_of_the_released_version(name):
    assert RUNS[name]() == RECORDED[name]
