"""The rules of docs/architecture.md that import-linter, in `make lint`, cannot see."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python/fastenv"


@pytest.mark.parametrize(
    ("layer", "allowed"),
    [("ipc", {"ipc"}), ("batch", {"ipc", "batch"}), ("kernels", {"ipc", "batch", "kernels"})],
)
def test_cpp_includes_nothing_from_above(layer, allowed):
    sources = list(ROOT.glob(f"cpp/{layer}/*.?pp"))
    assert sources
    for source in sources:
        for bracket, path in re.findall(r'#\s*include\s*(["<])([^">]+)', source.read_text()):
            top = path.split("/")[0]
            if bracket == '"' or (ROOT / "cpp" / top).exists():
                assert top in allowed, f"{source} includes {path}"
            assert top not in ("Python.h", "pybind11", "numpy"), f"{source} includes {path}"


def test_only_the_command_imports_the_top_package():
    sources = [each for each in PACKAGE.rglob("*.py") if PACKAGE / "cli" not in each.parents]
    sources.remove(PACKAGE / "__init__.py")
    for source in sources:
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.module != "fastenv", source
            elif isinstance(node, ast.Import):
                assert "fastenv" not in [each.name for each in node.names], source
