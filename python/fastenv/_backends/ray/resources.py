"""What actors ask for, and whether a cluster has it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ray

Amounts = dict[str, float]

# Ray counts in ten-thousandths.
_SLACK = 1e-6
_POLL_SECONDS = 0.05


def rounded_down(amount: float) -> float:
    """As Ray counts it, so that six sixths fit in one."""
    return math.floor(amount * 10_000 + _SLACK) / 10_000


def scaled(demand: Amounts, factor: int) -> Amounts:
    return {name: round(amount * factor, 4) for name, amount in demand.items()}


def live_nodes() -> dict[str, Amounts]:
    """Each one's resources in all, by its id."""
    nodes: list[dict[str, Any]] = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}


def polling(seconds: float) -> Iterator[None]:
    """Paces a loop for that long. It runs at least once."""
    deadline = time.monotonic() + seconds
    yield
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        yield


def room_on(node: Mapping[str, float], demand: Amounts) -> float:
    """How many times ``demand`` fits, which is without end if it is empty."""
    fits = [math.floor(node.get(name, 0) / amount + _SLACK) for name, amount in demand.items()]
    if 0 < (share := demand.get("GPU", 0)) < 1:  # It cannot straddle two devices.
        fits.append(math.floor(node.get("GPU", 0)) * math.floor(1 / share + _SLACK))
    return min(fits, default=math.inf)


def could_fit(workers: int, size: int, demand: Amounts, nodes: Sequence[Amounts]) -> bool:
    """False if so many workers, ``size`` to an actor, would not fit even on idle nodes."""
    size = min(size, workers)
    actors = sum(room_on(node, scaled(demand, size)) for node in nodes)
    return actors >= workers // size and sum(room_on(node, demand) for node in nodes) >= workers


def spell(amounts: Mapping[str, float], names: Amounts) -> str:
    return ", ".join(f"{amounts.get(name, 0):g} {name}" for name in names) or "no resources"


def spell_nodes(nodes: Sequence[Amounts], names: Amounts) -> str:
    kinds = [spell(node, names) for node in nodes]
    return "; ".join(f"{kinds.count(kind)} with {kind}" for kind in sorted(set(kinds)))
