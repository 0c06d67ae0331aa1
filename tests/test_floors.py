"""The rules of docs/architecture.md that import-linter, in `make lint`, cannot see."""

import ast
import re
from pathlib import Path

import pytest

import fastenv

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "python/fastenv"


@pytest.mark.parametrize(("floor", "allowed"), [("core", {"core"}), ("envs", {"core", "envs"})])
def test_cpp_includes_nothing_from_above(floor, allowed):
    sources = list(ROOT.glob(f"cpp/{floor}/*.?pp"))
    assert sources
    for source in sources:
        for bracket, path in re.findall(r'#\s*include\s*(["<])([^">]+)', source.read_text()):
            top = path.split("/")[0]
            if bracket == '"' or (ROOT / "cpp" / top).exists():
                assert top in allowed, f"{source} includes {path}"
            assert top not in ("Python.h", "pybind11", "numpy"), f"{source} includes {path}"


def test_only_the_command_takes_public_names_from_the_top_package():
    sources = [each for each in PACKAGE.rglob("*.py") if PACKAGE / "cli" not in each.parents]
    assert sources
    public = {name for name in fastenv.__all__ if not list(PACKAGE.glob(name))}
    for source in sources:
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module == "fastenv":
                assert not public & {each.name for each in node.names}, source
            elif isinstance(node, ast.Import):
                assert "fastenv" not in [each.name for each in node.names], source
