"""The floors of pyproject.toml, and a sample of tests on them. `make test-oldest` runs more."""

from pathlib import Path

import pytest
import tomllib
from packaging.requirements import Requirement
from packaging.version import Version

from old_releases import ROOT, assert_passes, pins


def test_each_floor_is_the_release_that_is_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    floors = {
        (requirement.name, Version(bound.version))
        for requirement in (Requirement(line) for group in groups for line in group)
        if not requirement.marker or requirement.marker.evaluate({"python_version": "3.11"})
        for bound in requirement.specifier
        if bound.operator == ">="
    }
    tested = pins("3.11", "trainers.txt") | pins("3.11")
    assert "numpy" in dict(floors)
    assert floors == {(name, tested.get(name)) for name, _ in floors}


@pytest.mark.slow
def test_the_marked_tests_pass_on_the_oldest_releases(tmp_path):
    others = [each for each in ROOT.glob("tests/*/test_*.py") if each != Path(__file__)]
    # Collecting every file would take longer than the tests.
    files = sorted(each for each in others if "mark.old_releases" in each.read_text())
    assert_passes("-m", "old_releases", f"--basetemp={tmp_path}", *files)
