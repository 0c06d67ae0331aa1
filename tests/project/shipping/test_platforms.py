"""The platforms that are only configured, and those that are refused."""

import itertools
import os

import pytest

from nodes import ROOT, TOOL_PYTHON, TOOLS, run
from pythons import VERSIONS


def test_the_workflow_and_the_shell_scripts_pass_their_checkers():
    shellcheck = TOOLS / "checkers/bin/shellcheck"
    workflows = list(ROOT.glob(".github/workflows/*.yml"))
    assert workflows
    run(TOOLS / "checkers/bin/actionlint", "-shellcheck", shellcheck, *workflows)
    run(shellcheck, ROOT / ".ci/run", *ROOT.glob("scripts/*.sh"))


@pytest.mark.parametrize(
    ("platform", "archs", "tags"),
    [
        ("linux", "x86_64 aarch64", ["manylinux_x86_64", "manylinux_aarch64"]),
        ("macos", "arm64", ["macosx_arm64"]),
    ],
)
def test_cibuildwheel_accepts_its_configuration(platform, archs, tags):
    options = ["--print-build-identifiers", "--platform", platform, "--archs", archs]
    listed = run(TOOL_PYTHON, "-m", "cibuildwheel", *options, ROOT).stdout.split()
    pairs = itertools.product(VERSIONS, tags)
    assert set(listed) == {f"cp{version.replace('.', '')}-{tag}" for version, tag in pairs}


@pytest.mark.parametrize(
    ("switches", "words"),
    [
        (["-DCMAKE_SYSTEM_NAME=Windows"], "does not support Windows: it needs Linux or macOS"),
        (["-DCMAKE_CXX_FLAGS=-m32"], "it needs a 64-bit, little-endian one"),
        (["-DCMAKE_CXX_FLAGS=-U__GNUC__ -D__GNUC__=8"], "set CXX to GCC 11 or later"),
    ],
)
def test_an_unsupported_platform_is_named(tmp_path, switches, words):
    # The probes are not linked, so no 32-bit library is needed.
    options = ["-G", "Ninja", "-DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY", *switches]
    done = run(
        "cmake", "-S", ROOT, "-B", tmp_path, *options, status=1, env=os.environ | {"CXX": "g++"}
    )
    assert words in " ".join(done.stderr.split())
