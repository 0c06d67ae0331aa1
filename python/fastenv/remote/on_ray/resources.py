"""What actors ask for, and whether a cluster has it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import ray

Amounts = dict[str, float]

# Ray counts in ten-thousandths.
_SLACK = 1e-6


def scaled(demand: Amounts, factor: int) -> Amounts:
    return {name: round(amount * factor, 4) for name, amount in demand.items()}


def live_nodes() -> list[Amounts]:
    nodes: list[dict[str, Any]] = ray.nodes()  # type: ignore[no-untyped-call]
    return [node["Resources"] for node in nodes if node["Alive"]]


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
        node = next((node for node in left if room_on(node, demand) >= 1), None)
        if node is None:
            return False
        for name, amount in demand.items():
            node[name] -= amount
    return demands.count(demands[0]) <= sum(room_on(node, demands[0]) for node in nodes)


def spell(amounts: Mapping[str, float], names: Amounts) -> str:
    return ", ".join(f"{amounts.get(name, 0):g} {name}" for name in names) or "no resources"


def spell_nodes(nodes: Sequence[Amounts], names: Amounts) -> str:
    kinds = [spell(node, names) for node in nodes]
    return "; ".join(f"{kinds.count(kind)} with {kind}" for kind in sorted(set(kinds)))
