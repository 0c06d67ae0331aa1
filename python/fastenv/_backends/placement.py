"""How many workers there are, and which envs, CPU and variables each one gets."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from fastenv._common.options import Options


class Place(NamedTuple):
    env_ids: range
    home_cpu: int  # -1 leaves it to the kernel.
    environ: dict[str, str]
    twin: int = 0  # 1 if it holds the spares of those envs.


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cpus(root: Path = Path("/")) -> int:
    """The CPUs of the affinity mask, or fewer if a cgroup's quota pays for fewer."""
    return max(1, min([len(allowed_cpus()), *map(math.ceil, _cpu_quotas(root))]))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except (OSError, ValueError):
        return ""


def _cpu_quotas(root: Path) -> Iterator[float]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A parent's quota binds too, and a container sees its own group at the top.
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / str(level).lstrip("/")
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = " ".join(_read(folder / name) for name in files).split()
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                yield int(words[0]) / int(words[1])


def place_workers(num_envs: int, options: Options) -> list[Place]:
    """No places means that the envs stay in the caller."""
    workers = options.get("workers", "auto")
    worker_env = options.get("worker_env")
    twins = 2 if "spare_fns" in options else 1
    cluster = options.get("cluster")
    if workers is None or workers == "auto":
        room = usable_cpus if cluster is None else cluster._room
        # A reset is hidden only if no env that is playing shares its process.
        workers = room() if twins == 1 else num_envs
        if isinstance(worker_env, (list, tuple)):
            workers = max(len(worker_env) // twins, 1)
    count = min(int(workers), num_envs)
    if count == 0:
        return []
    sizes = [num_envs // count + (index < num_envs % count) for index in range(count)]
    bounds = list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))
    # With a worker for every CPU, two jobs load all CPUs alike. With fewer, the kernel knows best
    # which are free.
    cpus = allowed_cpus()
    has_homes = count == len(cpus) > 1 and twins == 1 and cluster is None
    return [
        Place(
            range(*bound),
            cpus[index] if has_homes else -1,
            _environ(options, twin * count + index),
            twin,
        )
        for twin in range(twins)
        for index, bound in enumerate(bounds)
    ]


def _environ(options: Options, worker: int) -> dict[str, str]:
    given = options.get("worker_env")
    if callable(given):
        given = given(worker)
    elif isinstance(given, (list, tuple)):
        if worker >= len(given):
            raise ValueError(
                f"worker_env has {len(given)} entries and none for worker {worker}; "
                "give one for each worker"
            )
        given = given[worker]
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(f"worker_env gave {given!r} for worker {worker}; give a dict of variables")
    environ = {}
    for name, value in given.items():
        text = str(value) if isinstance(value, (str, int, os.PathLike)) else None
        if (
            not isinstance(name, str)
            or not name
            or "=" in name
            or text is None
            or "\0" in name + text
        ):
            raise ValueError(
                f"worker_env gave {name!r}: {value!r} for worker {worker}; "
                "give a variable's name and its text"
            )
        environ[name] = text
    return environ
