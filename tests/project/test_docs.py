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
# Its code needs Ray, which only tests/backends/on_ray may start.
ON_RAY = ROOT / "docs/clusters.md"


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page != ON_RAY], ids=lambda p: p.name
)
def test_the_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page)))
    run = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, _, anchor in re.findall(r"\]\((?!http)([^)#]*)(#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_page_and_option_is_listed():
    for page in PAGES[1:]:
        assert f"(docs/{page.name})" in PAGES[0].read_text()
    for option in fastenv.Options.__annotations__:
        assert f"`{option}`" in (ROOT / "docs/options.md").read_text()
