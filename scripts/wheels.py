"""Builds the sdist, and from it a manylinux wheel for each CPython. `make wheels` runs this."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pythons

ROOT = Path(__file__).resolve().parent.parent
PLATFORM = f"manylinux_2_17_{platform.machine()}"


def run(*arguments: str | Path, **variables: str) -> None:
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    environ = os.environ | {"PATH": path} | variables
    if subprocess.run([sys.executable, "-m", *arguments], env=environ).returncode:
        sys.exit(f"{arguments[0]} failed; its own message is above")


def debian_headers(folder: Path) -> Path:
    """Debian's Python includes MULTIARCH/python3.x/pyconfig.h, which is outside the sysroot."""
    multiarch = f"{platform.machine()}-linux-gnu"
    if not folder.exists():
        folder.mkdir()
        (folder / multiarch).symlink_to(Path("/usr/include", multiarch))
    return folder


def build_wheel(source: Path, python: Path, compiler: Path, folder: Path) -> None:
    variables = {
        "CXX": str(compiler),
        # The user's own flags are dropped: a -march=native would tie the wheel to this CPU.
        "CXXFLAGS": "",
        "LDFLAGS": "",
        "CPLUS_INCLUDE_PATH": str(debian_headers(source.with_name("include"))),
        "SKBUILD_CMAKE_DEFINE": "FASTENV_SELF_CONTAINED=ON",
        # What does not depend on Python is compiled once, since its paths stay the same.
        "CMAKE_CXX_COMPILER_LAUNCHER": str(compiler.with_name("ccache")),
        "CCACHE_DIR": str(source.with_name("cache")),
        "SKBUILD_BUILD_DIR": str(source.with_name("build")),
    }
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--quiet", "--no-deps", "--wheel-dir", scratch]
        run("pip", "--python", python, "wheel", *options, source, **variables)
        shutil.rmtree(variables["SKBUILD_BUILD_DIR"])
        (wheel,) = Path(scratch).glob("*.whl")
        # This refuses a wheel that needs anything newer from the system.
        run("auditwheel", "repair", "--plat", PLATFORM, "--only-plat", "-w", folder, wheel)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--compiler", type=Path, required=True, help="for glibc 2.17, beside ccache"
    )
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("versions", nargs="*", help="of Python; by default, all that are found")
    given = parser.parse_args()
    found = [*map(pythons.require, given.versions)] or [*map(pythons.find, pythons.VERSIONS)]
    if not any(found):
        sys.exit("no CPython from 3.10 to 3.14 with its headers was found; put one on the PATH")

    with tempfile.TemporaryDirectory() as scratch:
        run("build", "--quiet", "--sdist", "--outdir", scratch, ROOT)
        (sdist,) = Path(scratch).iterdir()
        given.folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(sdist, given.folder)
        subprocess.run(["tar", "-xzf", sdist.name], cwd=scratch, check=True)
        source = Path(scratch, sdist.name.removesuffix(".tar.gz"))
        for python in filter(None, found):
            print(f"Building for {python}", flush=True)
            build_wheel(source, python, given.compiler.absolute(), given.folder)


if __name__ == "__main__":
    main()
