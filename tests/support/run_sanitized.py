"""Runs the tests that stress the C++ most against the build of `_core` in a given folder."""

import importlib.util
import sys
from pathlib import Path

import pytest

TESTS = [
    "api/test_codec.py",
    "conformance/test_fault_injection.py",
    "backends/test_native_refusals.py",
    "snapshot/test_snapshots.py",
    "fusion/test_recognition.py",
]

if __name__ == "__main__":
    (library,) = Path(sys.argv[1]).glob("_core*.so")
    spec = importlib.util.spec_from_file_location("fastenv._core", library)
    sys.modules[spec.name] = core = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(core)
    files = [str(Path(__file__).parents[1] / name) for name in TESTS]
    # Uncaptured, or a sanitizer's report would be lost with the process.
    sys.exit(pytest.main([*files, "-q", "--capture=no", "-m", "not slow"]))
