"""Which workers share an actor, and on which node. A step costs one Ray call per actor."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fastenv._backends.placement import Place
from fastenv._backends.ray import resources
from fastenv._backends.ray.actors import Actor, session
from fastenv._backends.ray.resources import Amounts
from fastenv._common.errors import WorkerError
from fastenv._common.interrupts import interrupts_deferred

logger = logging.getLogger("fastenv")

# An actor copies its workers' observations one after another.
MOST_PER_ACTOR = 32
# For Ray to free the CPUs of an actor that has ended, or to move those of a lost node.
_SETTLE_SECONDS = 3.0
_PLACING_SECONDS = 0.5  # For Ray to finish placing a reservation that is about to be removed.
_RETURN_SECONDS = 2.0  # On a busy cluster, others take the resources first.
_SHARING = "no CPUs are free for the restarted workers, so they will share"


class ActorConfig(NamedTuple):
    """``demand`` is one worker's. A ``group_size`` of None puts a node's workers together."""

    demand: Amounts
    group_size: int | None
    spread: bool
    autoscaling: bool
    start_timeout: float
    runtime_env: dict[str, Any]


@dataclass(eq=False)
class Group:
    """The places that share an actor. ``options`` are Ray's, for that actor."""

    places: list[Place]
    options: dict[str, Any]
    actor: Actor | None = None
    is_ready: bool = False

    @property
    def is_running(self) -> bool:
        return self.is_ready and self.actor is not None and self.actor.loss is None


