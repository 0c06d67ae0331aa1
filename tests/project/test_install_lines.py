"""What users are told to install, and what importing fastenv costs them."""

import re
import sys
from pathlib import Path

import pytest

import fastenv
from rigs import run_script

ROOT = Path(__file__).parents[2]
# Neither name may be asked of an index: one is a stranger's, and the other is free for the taking.
FETCHES_BY_NAME = re.compile(
    r"""\b(pip3?|pipx|uv|poetry|conda) +(install|add|download)\b(?![^\n`]*--no-index)"""
    r"""[^\n`#]*?[ "']fastenv([-_]rl)?(?![\w/-]| *(\[.*\])? *@)"""
)


@pytest.mark.parametrize(
    ("line", "fetches"),
    [
        ("pip install fastenv", True),
        ("run: pip install -U numpy 'fastenv[sb3]>=1'", True),
        ("uv add fastenv-rl", True),
        ('pip install ".[sb3]"  # into fastenv', False),
        ("pip install --no-index --find-links bundle fastenv-rl", False),
        ("pip install wheelhouse/fastenv_rl-0.1.0.tar.gz", False),
        ('pip install "fastenv-rl[sb3] @ git+file:///src"', False),
    ],
)
def test_a_line_that_would_fetch_by_name_is_recognised(line, fetches):
    assert bool(FETCHES_BY_NAME.search(line)) == fetches


def test_no_install_line_fetches_fastenv_by_name():
    patterns = [
        "*.md",
        "Makefile",
        "CMakeLists.txt",
        "docs/*.md",
        ".github/*/*.yml",
        "cpp/**/*.?pp",
    ]
    patterns += [f"{folder}/**/*.py" for folder in ("python", "examples", "scripts", "benchmarks")]
    for pattern in patterns:
        files = list(ROOT.glob(pattern))
        assert files, pattern
        for file in files:
            assert not FETCHES_BY_NAME.search(file.read_text()), file


def test_the_missing_tianshou_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tianshou", None)
    with pytest.raises(ImportError, match=r"needs the tianshou extra .* pip install tianshou"):
        fastenv.tianshou  # noqa: B018


def test_importing_fastenv_loads_no_extra(tmp_path):
    source = """
        import sys, fastenv
        heavy = "torch stable_baselines3 tensorboard matplotlib ray grpc pettingzoo minari typer"
        print(sorted(set(heavy.split()) & set(sys.modules)))
        """
    assert run_script(tmp_path, source) == "[]\n"
