"""Every Python block of the manual runs, and every link in it leads somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import fastenv
from fastenv.cli.app import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Only tests/backends/on_ray may start Ray, and only `make test-trainers` installs the trainers.
RUN_ELSEWHERE = {"clusters.md", "trainers.md"}


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page) and page.name not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_the_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page)))
    run = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_no_python_block_escapes_being_run():
    assert [page.name for page in PAGES if blocks(page, "py")] == []


def shell_commands(program):
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", " ")
    found = [shlex.split(line, comments=True) for line in re.findall(f"(?m)^{program} .*", text)]
    assert found
    return found


@pytest.mark.parametrize("words", shell_commands("fastenv"), ids=" ".join)
def test_the_command_accepts_the_manuals_flags(words):
    command = typer.main.get_command(app).commands[words[1]]
    assert command.make_context(words[1], words[2:]).params["env"] in words


@pytest.mark.parametrize("words", shell_commands("make"), ids=" ".join)
def test_make_has_the_manuals_targets(words):
    run = subprocess.run([*words, "--dry-run"], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("*.md")}), ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, _, anchor in re.findall(r"\]\((?!http)([^)#]*)(#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_pages_that_the_code_names_exist():
    files = [ROOT / "Makefile", ROOT / "CMakeLists.txt"]
    for folder in ("python", "examples", "scripts", "benchmarks", "tests"):
        files += ROOT.glob(f"{folder}/**/*.py")
    named = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_page_and_option_is_listed():
    for page in PAGES[1:]:
        assert f"(docs/{page.name})" in PAGES[0].read_text()
    for option in fastenv.Options.__annotations__:
        assert f"`{option}`" in (ROOT / "docs/reference.md").read_text()


def test_every_public_function_and_class_is_mentioned():
    record = (ROOT / "tests/data/public-names.txt").read_text()
    names = re.findall(r"(?m)^fastenv\.(?:[a-z0-9]+\.)?(\w+)(?:\(|$)", record)
    code = re.findall(r"(?s)```.*?```|`.*?`", "".join(page.read_text() for page in PAGES))
    assert names
    assert set(names) - set(re.findall(r"\w+", " ".join(code))) == set()
