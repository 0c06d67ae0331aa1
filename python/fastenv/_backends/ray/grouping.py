"""Which workers share an actor. Every step costs one Ray call an actor, so fewer is faster.

A placement group could choose the nodes, but one that is removed while Ray is still making it, as
at Ctrl-C, keeps its CPUs for good.
"""

from __future__ import annotations

import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from fastenv._backends.placement import Place
from fastenv._backends.ray import resources
from fastenv._backends.ray.actors import Actor

# An actor copies its workers' observations one after another.
MOST_TO_AN_ACTOR = 32

_chance = random.SystemRandom()  # The user's generator is not ours to advance.


@dataclass(eq=False)
class Group:
    """The places that share an actor."""

    places: list[Place]
    node_id: str | None = None  # Where the actor must go.
    actor: Actor | None = None
    is_ready: bool = False

    @property
    def is_manned(self) -> bool:
        return self.is_ready and self.actor is not None and self.actor.loss is None


def of_size(places: list[Place], size: int) -> list[Group]:
    return [Group(places[at : at + size]) for at in range(0, len(places), size)]


def by_node(places: list[Place], demand: resources.Amounts, *, spread: bool) -> list[Group] | None:
    """None if the nodes have no room for all of them now."""
    if (shares := _await_shares(len(places), demand, spread=spread)) is None:
        return None
    groups, rest = [], iter(places)
    for node_id, count in shares.items():
        groups += _split(list(itertools.islice(rest, count)), node_id)
    return groups


def _await_shares(count: int, demand: resources.Amounts, *, spread: bool) -> Counter[str] | None:
    def rooms_in(nodes: Mapping[str, resources.Amounts]) -> dict[str, float]:
        return {node_id: resources.room_on(own, demand) for node_id, own in nodes.items()}

    whole = rooms_in(resources.total_by_node())
    evenest = max(deal(count, whole, spread=True).values(), default=count)
    shares = None
    for _ in resources.looks():
        rooms = rooms_in(resources.free_by_node())
        shares = deal(count, rooms, spread=spread) if sum(rooms.values()) >= count else None
        if shares and not (spread and max(shares.values()) > evenest and resources.may_be_stale()):
            break
    return shares


def deal(count: int, rooms: Mapping[str, float], *, spread: bool) -> Counter[str]:
    """How many workers go to each node. Chance breaks ties, so that batches do not pile up."""
    nodes = sorted(rooms, key=lambda node: (-rooms[node], _chance.random()))
    if spread:
        seats = (node for turn in range(count) for node in nodes if turn < rooms[node])
    else:
        seats = (node for node in nodes for turn in range(count) if turn < rooms[node])
    return Counter(itertools.islice(seats, count))


def pause_after_collision() -> None:
    """Until Ray's reports are fresh, and for a time that the rival is unlikely to choose too."""
    time.sleep(_chance.uniform(0.2, 1.0))


def _split(places: list[Place], node_id: str) -> list[Group]:
    total = len(places)
    count = math.ceil(total / MOST_TO_AN_ACTOR)
    bounds = itertools.pairwise(total * index // count for index in range(count + 1))
    return [Group(places[start:stop], node_id) for start, stop in bounds]
