"""Gathers a wheel and all that it needs, for a node with no network. `make bundle` runs this."""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import pythons

_OLDEST_GLIBC = 17
_LEGACY_TAGS = ("manylinux2014", "manylinux2010", "manylinux1")


def platforms(glibc: str) -> list[str]:
    """Every tag that a node with this glibc accepts, newest first."""
    match = re.fullmatch(r"2\.(\d\d?)", glibc)
    if not match or int(match[1]) < _OLDEST_GLIBC:
        sys.exit(f"GLIBC={glibc!r} will not do; give 2.17 or later, as `ldd --version` shows there")
    tags = [f"manylinux_2_{minor}" for minor in range(int(match[1]), 4, -1)]
    return [f"{tag}_{platform.machine()}" for tag in [*tags, *_LEGACY_TAGS]]


def newest_wheel(folder: Path, version: str) -> Path:
    wheels = list(folder.glob(f"fastenv_rl-*-cp{version.replace('.', '')}-*manylinux*.whl"))
    if not wheels:
        sys.exit(f"{folder} has no wheel for Python {version}; run: make wheels PYTHONS={version}")
    return max(wheels, key=lambda wheel: wheel.stat().st_mtime).resolve()


def check_extras(wheel: Path, extras: str) -> None:
    """pip would only warn, and the lack would show on a node that cannot fix it."""
    (distribution,) = metadata.distributions(path=[str(wheel)])
    known = distribution.metadata.get_all("Provides-Extra", [])
    for extra in extras.replace(",", " ").split():
        if extra not in known:
            sys.exit(f"there is no extra {extra!r}; give any of {','.join(known)}")


def gather(folder: Path, version: str, glibc: str, extras: str, also: list[str]) -> Path:
    tags = [f"--platform={tag}" for tag in platforms(glibc)]
    # pip chooses dependencies for the Python that runs it, whatever --python-version says.
    pip = [sys.executable, "-m", "pip", "--python", pythons.require(version)]
    wheel = newest_wheel(folder, version)
    check_extras(wheel, extras)
    wanted = [f"{wheel}[{extras}]" if extras else wheel, *also]
    bundle = folder / f"bundle-python{version}-glibc{glibc}"
    with tempfile.TemporaryDirectory() as scratch:
        gathered = Path(scratch, "wheels")
        options = ["--quiet", "--only-binary=:all:", "--dest", gathered, *tags]
        if subprocess.run([*pip, "download", *options, "--", *wanted]).returncode:
            sys.exit(
                f"the wheels for Python {version} and glibc {glibc} could not be gathered; "
                "if pip found no match above, raise GLIBC or leave that package out"
            )
        # Replaced whole, as two versions of one package could not both be installed.
        shutil.rmtree(bundle, ignore_errors=True)
        shutil.move(gathered, bundle)
    return bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="where the wheels are")
    parser.add_argument("--glibc", required=True, help="the nodes' version, such as 2.28")
    parser.add_argument("--extras", default="", help="separated by commas")
    parser.add_argument("--also", default="", help="more requirements, separated by spaces")
    parser.add_argument("versions", nargs="+", help="of Python on the nodes")
    given = parser.parse_args()
    for version in given.versions:
        bundle = gather(given.folder, version, given.glibc, given.extras, given.also.split())
        print(f"Copy {bundle} to the node, and run: pip install --no-index {bundle.name}/*.whl")


if __name__ == "__main__":
    main()
