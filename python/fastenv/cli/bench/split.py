"""Where a step's time went in the timed rounds, and what would help, from ``envs.report()``."""

from __future__ import annotations

from typing import Any

from fastenv._engine.report import Times, advise, split
from fastenv.cli.bench.steppers import Stepper

PARTS = ("steps", "resets", "waiting", "fastenv", "policy")


def times_so_far(stepper: Stepper) -> Times:
    times: Times = stepper.envs.report().times_after
    return times


def split_since(earlier: Times, stepper: Stepper) -> dict[str, Any]:
    """The seconds are those of the mean call of ``step``."""
    report = stepper.envs.report()
    times = report.times.since(earlier)
    # The rest of the user's time was the other rows' turns.
    times = times._replace(user=times.rounds * stepper.pause_seconds)
    totals = split(times)
    totals["policy"] = totals.pop("user")
    return {
        "seconds": {part: totals[part] / times.rounds for part in PARTS},
        "shares": {part: totals[part] / sum(totals.values()) for part in PARTS},
        "advice": advise(times, report.setup),
    }
