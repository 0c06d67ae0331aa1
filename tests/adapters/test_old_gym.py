"""Real releases of gym. One interpreter cannot hold two, so each gets its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("version", ["0.23.1", "0.26.2"])
def test_a_real_release_of_gym_runs(version):
    folder = Path(sys.prefix, "old", f"gym-{version}")
    assert folder.is_dir(), f"{folder} is missing; `make test` unpacks it"
    path = os.pathsep.join([str(folder), str(Path(__file__).parents[1] / "support")])
    result = subprocess.run(
        [sys.executable, "-c", "import old_gym_checks; old_gym_checks.main()"],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert f"passed with gym {version}" in result.stdout
