"""How many workers there are, and which envs, CPU and variables each one gets."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import resource
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fastenv._common.cgroups import cpu_quota, memory_quota
from fastenv._common.options import Options

WORKERS_VARIABLE = "FASTENV_WORKERS"
SLURM_VARIABLE = "SLURM_CPUS_PER_TASK"
# The least that a forked worker comes to use, as it writes to the pages that it inherited.
_WORKER_BYTES = 10 * 2**20
_FILES_PER_WORKER = 2


class Place(NamedTuple):
    env_ids: range
    home_cpu: int  # -1 leaves it to the kernel.
    environ: dict[str, str]
    twin: int = 0  # 1 if it holds the spares of those envs.
    number: int = 0  # Among the first places. One that was split off keeps its origin's.
    checks_envs: bool = False  # Whether an env that may disturb the others is moved out.
    reason: str = ""


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cpu_limits(root: Path = Path("/")) -> dict[str, int]:
    """Each limit on this process's CPUs, by its source."""
    limits = {"the affinity mask": len(allowed_cpus())}
    if quota := cpu_quota(root):
        limits["a cgroup's quota"] = math.ceil(quota)
    # Some clusters enforce no limit. The variable is not fastenv's, so a bad value is no error.
    with contextlib.suppress(ValueError):
        if (granted := int(os.environ.get(SLURM_VARIABLE, ""))) > 0:
            limits[SLURM_VARIABLE] = granted
    return limits


def usable_cpus(root: Path = Path("/")) -> int:
    return min(cpu_limits(root).values())


def place_workers(num_envs: int, options: Options) -> list[Place]:
    """No places means that the envs stay in the main process."""
    workers = chosen_workers(options)
    is_auto = workers == "auto"
    worker_env = options.get("worker_env")
    twins = 2 if "spare_fns" in options else 1
    cluster = options.get("cluster")
    if is_auto:
        room = usable_cpus if cluster is None else cluster._room  # noqa: SLF001
        # A reset is hidden only if no env that is playing shares its process.
        workers = room() if twins == 1 else num_envs
        if isinstance(worker_env, (list, tuple)):
            workers = max(len(worker_env) // twins, 1)
    count = min(int(workers), num_envs)
    if count == 0:
        return []
    bounds = list(itertools.pairwise(itertools.accumulate(even_sizes(num_envs, count), initial=0)))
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
            twin * count + index,
            is_auto and bound[1] - bound[0] > 1,
            _reason(bound[1] - bound[0], None if is_auto else count),
        )
        for twin in range(twins)
        for index, bound in enumerate(bounds)
    ]


def even_sizes(total: int, parts: int) -> list[int]:
    """None is empty, so there may be fewer parts."""
    return [total // parts + (index < total % parts) for index in range(min(parts, total))]


def chosen_workers(options: Options) -> int | str:
    """The variable comes first, so that it works inside a trainer that passes its own options."""
    if not (text := os.environ.get(WORKERS_VARIABLE, "").strip().lower()):
        given = options.get("workers")
        return "auto" if given is None else given
    if text != "auto" and not (text.isascii() and text.isdigit()):
        raise ValueError(
            f"{WORKERS_VARIABLE}={text!r} is not valid: give auto, 0 (no worker processes) or a "
            "number of processes, or unset it"
        )
    return text if text == "auto" else int(text)


def _reason(envs: int, workers: int | None) -> str:
    if workers is not None:
        return f"workers={workers} was given"
    return "its code keeps to itself" if envs > 1 else "there is a worker for it alone"


def split(place: Place, doubts: Mapping[int, str | None]) -> list[Place]:
    """Places for the envs that a worker declined: one each for those with a doubt."""
    places = []
    for has_doubt, run in itertools.groupby(doubts, lambda env_id: doubts[env_id] is not None):
        env_ids = list(run)
        for group in [[each] for each in env_ids] if has_doubt else [env_ids]:
            places.append(
                place._replace(
                    env_ids=range(group[0], group[-1] + 1),
                    home_cpu=-1,
                    checks_envs=len(group) > 1,
                    reason=doubts[group[0]] or _reason(len(group), None),
                )
            )
    return places


def check_room(places: Sequence[Place], *, is_local: bool) -> None:
    """Raises if the machine cannot hold a further process for each of these."""
    import psutil

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    tasks = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    limits = {"`ulimit -n`": (files - psutil.Process().num_fds()) // _FILES_PER_WORKER}
    if is_local:
        limits["its free memory"] = psutil.virtual_memory().available // _WORKER_BYTES
        if (quota := memory_quota()) is not None:
            limits["its cgroup's memory"] = quota // _WORKER_BYTES
        limits["`ulimit -u`"] = tasks if tasks > 0 else len(places)
    for limit, room in limits.items():
        if len(places) > room:
            example = next(place for place in places if len(place.env_ids) == 1)
            raise ValueError(
                f"{len(places)} more worker processes are needed, and this machine holds {room}, "
                f"by {limit}. Env {example.env_ids[0]}, for one, needs its own: {example.reason}. "
                "Use fewer envs, raise the limit or, if the envs can share a process, say so with "
                "workers=<a number>"
            )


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
