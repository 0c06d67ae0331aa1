"""Runs tests on the releases in requirements/oldest.txt, and is the pytest plugin of those runs."""

import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]
FOLDER = Path(sys.prefix, "old", "oldest")


def pins(python_version=f"{sys.version_info.major}.{sys.version_info.minor}", file="oldest.txt"):
    lines = (ROOT / "requirements" / file).read_text().splitlines()
    pinned = [Requirement(line) for line in lines if re.match(r"\S+==", line)]
    return {
        each.name: Version(str(each.specifier).removeprefix("=="))
        for each in pinned
        if not each.marker or each.marker.evaluate({"python_version": python_version})
    }


def assert_passes(*arguments, python=(sys.executable,)):
    assert FOLDER.is_dir(), f"{FOLDER} is missing; `make test` unpacks it"
    pytest_words = ["-m", "pytest", "-q", "-p", __name__, "-p", "no:cacheprovider", "--tb=short"]
    done = subprocess.run(
        [*python, *pytest_words, *arguments],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(FOLDER)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5000:]
    print(done.stdout.splitlines()[-1])


def pytest_configure():
    assert {name: Version(metadata.version(name)) for name in pins()} == pins()
