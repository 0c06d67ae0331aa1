"""The limits that Linux control groups put on this process."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path

_NO_MEMORY_LIMIT = 2**62  # Version 1 spells "no limit" as a number near 2**63.


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The tightest quota, in CPUs."""
    found = _limits(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return min((each[0] / each[1] for each in found if len(each) == 2), default=None)


def memory_quota(root: Path = Path("/")) -> int | None:
    """The tightest limit, in bytes."""
    found = _limits(root, "memory", ["memory.limit_in_bytes"], ["memory.max"])
    return min((each[0] for each in found if each[0] < _NO_MEMORY_LIMIT), default=None)


def _limits(
    root: Path, controller: str, version_1: list[str], version_2: list[str]
) -> Iterator[list[int]]:
    """The numbers in these files, for each group that sets them."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        names = version_1 if controllers else version_2
        # CentOS 7 lists "cpuacct,cpu", and mounts "cpu,cpuacct".
        mounts = {controllers, ",".join(sorted(controllers.split(",")))}
        # A parent's limit binds too, and a container sees its own group at the top.
        for mount, level in itertools.product(mounts, (Path(group), *Path(group).parents)):
            folder = root / "sys/fs/cgroup" / mount / str(level).lstrip("/")
            words = " ".join(_read(folder / name) for name in names).split()
            if words and all(word.isdigit() and int(word) for word in words):
                yield [int(word) for word in words]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except (OSError, ValueError):
        return ""
