"""Where a run's time went, and the one change that would save the most of it."""

from __future__ import annotations

import io
import itertools
import operator
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fastenv._common.errors import name_envs

PARTS = {
    "steps": "env steps and calls",
    "resets": "env resets",
    "waiting": "waiting for the slowest worker",
    "fastenv": "fastenv",
    "user": "your code between steps",
}
_LEAST_SAVING = 0.1  # Of the whole time. A smaller one is not worth a change.
_LEARNERS_SHARE = 2 / 3
_ROUND_TRIP_SECONDS = 50e-6  # Roughly what workers add to a step, beside a learner.
_WAITING_CPU_SHARE = 0.25  # Envs that compute seldom get less, even on a loaded machine.


class Times(NamedTuple):
    """Sums in seconds, as ``Driver.times`` gives them. See cpp/ipc/time_split.hpp."""

    user: float
    own: float
    waiting: float
    total_work: float
    mean_work: float
    mean_resets: float
    slowest: float
    slowest_steps: float
    rounds: int

    def since(self, earlier: Times) -> Times:
        return Times(*map(operator.sub, self, earlier))


class Setup(NamedTuple):
    workers: int
    cpus: int
    is_pool: bool
    has_spares: bool
    is_native: bool
    envs: int
    cpu_share: float | None  # Of the workers' work, what ran on this machine's CPUs, if known.
    is_async: bool  # Whether the envs of one process wait at the same time.

    @property
    def stepping_workers(self) -> int:
        """The workers that hold no spares."""
        return self.workers // 2 if self.has_spares else self.workers

    @property
    def envs_wait(self) -> bool:
        return self.is_async if self.cpu_share is None else self.cpu_share < _WAITING_CPU_SHARE


class WorkerClocks:
    """The CPU time of local workers from now on, which tells envs that wait from busy ones."""

    def __init__(self, pids: Iterable[int]) -> None:
        self._began = _cpu_seconds(pids)

    def share_of(self, work: float, pids: Iterable[int]) -> float | None:
        """None if a worker has been replaced, since its time went with it."""
        if not (self._began and work) or (now := _cpu_seconds(pids)).keys() != self._began.keys():
            return None
        return min((sum(now.values()) - sum(self._began.values())) / work, 1.0)


def _cpu_seconds(pids: Iterable[int]) -> dict[int, float]:
    try:
        # The id that Linux's clock_getcpuclockid gives. /proc counts only whole ticks.
        return {pid: time.clock_gettime(~pid << 3 | 2) for pid in pids}
    except OSError:
        return {}


