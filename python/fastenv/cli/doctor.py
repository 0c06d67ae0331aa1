"""``fastenv doctor``: what a bug report or a cluster's admin needs, and a self-test."""

from __future__ import annotations

import os
import re
import resource
import shlex
import sys
from collections.abc import Callable
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

import fastenv._core as _core
from fastenv._api.make_vec import make_vec
from fastenv._backends.native.backend import INSTRUCTION_SET_VARIABLE
from fastenv._backends.placement import SLURM_VARIABLE, cpu_limits
from fastenv._common.cgroups import memory_quota
from fastenv.cli import machine
from fastenv.cli.errors import CommandError, describe, one_line

Section = dict[str, str]

_ENV, _NUM_ENVS, _STEPS = "CartPole-v1", 4, 100
# For each trial: the vectorization mode, its options, and how far a value may be from Gymnasium's.
_TRIALS: dict[str, tuple[str | None, dict[str, Any], float]] = {
    "in the main process": ("sync", {}, 0),
    "in 2 workers": (None, {"workers": 2, "env_timeout": 60}, 0),
    "native kernel": ("native", {}, 1e-5),
}


def doctor() -> None:
    """Show versions, CPUs, limits and extras, and step a small batch as a self-test."""
    _show("Versions", _versions())
    _show("Machine", _machine())
    _show("Limits", _limits())
    _show("Extras", _extras())
    outcomes = {name: _self_test(*trial) for name, trial in _TRIALS.items()}
    _show("Self-test", outcomes)
    if failed := [name for name, outcome in outcomes.items() if outcome != "ok"]:
        raise CommandError(
            f"the self-test failed ({', '.join(failed)}); put all of this output in a bug report"
        )


def _show(title: str, section: Section) -> None:
    lines = [f"  {name:<19}  {one_line(value)}" for name, value in section.items()]
    print(title, *lines, sep="\n", flush=True)


def _versions() -> Section:
    names = [machine.DISTRIBUTION, *map(_name_in, _requirements().get(None, []))]
    return {
        "python": f"{sys.version.split()[0]} at {sys.executable}",
        **{name: machine.version_of(name) or "not installed" for name in names},
        "imported from": str(Path(__file__).parents[1]),
    }


def _machine() -> Section:
    hardware = machine.hardware()
    available = _core.instruction_sets()
    chosen = os.environ.get(INSTRUCTION_SET_VARIABLE)
    in_use = f"{chosen}, from {INSTRUCTION_SET_VARIABLE}" if chosen else available[0]
    return {
        "platform": hardware["platform"],
        "cpu": hardware["cpu"],
        "instruction set": f"{in_use} (this CPU has: {', '.join(available)})",
        "usable CPUs": _usable_cpus_and_why(),
    }


def _usable_cpus_and_why() -> str:
    limits = {"the machine": os.cpu_count() or 1} | cpu_limits()
    tightest = min(limits, key=limits.__getitem__)
    others = [f"{name} gives {count}" for name, count in limits.items() if name != tightest]
    if SLURM_VARIABLE in os.environ and SLURM_VARIABLE not in limits:
        others.append(f"{SLURM_VARIABLE}={os.environ[SLURM_VARIABLE]!r} is no count, so is ignored")
    return f"{limits[tightest]}, by {tightest} ({'; '.join(others)})"


def _limits() -> Section:
    memory, quota = psutil.virtual_memory(), memory_quota()
    return {
        "descriptors": _limit(resource.RLIMIT_NOFILE, "-n"),
        "processes": _limit(resource.RLIMIT_NPROC, "-u"),
        "address space": _limit(resource.RLIMIT_AS, "-v", _gibibytes),
        "memory": f"{_gibibytes(memory.available)} available of {_gibibytes(memory.total)}",
        "cgroup memory": "unlimited" if quota is None else _gibibytes(quota),
    }


def _limit(kind: int, flag: str, spell: Callable[[int], str] = str) -> str:
    soft, hard = (
        "unlimited" if value == resource.RLIM_INFINITY else spell(value)
        for value in resource.getrlimit(kind)
    )
    return soft if soft == hard else f"{soft} (ulimit {flag} can raise it to {hard})"


def _gibibytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB"


def _extras() -> Section:
    section = {}
    for extra, requirements in _requirements().items():
        if extra is None:
            continue
        versions = {each: machine.version_of(_name_in(each)) for each in requirements}
        missing = [each for each, version in versions.items() if version is None]
        section[extra] = (
            f"missing; run: pip install {shlex.join(missing)}"
            if missing
            else ", ".join(f"{_name_in(each)} {version}" for each, version in versions.items())
        )
    return section


def _requirements() -> dict[str | None, list[str]]:
    """By extra, from the package's own metadata. None stands for what is always needed."""
    try:
        lines = metadata.requires(machine.DISTRIBUTION) or []
    except metadata.PackageNotFoundError:
        return {}
    requirements: dict[str | None, list[str]] = {}
    for line in lines:
        requirement, _, marker = line.partition(";")
        extra = re.search(r"""extra == ["']([^"']+)""", marker)
        requirements.setdefault(extra[1] if extra else None, []).append(requirement.strip())
    return requirements


def _name_in(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def _self_test(mode: str | None, options: dict[str, Any], tolerance: float) -> str:
    try:
        expected = _rollout(gym.make_vec(_ENV, _NUM_ENVS, "sync"))
        found = _rollout(make_vec(_ENV, _NUM_ENVS, mode, options))
        is_right = np.abs(found - expected).max() <= tolerance
    except Exception as error:
        return f"FAILED: {describe(error)}"
    return "ok" if is_right else "FAILED: its values differ from SyncVectorEnv's"


def _rollout(envs: gym.vector.VectorEnv[Any, Any, Any]) -> np.ndarray[Any, Any]:
    actions = np.random.default_rng(0).integers(2, size=(_STEPS, _NUM_ENVS))
    with closing(envs):
        envs.reset(seed=0)
        return np.array([np.column_stack(envs.step(each)[:4]) for each in actions])