class Grouper:
    """Forms the groups of one batch, at its start and after each loss of an actor.

    Groups of a fixed size reserve their resources through their actors, which Ray places. For
    groups by node, Ray places one bundle per worker, and an actor goes wherever bundles are.
    """

    def __init__(self, config: ActorConfig, places: list[Place]) -> None:
        self._config = config
        self._count = len(places)
        self._session = session()
        self._reservation: Any = None
        self._bundles: list[int] = []  # By the number of a place.

    def form(self, places: list[Place], *, is_restart: bool) -> list[Group]:
        config = self._config
        may_share = is_restart and not config.autoscaling and "CPU" in config.demand
        if config.group_size is not None:
            return self._of_size(places, config.group_size, may_share=may_share)
        nodes: list[str | None] = [None] * len(places)
        if config.demand:
            nodes = self._reserved_nodes(places, may_share=may_share)
        return self._by_node(places, nodes)

    def release(self) -> None:
        reservation, self._reservation = self._reservation, None
        if reservation is not None and session() == self._session:
            with contextlib.suppress(RayError):
                # Removed while Ray is still placing it, it would keep its CPUs for good.
                # PlacementGroup.wait would round the timeout down to whole seconds.
                is_placed = any(
                    placement_group_table(reservation)["state"] == "CREATED"
                    for _ in resources.polling(_PLACING_SECONDS)
                )
                free = ray.available_resources()
                remove_placement_group(reservation)
                if is_placed:
                    self._await_return(free)

    def _await_return(self, free: dict[str, float]) -> None:
        """Until Ray sees the resources again, it would put the next batch on too few nodes."""
        held = resources.scaled(self._config.demand, self._count)
        expected = {name: free.get(name, 0) + amount for name, amount in held.items()}
        for _ in resources.polling(_RETURN_SECONDS):
            if resources.room_on(ray.available_resources(), expected) >= 1:
                return

    def late_error(self, what: str) -> WorkerError:
        demand = self._config.demand
        return WorkerError(
            f"{what} after start_timeout={self._config.start_timeout:g} s. Each worker needs "
            f"{resources.spell(demand, demand)}, and the cluster now has "
            f"{resources.spell(ray.available_resources(), demand)} free. `ray status` shows the "
            "rest; raise start_timeout if a runtime_env or a node is on its way",
            call="construction",
        )

    def _of_size(self, places: list[Place], size: int, *, may_share: bool) -> list[Group]:
        demand = dict(self._config.demand)
        if may_share and not (self._fits(demand) and self._await_cpus(len(places))):
            logger.warning(_SHARING)
            del demand["CPU"]
        self._require_fit(demand)
        groups = []
        for start in range(0, len(places), size):
            own = places[start : start + size]
            total = resources.scaled(demand, len(own))
            options: dict[str, Any] = {"num_cpus": total.pop("CPU", 0)}
            options["num_gpus"] = total.pop("GPU", 0)
            strategy = "SPREAD" if self._config.spread else "DEFAULT"
            options |= {"resources": total, "scheduling_strategy": strategy}
            groups.append(Group(own, options))
        return groups

    def _await_cpus(self, workers: int) -> bool:
        needed = resources.scaled({"CPU": self._config.demand["CPU"]}, workers)
        return any(
            resources.room_on(ray.available_resources(), needed) >= 1
            for _ in resources.polling(_SETTLE_SECONDS)
        )

    def _reserved_nodes(self, places: list[Place], *, may_share: bool) -> list[str | None]:
        """The node of each place's bundle, or None for one that has lost it."""
        config = self._config
        if self._reservation is None:
            self._require_fit(config.demand)
            with interrupts_deferred():  # Or nothing could remove it.
                strategy = "SPREAD" if config.spread else "PACK"
                self._reservation = placement_group([config.demand] * self._count, strategy)
        reservation = self._reservation
        for _ in resources.polling(_SETTLE_SECONDS if may_share else config.start_timeout):
            live, table = resources.live_nodes(), placement_group_table(reservation)
            nodes = {
                bundle: node if node in live else None
                for bundle, node in table["bundles_to_node_id"].items()
            }
            if table["state"] == "REMOVED" or (table["state"] == "CREATED" and all(nodes.values())):
                break
        else:
            if not may_share:
                raise self.late_error("Ray had found no room for the workers")
            logger.warning(_SHARING)
        # Sorted by node, so that an actor has neighbouring envs.
        self._bundles = self._bundles or sorted(nodes, key=lambda bundle: nodes[bundle] or "")
        return [nodes[self._bundles[place.number]] for place in places]

    def _by_node(self, places: list[Place], nodes: list[str | None]) -> list[Group]:
        """Places with no node take turns over the nodes."""
        live = resources.live_nodes()
        # A node with no CPUs, as a head often is, is meant to stay free of work.
        choices = [node for node, total in live.items() if total.get("CPU")] or list(live)
        random.SystemRandom().shuffle(choices)  # So that batches do not pile up on the first.
        spreads = self._config.spread or bool(self._config.demand)
        turns = itertools.cycle(choices if spreads else choices[:1])
        dealt = iter(sorted(itertools.islice(turns, nodes.count(None))))
        by_node: dict[str, list[Place]] = {}
        for place, node in zip(places, nodes, strict=True):
            by_node.setdefault(node or next(dealt), []).append(place)
        return [group for node, own in by_node.items() for group in _on_node(own, node)]

    def _fits(self, demand: Amounts) -> bool:
        size = self._config.group_size or 1
        nodes = list(resources.live_nodes().values())
        return self._config.autoscaling or resources.could_fit(self._count, size, demand, nodes)

    def _require_fit(self, demand: Amounts) -> None:
        if self._fits(demand):
            return
        size = self._config.group_size or 1
        together = f", {size} to an actor" if size > 1 else ""
        nodes = resources.spell_nodes(list(resources.live_nodes().values()), demand)
        raise WorkerError(
            f"the Ray cluster has no room for {self._count} workers with "
            f"{resources.spell(demand, demand)} each{together}. Its nodes are: {nodes}. Ask for "
            "less, add nodes or, if they join on demand, pass autoscaling=True",
            call="construction",
        )


def _on_node(places: list[Place], node: str) -> list[Group]:
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    count = math.ceil(len(places) / MOST_PER_ACTOR)
    bounds = itertools.pairwise(len(places) * index // count for index in range(count + 1))
    options = {"num_cpus": 0, "scheduling_strategy": strategy}
    return [Group(places[start:stop], options) for start, stop in bounds]
