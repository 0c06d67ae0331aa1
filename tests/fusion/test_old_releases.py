"""The tests marked `old_releases`, on the versions in requirements/oldest.txt."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import sys, gymnasium, mujoco, numpy, pytest
assert all(each.__file__.startswith(sys.argv[1]) for each in (gymnasium, mujoco, numpy))
sys.exit(pytest.main(["-q", "-m", "old_releases", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


@pytest.mark.slow
def test_the_oldest_numpy_gymnasium_and_mujoco():
    folder = Path(sys.prefix, "old", "oldest")
    assert folder.is_dir(), f"{folder} is missing; `make test` unpacks it"
    others = [each for each in Path(__file__).parent.glob("test_*.py") if each != Path(__file__)]
    # The rest import SB3, and with it torch, which is slow.
    files = [each for each in others if "old_releases" in each.read_text()]
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, folder, *files],
        env=os.environ | {"PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
