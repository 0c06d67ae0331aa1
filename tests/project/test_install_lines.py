"""What users are told to install, and what importing fastenv costs them."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib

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
        ('pip install "fastenv-rl[sb3] @ git+file://localhost/src"', False),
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


@pytest.mark.slow
def test_the_pip_of_a_new_venv_takes_each_line_that_installs_a_clone(tmp_path):
    """That pip is as old as its Python. The shipping tests install wheels, and compile."""
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=test"]):
        subprocess.run([*git, *command], cwd=tmp_path, check=True, capture_output=True)

    text = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    text = text.replace("/path/to/clone", str(tmp_path))
    lines = [
        shlex.split(line, comments=True) for line in re.findall(r"pip install ([^`\n]*)", text)
    ]
    wanted = {word for line in lines for word in line if re.match(r"\.($|\[)|fastenv", word)}
    assert {".[sb3]"} < wanted
    pip = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", "--no-index"]
    pip += ["--no-deps", "--no-build-isolation"]
    # Those that differ only in their extras are tried once.
    for word in {re.sub(r"\[.*\]", "", word): word for word in sorted(wanted)}.values():
        done = subprocess.run([*pip, word], cwd=tmp_path, capture_output=True, text=True)
        assert "Would install fastenv" in done.stdout, done.stderr
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for names in re.findall(r"\[(.*?)\]", " ".join(wanted)):
        assert set(names.split(",")) <= extras.keys()


def test_importing_fastenv_loads_no_extra(tmp_path):
    source = """
        import sys, fastenv
        heavy = "torch stable_baselines3 tensorboard matplotlib ray grpc pettingzoo minari typer"
        print(sorted(set(heavy.split()) & set(sys.modules)))
        """
    assert run_script(tmp_path, source) == "[]\n"
