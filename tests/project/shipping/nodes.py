"""A stand-in for a compute node, and the tools that `make test-shipping` has installed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pythons

ROOT = Path(__file__).parents[3]
WHEELHOUSE = ROOT / "build/wheelhouse"
TOOLS = Path(os.environ.get("FASTENV_TOOLS") or Path(sys.prefix, "packaging"))
TOOL_PYTHON = TOOLS / "python/bin/python"


def run(*command, status=0, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert done.returncode == status, done.stdout + done.stderr
    return done


class Node:
    """A fresh venv outside the checkout. What runs there has no compiler and no network."""

    def __init__(self, folder, version):
        self.folder = folder
        self.python = folder / "venv/bin/python"
        run(pythons.require(version), "-m", "venv", "--without-pip", folder / "venv")
        for name in ("support/compare.py", "support/scripted.py", "project/shipping/rollouts.py"):
            shutil.copy(ROOT / "tests" / name, folder)
        options = ["--python", self.python, "install", "--quiet", "--no-compile"]
        self.pip_install = [TOOL_PYTHON, "-m", "pip", *options]

    def run(self, *command, status=0, **variables):
        environ = {"PATH": str(self.python.parent), "HOME": str(self.folder), **variables}
        offline = [shutil.which("unshare"), "--map-root-user", "--net"]
        return run(*offline, *command, status=status, cwd=self.folder, env=environ)

    def findings(self, *arguments, emulator=()):
        found = json.loads(self.run(*emulator, self.python, "rollouts.py", *arguments).stdout)
        assert Path(found["module"]).is_relative_to(self.folder)
        return found
