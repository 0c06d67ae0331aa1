"""Finds the CPythons that wheels can be built for."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

VERSIONS = ("3.10", "3.11", "3.12", "3.13", "3.14")

# Prints a version only for an ordinary CPython that has its headers.
_PROBE = """
import os, sys, sysconfig
has_headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
if sys.implementation.name == "cpython" and not sys.abiflags and has_headers:
    print("%d.%d" % sys.version_info[:2])
"""


def _candidates(version: str) -> Iterator[Path]:
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    # A shim of pyenv's may work here and fail in another folder.
    folders = [Path(each) for each in os.get_exec_path() if Path(each) != pyenv / "shims"]
    for folder in [*folders, *sorted(pyenv.glob("versions/*/bin"))]:
        if os.access(folder / f"python{version}", os.X_OK):
            yield folder.absolute() / f"python{version}"


def find(version: str) -> Path | None:
    for python in _candidates(version):
        probe = subprocess.run([python, "-I", "-c", _PROBE], capture_output=True, text=True)
        if probe.stdout.strip() == version:
            return python
    return None


def require(version: str) -> Path:
    if version not in VERSIONS:
        sys.exit(f"there are no wheels for Python {version!r}; give one of {', '.join(VERSIONS)}")
    return find(version) or sys.exit(
        f"no CPython {version} with its headers was found; "
        f"put python{version} on the PATH, or run: pyenv install {version}"
    )