class Report(dict[str, Any]):
    """Plain data that prints as a table. It was worked out from ``times`` and ``setup``."""

    times: Times
    times_after: Times  # With the round in which the report itself asked the envs.
    setup: Setup

    def __str__(self) -> str:
        from rich import box
        from rich.console import Console
        from rich.table import Table

        table = Table("Time in", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for heading in ("seconds", "share"):
            table.add_column(heading, justify="right")
        whole = sum(self["seconds"].values()) or 1.0
        for part, seconds in self["seconds"].items():
            table.add_row(PARTS[part], f"{seconds:,.3f}", f"{seconds / whole:.0%}")
        text = io.StringIO()
        Console(file=text, width=100).print(table)
        lines = [
            f"{self['steps']:,} env steps in {whole:,.1f} s",
            "",
            *map(str.rstrip, text.getvalue().splitlines()),
            "",
            *_by_envs("Placement", map(_spell_placement, self["placement"])),
            *_by_envs("Fusing", map(_spell_fusion, self["fusion"])),
            f"Advice: {self['advice']['reason']}",
        ]
        return "\n".join(lines)

    __repr__ = __str__


def _by_envs(title: str, texts: Iterator[str]) -> Iterator[str]:
    for text, run in itertools.groupby(enumerate(texts), lambda pair: pair[1]):
        yield f"{title}, {name_envs(env_id for env_id, _ in run)}: {text}"


def _spell_placement(place: dict[str, Any]) -> str:
    return str(place["reason"])


def _spell_fusion(layers: list[dict[str, Any]]) -> str:
    fused = [each["layer"] for each in layers if each["fused"]]
    others = [f"{each['layer']} ({each['reason']})" for each in layers if not each["fused"]]
    if not fused:
        return f"none; the env runs as Python: {others[-1]}" if others else "none"
    return ", ".join(fused) + (f"; as Python: {', '.join(others)}" if others else "")


def split(times: Times) -> dict[str, float]:
    """The parts add up to the whole. Envs' work beside the user's own code took no time."""
    in_envs = min(times.mean_work, times.waiting)
    resets = in_envs * times.mean_resets / times.mean_work if times.mean_work else 0.0
    return {
        "steps": in_envs - resets,
        "resets": resets,
        "waiting": times.waiting - in_envs,
        "fastenv": times.own,
        "user": times.user,
    }


def advise(times: Times, setup: Setup, *, has_steps: bool = True) -> dict[str, str | None]:
    whole = times.user + times.own + times.waiting
    if not (has_steps and times.rounds and whole):
        return {"change": None, "reason": "step the envs first."}
    saving, change, how = max(_savings(times, setup), default=(0.0, "", ""))
    if setup.workers > setup.cpus and setup.cpu_share:
        # Workers that queue for a CPU look uneven, but no change ends their work sooner.
        saving = min(saving, whole - setup.cpu_share * times.total_work / setup.cpus)
    user = times.user / whole
    if user < _LEARNERS_SHARE and saving >= _LEAST_SAVING * whole:
        return {"change": change, "reason": f"{how} It may save up to {saving / whole:.0%}."}
    if user >= 0.5:
        return {
            "change": "learner",
            "reason": f"your learner is the bottleneck; envs that took no time would save only "
            f"{1 - user:.0%}.",
        }
    if not setup.envs_wait:
        reason = "the envs' own work takes the time, so only more CPUs or a faster env will help."
    elif setup.stepping_workers < setup.envs and not setup.is_async:
        reason = f"the envs mostly wait, and take turns at it; pass workers={setup.envs}."
    else:
        reason = "the envs mostly wait, so speed up what they wait for, or run more of them."
    return {"change": None, "reason": reason}


def _savings(times: Times, setup: Setup) -> Iterator[tuple[float, str, str]]:
    """Each change that applies, with the seconds that it could have saved."""
    if setup.is_native or (setup.is_async and not setup.workers):
        return
    if not setup.workers:
        parallel = times.total_work / setup.cpus + times.rounds * _ROUND_TRIP_SECONDS
        yield times.total_work - parallel, "workers", "leave out workers=0, to use every CPU."
        return
    inline = "pass workers=0, as the envs' steps cost less than reaching a worker does."
    # Part of fastenv's own time goes to waking workers and reading replies. Half is a guess.
    yield times.own / 2 + times.waiting - times.total_work, "workers=0", inline
    has_idle_cpus = setup.stepping_workers < setup.cpus
    if setup.cpu_share is not None and not setup.envs_wait and has_idle_cpus:
        saving = min(times.mean_work, times.waiting) * (1 - setup.stepping_workers / setup.cpus)
        yield saving, "workers", f"pass workers={setup.cpus}, to use every CPU."
    more = "use more envs, which share the fixed cost of each step."
    if setup.is_pool:
        yield max(times.waiting - times.mean_work, 0.0), "more envs", more
        return
    yield (times.own + max(times.waiting - times.slowest, 0.0)) / 2, "more envs", more
    # Work that ran beside the user's code cost nothing.
    seen = min(times.waiting / times.slowest, 1.0) if times.slowest else 0.0
    resets = seen * (times.slowest - times.slowest_steps)
    if not setup.has_spares:
        yield resets, "spares", "pass spare_fns=, so that no step waits for a reset."
    uneven = seen * (times.slowest_steps - (times.mean_work - times.mean_resets))
    yield uneven, "pool", "use a fastenv.Pool, so that no env waits for a slower one."
