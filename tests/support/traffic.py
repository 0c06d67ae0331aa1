"""The figures of traffic in docs/clusters.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/clusters.md"
ENVS = 100  # As the page says.


def bytes_an_env(way, observation_bytes):
    """To the env, and to the learner."""
    row = re.search(rf"^\| {way} \| (\d+) \| \*o\* \+ (\d+) \|$", PAGE.read_text(), re.MULTILINE)
    return int(row[1]), observation_bytes + int(row[2])


def assert_as_documented(way, observation_bytes, *sizes):
    """Whatever a message adds to its envs' bytes must come to less than a byte for each."""
    assert tuple(size // ENVS for size in sizes) == bytes_an_env(way, observation_bytes)
