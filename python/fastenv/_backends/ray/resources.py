"""What actors ask for, and whether a cluster has it."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

Amounts = dict[str, float]

# Ray counts in ten-thousandths.
_SLACK = 1e-6
# Ray takes a moment to report the CPUs of an actor that has just ended.
_REPORT_SECONDS = 3.0
_POLL_SECONDS = 0.05

_released_at = -math.inf


def rounded_down(amount: float) -> float:
    """As Ray counts it, so that six sixths fit in one."""
    return math.floor(amount * 10_000 + _SLACK) / 10_000


def scaled(demand: Amounts, factor: int) -> Amounts:
    return {name: round(amount * factor, 4) for name, amount in demand.items()}


def _live() -> dict[str, Amounts]:
    nodes: list[dict[str, Any]] = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}


def live_nodes() -> list[Amounts]:
    return list(_live().values())


def total_by_node() -> dict[str, Amounts]:
    """By id. A node with no CPUs, as a head often is, is meant to stay free of work."""
    nodes = _live()
    return {node_id: total for node_id, total in nodes.items() if total.get("CPU")} or nodes


def free_by_node() -> dict[str, Amounts]:
    free = ray._private.state.available_resources_per_node()  # type: ignore[no-untyped-call]
    return {node_id: free.get(node_id, {}) for node_id in total_by_node()}


def await_cpus(needed: float) -> bool:
    return any(ray.available_resources().get("CPU", 0) + _SLACK >= needed for _ in looks())


def looks() -> Iterator[None]:
    """Paces a loop that reads Ray's reports, until they cannot be stale any more."""
    deadline = time.monotonic() + _REPORT_SECONDS
    while time.monotonic() < deadline:
        yield
        time.sleep(_POLL_SECONDS)


def note_release() -> None:
    global _released_at
    _released_at = time.monotonic()


def may_be_stale() -> bool:
    """Whether the reports may still count an actor that this process has ended."""
    return time.monotonic() < _released_at + _REPORT_SECONDS


def only_on(node_id: str) -> NodeAffinitySchedulingStrategy:
    """If other work has taken the room meanwhile, the actor fails rather than waits."""
    return NodeAffinitySchedulingStrategy(node_id, soft=False, _fail_on_unavailable=True)


def can_choose_nodes() -> bool:
    """``free_by_node`` and ``only_on`` rest on what a ray:// client lacks, and Ray may drop."""
    if ray.util.client.ray.is_connected():  # type: ignore[no-untyped-call]
        return False
    return hasattr(getattr(ray._private, "state", None), "available_resources_per_node") and (
        "_fail_on_unavailable" in inspect.signature(NodeAffinitySchedulingStrategy).parameters
    )


def room_on(node: Mapping[str, float], demand: Amounts) -> float:
    """How many times ``demand`` fits, which is without end if it is empty."""
    fits = [math.floor(node.get(name, 0) / amount + _SLACK) for name, amount in demand.items()]
    if 0 < (share := demand.get("GPU", 0)) < 1:  # It cannot straddle two devices.
        fits.append(math.floor(node.get("GPU", 0)) * math.floor(1 / share + _SLACK))
    return min(fits, default=math.inf)


def fit(demands: Sequence[Amounts], nodes: Sequence[Amounts]) -> bool:
    """Whether these would fit if nothing else ran. Larger demands must come first."""
    left = [dict(node) for node in nodes]
    for demand in demands:
        node = next((node for node in left if _has(node, demand)), None)
        if node is None:
            return False
        for name, amount in demand.items():
            node[name] -= amount
    return demands.count(demands[0]) <= sum(room_on(node, demands[0]) for node in nodes)


def _has(node: Amounts, demand: Amounts) -> bool:
    return all(node.get(name, 0) + _SLACK >= amount for name, amount in demand.items())


def spell(amounts: Mapping[str, float], names: Amounts) -> str:
    return ", ".join(f"{amounts.get(name, 0):g} {name}" for name in names) or "no resources"


def spell_nodes(nodes: Sequence[Amounts], names: Amounts) -> str:
    kinds = [spell(node, names) for node in nodes]
    return "; ".join(f"{kinds.count(kind)} with {kind}" for kind in sorted(set(kinds)))
